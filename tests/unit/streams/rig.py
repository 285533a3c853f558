"""The kubelet's port and an agent's streams in one process, joined by the real link. Containers are host processes."""

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import aiohttp

from hpk.agent.output import Console
from hpk.agent.runtime.interface import StartError
from hpk.agent.streams import Streams
from hpk.agent.usage import Usage
from hpk.base.records import Json
from hpk.config.settings import Settings
from hpk.controlplane import pki
from hpk.controlplane.pki import Certificate
from hpk.core.codecs import spdy
from hpk.core.terms import History
from hpk.kubelet.server import app
from hpk.link.client import LinkClient
from hpk.link.server import LinkServer
from hpk.model.plan import Container, Plan
from hpk.model.report import ContainerReport, Report, Run
from hpk.model.site import Site
from hpk.state.files import write_record
from hpk.state.layout import ClusterFolder, Contact, PodFolder

CERTIFICATES = [
    Certificate("link-ca", "link"),
    Certificate("link-server", "hpk-link", "link-ca", hosts=("hpk-link",)),
    Certificate("link-agent", "agent", "link-ca"),
    Certificate("ca", "cluster"),
    Certificate("kubelet", "kubelet", "ca", hosts=("127.0.0.1",)),
    Certificate("admin", "admin", "ca", "system:masters"),
    Certificate("viewer", "viewer", "ca", "viewers"),
    Certificate("impostor", "front-proxy-client", "ca"),
    Certificate("front-proxy-ca", "front-proxy"),
    Certificate("front-proxy-client", "front-proxy-client", "front-proxy-ca"),
]


def make_folder(root: Path) -> ClusterFolder:
    folder = ClusterFolder(root)
    folder.pki.mkdir(parents=True)
    for certificate in CERTIFICATES:
        pki.ensure(folder, certificate, 86400)
    return folder


async def until(holds: Callable[[], object]) -> None:
    async with asyncio.timeout(60):
        while not holds():
            await asyncio.sleep(0.01)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class HostProcess:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.process, self.stdout, self.stderr = process, process.stdout, process.stderr
        self.children: list[HostProcess] = []
        self.sizes: list[tuple[int, int]] = []
        self.used = 0, 0

    @staticmethod
    async def start(argv: Sequence[str], stdin: bool) -> "HostProcess":
        pipe, nothing = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
        try:
            process = await asyncio.create_subprocess_exec(
                *argv, stdin=pipe if stdin else nothing, stdout=pipe, stderr=pipe
            )
        except OSError as error:
            raise StartError(str(error)) from error
        return HostProcess(process)

    async def exec(self, argv: Sequence[str], *, stdin: bool = False, tty: bool = False) -> "HostProcess":
        self.children.append(await self.start(argv, stdin))
        return self.children[-1]

    async def write(self, data: bytes) -> None:
        with contextlib.suppress(ConnectionError):
            self.process.stdin.write(data)
            await self.process.stdin.drain()

    def close_stdin(self) -> None:
        if self.process.stdin:
            self.process.stdin.close()

    def resize(self, rows: int, columns: int) -> None:
        self.sizes.append((rows, columns))

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            if self.process.returncode is None:  # send_signal would poll, and so steal the exit code from asyncio
                os.kill(self.process.pid, number)

    async def wait(self) -> int:
        await until(lambda: self.process.returncode is not None)  # asyncio's own wait also waits for the pipes
        code = self.process.returncode
        return code if code >= 0 else 128 - code

    def usage(self) -> tuple[float, int]:
        return self.used

    async def destroy(self) -> None:
        for child in self.children:
            await child.destroy()
        self.process._transport.close()
        await self.wait()


class HostNetwork:
    async def connect(self, host: str, port: int) -> socket.socket:
        connection = socket.create_connection((host, port))
        connection.setblocking(False)
        return connection


@dataclass
class Known:
    folder: PodFolder
    pod: Json = field(default_factory=lambda: {"metadata": {"name": "p", "namespace": "ns", "uid": "uid"}, "spec": {}})
    plan: Plan | None = None
    report: Report | None = None
    over: bool = False

    def container(self, name):
        return History().container(self.report, name)

    def see_log_readers(self, change):
        pass


class FakeApi:
    """Knows the token "good", and lets the user "viewer" read metrics."""

    def __init__(self) -> None:
        self.reviews: list[Json] = []

    async def get(self, path: str) -> None:
        return None

    async def request(self, method: str, path: str, body: Any = None, **_: Any) -> Json:
        if not path.endswith("reviews"):
            return {"items": [{"metadata": {"name": "hpk-kubelet"}}]}
        self.reviews.append(spec := body["spec"])
        if "token" in spec:
            return {"status": {"authenticated": spec["token"] == "good", "user": {"username": "viewer"}}}
        return {
            "status": {"allowed": (spec["user"], spec["resourceAttributes"]["subresource"]) == ("viewer", "metrics")}
        }


