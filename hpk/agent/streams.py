"""Serves the kubelet's requests for exec, attach, connections into the pod, and news of the logs."""

import asyncio
import contextlib
import dataclasses
import os
import signal
from collections.abc import Mapping

from hpk.agent.output import Console, pump
from hpk.agent.runtime.interface import Process, RunningContainer, StartError
from hpk.base.errors import HpkError
from hpk.base.tasks import TaskSet
from hpk.core.codecs import logs
from hpk.link.channel import Channel, Kind, LinkError, message_in
from hpk.link.client import LinkClient
from hpk.model import messages
from hpk.model.messages import CommandRequest, ConnectRequest, Message
from hpk.podnet.interface import PodNetwork

CONNECT_SECONDS = 30
UNREAD_OUTPUT = 1 << 20  # how much a command may print after its client has gone, before it gets SIGPIPE


class Streams:
    def __init__(
        self, running: Mapping[str, tuple[RunningContainer, Console]], network: PodNetwork, link: LinkClient
    ) -> None:
        self._containers, self._network, self._link = running, network, link
        self._commands = TaskSet()

    def receive(self, message: Message) -> None:
        if isinstance(message, messages.LogsWanted):
            for _, console in self._containers.values():
                console.logbook.on_write = lambda: self._link.send(messages.LogsWritten())

    async def serve(self, request: Message | None, channel: Channel) -> None:
        if isinstance(request, CommandRequest):
            await (self._exec if request.kind == "exec" else self._attach)(request, channel)
        elif isinstance(request, ConnectRequest):
            await self._connect(request, channel)
        else:
            raise HpkError("the pod's agent does not know this kind of request")

    def _running(self, name: str) -> tuple[RunningContainer, Console]:
        found = self._containers.get(name)
        if found is None or found[1].ended:
            raise HpkError(f'container "{name}" is not running')
        return found

    async def _exec(self, request: CommandRequest, channel: Channel) -> None:
        container, _ = self._running(request.container)
        try:
            process = await container.exec(request.command, stdin=request.stdin, tty=request.tty)
        except (StartError, OSError, ValueError) as error:
            raise HpkError(f"failed to exec in container: {error}") from error
        client = _Client(channel, request, process)
        output = self._commands.spawn(client.show_all())
        try:
            await channel.send_message(messages.Accepted())
            await client.attend(output)
        finally:
            if not output.done():  # As on a real kubelet, the command outlives its client.
                process.close_stdin()
                if request.tty:
                    process.signal(signal.SIGHUP)
        if not output.done():
            raise HpkError("the client left before the command had ended")
        await channel.send_message(messages.Exited(await process.wait()))

    async def _attach(self, request: CommandRequest, channel: Channel) -> None:
        container, console = self._running(request.container)
        stdin = request.stdin and console.container.stdin
        # As containerd does: only a stdinOnce container without a terminal sees the end of its client's input.
        owns_stdin = stdin and console.container.stdin_once and not console.container.tty
        client = _Client(channel, dataclasses.replace(request, stdin=stdin), container, owns_stdin=owns_stdin)
        await channel.send_message(messages.Accepted())
        async with console.attached(client.show, stdin=stdin):
            drained = asyncio.create_task(console.drained())
            try:
                await client.attend(drained)
            finally:
                drained.cancel()
                if owns_stdin:
                    container.close_stdin()
        await channel.send_message(messages.Exited(0))

    async def _connect(self, request: ConnectRequest, channel: Channel) -> None:
        """Without a host, connect to the pod's own loopback, as port-forward does."""
        problems = []
        for host in [request.host] if request.host else ["127.0.0.1", "::1"]:
            try:
                async with asyncio.timeout(CONNECT_SECONDS):
                    connection = await self._network.connect(host, request.port)
            except OSError as error:
                reason = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error) or "timed out"
                problems.append(f"{host} port {request.port}: {reason}")
                continue
            reader, writer = await asyncio.open_connection(sock=connection)
            with contextlib.closing(writer):
                await channel.send_message(messages.Accepted())
                try:
                    return await channel.relay(reader, writer)
                except OSError as error:
                    raise HpkError(f"the connection to {host} port {request.port} broke: {error}") from error
        raise HpkError(f"failed to connect inside the pod to {'; '.join(problems)}")


class _Client:
    """Someone at the other end of an exec or an attach."""

    def __init__(self, channel: Channel, request: CommandRequest, process: Process, *, owns_stdin: bool = True) -> None:
        """The end of the client's input closes the process's stdin if it owns that, and else ends the session."""
        self._channel, self._process = channel, process
        self._stdin, self._owns_stdin = request.stdin, owns_stdin
        self._wanted = {logs.STDOUT: request.stdout, logs.STDERR: request.stderr}
        self._left, self._unread = False, 0

    async def show(self, kind: bytes, data: bytes) -> None:
        if data and self._wanted[kind]:
            await self._channel.send(Kind.DATA if kind == logs.STDOUT else Kind.STDERR, data)

    async def show_all(self) -> None:
        """Pass on a command's output until it has ended."""
        await pump(self._process, self._show_or_drop)
        await self._process.wait()

    async def attend(self, output: asyncio.Task[None]) -> None:
        """Pass on input until `output` is done or the client leaves. Raises LinkError if the connection ends first."""
        feed = asyncio.create_task(self._feed())
        try:
            await asyncio.wait([output, feed], return_when=asyncio.FIRST_COMPLETED)
            if feed.done():
                feed.result()
        finally:
            self._left = True
            feed.cancel()
            await asyncio.wait([feed])

    async def _feed(self) -> None:
        while True:
            kind, data = await self._channel.receive()
            if kind is Kind.MESSAGE:
                match message_in(data):
                    case messages.Leave():
                        return
                    case messages.Resize(rows, columns):
                        self._process.resize(rows, columns)
            elif self._stdin and data:
                await self._process.write(data)
            elif self._stdin and self._owns_stdin:
                self._process.close_stdin()
            elif self._stdin:
                return

    async def _show_or_drop(self, kind: bytes, data: bytes) -> None:
        if not self._left:
            with contextlib.suppress(LinkError):
                await self.show(kind, data)
                return
        self._unread += len(data)
        if self._unread > UNREAD_OUTPUT:
            self._process.signal(signal.SIGPIPE)
            await self._process.wait()
