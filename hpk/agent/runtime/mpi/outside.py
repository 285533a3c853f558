"""The agent's side of the launcher."""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Sequence
from pathlib import Path

from hpk.agent.runtime.base import StartError
from hpk.agent.runtime.mpi import launcher
from hpk.base.libc import memfd_create

_START_SECONDS = 120
_OUTPUT_SECONDS = 60
_LOST = 255


class Command:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.ended = asyncio.create_task(self._wait())

    def signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            self._connection.send(b"%d" % number)

    async def _wait(self) -> int:
        with self._connection, contextlib.suppress(OSError):
            return int(await asyncio.get_running_loop().sock_recv(self._connection, 16) or _LOST)
        return _LOST


class Outside:
    def __init__(self, scratch: Path) -> None:
        self._address = launcher.address(scratch)

    async def start(self, argv: Sequence[str], streams: Sequence[int]) -> Command:
        """Raises StartError."""
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        connection.setblocking(False)
        try:
            async with asyncio.timeout(_START_SECONDS):
                while connection.connect_ex(self._address):  # the launcher starts at the same time as the agent
                    await asyncio.sleep(0.02)
                socket.send_fds(connection, [json.dumps(argv).encode()], streams)
                answer = json.loads(await asyncio.get_running_loop().sock_recv(connection, launcher.MAX_REQUEST))
        except (OSError, ValueError) as error:
            answer = {"error": f"the batch script's launcher does not answer ({error!r})"}
        if answer:
            connection.close()
            raise StartError(f"cannot run {argv[0]}: {answer['error']}")
        return Command(connection)

    async def output(self, argv: Sequence[str]) -> tuple[int, str]:
        """The exit code, and all that the command printed."""
        with open(os.devnull, "rb") as null, open(memfd_create("output"), "r+b") as printed:
            command = await self.start(argv, (null.fileno(), printed.fileno(), printed.fileno()))
            try:
                code = await asyncio.wait_for(command.ended, _OUTPUT_SECONDS)  # hanging up ends it
            except TimeoutError:
                code = _LOST
            printed.seek(0)
            return code, printed.read().decode(errors="replace")