class Rig(contextlib.AsyncExitStack):
    def __init__(self, root: Path, *, joined: bool = False) -> None:
        super().__init__()
        self.folder, self.joined = make_folder(root), joined
        self.known = Known(self.folder.pod("uid"))
        self.known.folder.root.mkdir(parents=True)
        self.api, self.links, self.running = FakeApi(), LinkServer(self.folder), {}
        self.warnings: list[str] = []

    async def start(self) -> "Rig":
        self.disks, self.runners = ({}, {}), {}
        await self.links.start(0)
        self.callback(self.links.close)
        self.port = free_port()  # Any earlier, and the link might be given the same one.
        write_record(self.folder.contact, Contact(("127.0.0.1",), self.links.port, 0, 0))
        ports = SimpleNamespace(kubelet=self.port, link=self.links.port)
        info = SimpleNamespace(
            joined=self.joined,
            node_endpoint=None,
            settings=Settings(),
            ports=ports,
            address="login",
            images=self.folder.root,
        )
        context: Any = SimpleNamespace(folder=self.folder, info=info, api=self.api, links=self.links, spawn=self.spawn)
        context.known, context.pods = {"uid": self.known}, SimpleNamespace(objects={("ns", "p"): self.known.pod})
        context.find = lambda namespace, name: self.known if (namespace, name) == ("ns", "p") else None
        context.backend = SimpleNamespace(site=Site())
        await app.start(context)
        link = LinkClient(
            self.folder, "uid", lambda m: (streams.receive(m), usage.receive(m)), lambda *stream: streams.serve(*stream)
        )
        runtime = SimpleNamespace(disks=lambda: self.disks)
        usage = Usage(
            SimpleNamespace(running=self.running, runtime=runtime, folder=self.known.folder), self.runners, link
        )
        streams = Streams(self.running, HostNetwork(), link)
        self.agent = self.spawn(link.run())
        await until(lambda: self.links.connected("uid"))
        self.session = await self.enter_async_context(aiohttp.ClientSession(f"https://127.0.0.1:{self.port}"))
        return self

    def spawn(self, work: Any) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self.push_async_callback(asyncio.wait, [task])
        self.callback(task.cancel)
        return task

    async def container(self, script: str, attempt: int = 0, log_size: int = 1 << 20, **fields: Any) -> HostProcess:
        """Start the container "main"."""
        spec = Container("main", "main", "Never", "image", **fields)
        plan = Plan("uid", "ns", "p", "p", (spec,), log_size=log_size)
        process = await HostProcess.start(["sh", "-c", script], spec.stdin)
        self.console = Console(process, self.known.folder, plan, spec, attempt, self.warnings.append)
        self.push_async_callback(self.console.drained)
        self.push_async_callback(process.destroy)
        self.running["main"] = process, self.console
        previous = self.known.report and self.known.report.containers[0].run
        self.set_report(ContainerReport("main", Run(attempt, "image", "id", 1), previous))
        return process

    def set_report(self, container: ContainerReport) -> None:
        self.known.report = Report(1, "1", "n1", 1, containers=(container,))

    def report_finished(self, at: float) -> None:
        container = self.known.report.containers[0]
        self.set_report(replace(container, run=replace(container.run, finished_at=at)))

    def tls(self, name: str | None = "admin") -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.folder.certificate("ca"))
        if name:
            context.load_cert_chain(self.folder.certificate(name), self.folder.key(name))
        return context

    async def get(self, path: str, caller: str | None = "admin", **options: Any) -> tuple[int, bytes]:
        async with self.session.get(path, ssl=self.tls(caller), **options) as response:
            return response.status, await response.read()

    def websocket(self, path: str, protocol: str = "v5.channel.k8s.io", **params: Any) -> Any:
        protocols = [protocol] if protocol else []
        return self.session.ws_connect(path, params=params, protocols=protocols, ssl=self.tls(), max_msg_size=0)

    @contextlib.asynccontextmanager
    async def spdy(self, path: str, protocol: str = "v4.channel.k8s.io") -> AsyncIterator["SpdyClient"]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port, ssl=self.tls())
        upgrade = f"Connection: Upgrade\r\nUpgrade: SPDY/3.1\r\nX-Stream-Protocol-Version: {protocol}"
        writer.write(f"POST {path} HTTP/1.1\r\nHost: kubelet\r\nContent-Length: 0\r\n{upgrade}\r\n\r\n".encode())
        try:
            assert b" 101 " in await reader.readuntil(b"\r\n\r\n")
            yield SpdyClient(reader, writer)
        finally:
            writer.transport.abort()


class SpdyClient:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        self.frames: list[spdy.Frame] = []
        self._encoder, self._decoder, self._stream = spdy.Encoder(), spdy.Decoder(), -1

    def send(self, frame: spdy.Frame) -> None:
        self.writer.write(self._encoder.encode(frame))

    def open(self, streamtype: str, **headers: str) -> int:
        self._stream += 2
        self.send(spdy.Open(self._stream, {"streamtype": streamtype, **headers}))
        return self._stream

    async def expect(self, frame: spdy.Frame) -> None:
        while frame not in self.frames:
            data = await self.reader.read(1 << 20)
            assert data, f"the connection ended before {frame}"
            self.frames += self._decoder.feed(data)

    async def all_of(self, stream: int) -> bytes:
        await self.expect(spdy.Data(stream, b""))
        return b"".join(frame.data for frame in self.frames if isinstance(frame, spdy.Data) and frame.stream == stream)
