"""Answers the stand-in for srun, through a folder that the container has at /.hpk."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from hpk.agent.runtime.interface import NotReadyError, Process, StartError
from hpk.agent.runtime.node.paths import in_root, make_folder
from hpk.base.frozen import frozen
from hpk.base.tasks import TaskSet
from hpk.base.threads import on_own_thread

MOUNT_PATH = "/.hpk"
_WITH_VALUE = {
    *("-N", "-n", "-w", "-x", "-c", "-r", "-m", "-J", "-t", "-i"),
    *("--nodes", "--ntasks", "--nodelist", "--exclude", "--cpus-per-task", "--relative", "--distribution"),
    *("--ntasks-per-node", "--job-name", "--time", "--input", "--mpi", "--cpu-bind", "--gres", "--mem"),
}


@frozen
class SrunCall:
    flags: tuple[str, ...]
    argv: tuple[str, ...]  # empty for a question such as --version
    env: dict[str, str]
    working_dir: str


def split_srun(words: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Split srun's options from its command. --input is left out, since the tasks' standard input carries signals."""
    flags: list[str] = []
    rest = list(words)
    while rest and rest[0].startswith("-"):
        size = 2 if rest[0] in _WITH_VALUE else 1
        option, rest = rest[:size], rest[size:]
        if option == ["--"]:
            break
        if not option[0].startswith(("--input", "-i")):
            flags += option
    return tuple(flags), tuple(rest)


class SrunCalls:
    def __init__(self, folder: Path, start: Callable[[SrunCall], Awaitable[Process]]) -> None:
        self.folder = folder
        self._start = start
        self._tasks = TaskSet()
        for name in ("bin", "calls"):
            make_folder(folder / name, folder.parent, 0o755)
        (folder / "bin/srun").write_bytes(Path(__file__).with_name("srun.sh").read_bytes())
        (folder / "bin/srun").chmod(0o755)
        os.mkfifo(folder / "requests")
        self._requests = os.open(folder / "requests", os.O_RDWR | os.O_NONBLOCK)
        asyncio.get_running_loop().add_reader(self._requests, self._read)

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for name in os.fsdecode(os.read(self._requests, 1 << 16)).split():
                self._tasks.spawn(self._answer(f"/calls/{name}"))

    async def _answer(self, call: str) -> None:
        def path(name: str) -> Path:
            return in_root(self.folder, f"{call}/{name}")

        with contextlib.suppress(OSError, ValueError):  # The caller has gone, or is not the stand-in.
            working_dir, *words = os.fsdecode(path("arguments").read_bytes()).split("\0")[:-1]
            variables = (entry.partition("=") for entry in os.fsdecode(path("environment").read_bytes()).split("\0"))
            env = {name: value for name, _, value in variables if name}
            try:
                step = await self._start(SrunCall(*split_srun(words), env, working_dir))
            except (NotReadyError, StartError) as error:
                await _write(path("err"), _reader_of(f"srun: {error}\n"))
                await _write(path("out"), _reader_of(""))
                code = 1
            else:
                errors = step.stderr or _reader_of("")
                await asyncio.gather(_write(path("out"), step.stdout), _write(path("err"), errors))
                code = await step.wait()
            await _write(path("status"), _reader_of(f"{code}\n"))


def _reader_of(text: str) -> asyncio.StreamReader:
    reader = asyncio.StreamReader()
    reader.feed_data(text.encode())
    reader.feed_eof()
    return reader


async def _write(fifo: Path, source: asyncio.StreamReader) -> None:
    loop = asyncio.get_running_loop()

    def copy() -> None:
        with fifo.open("wb") as file:
            while data := asyncio.run_coroutine_threadsafe(source.read(1 << 16), loop).result():
                file.write(data)
                file.flush()

    await on_own_thread(copy)  # Opening a FIFO waits for its reader.
