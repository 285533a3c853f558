"""What a pod needs from a runtime, and from the containers and processes that it starts."""

import asyncio
from collections.abc import Sequence
from typing import Protocol

from hpk.model.cause import Cause
from hpk.model.messages import Disk
from hpk.model.plan import Container, Plan, Share


class NotReadyError(Exception):
    """Nothing was started, and a later try may work: FailedMount, CreateContainerConfigError and the like."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.cause = Cause(reason, message)


class StartError(Exception):
    """The command could not be executed. For a container, this counts as a run that exited with 128."""


class Process(Protocol):
    """A container's command, or one started beside it. Its output must be read, or it blocks."""

    stdout: asyncio.StreamReader  # holds all output if the process has a terminal
    stderr: asyncio.StreamReader | None

    async def write(self, data: bytes) -> None:
        """Wait while stdin is full. Data for a closed stdin is dropped."""

    def close_stdin(self) -> None: ...

    def resize(self, rows: int, columns: int) -> None: ...

    def signal(self, number: int) -> None:
        """Does nothing once the process has ended."""

    async def wait(self) -> int:
        """Return the exit code, or 128 plus the signal. This may be awaited many times."""


class RunningContainer(Process, Protocol):
    out_of_memory: bool  # it was killed for passing its limit
    spent: tuple[float, int]  # once it has ended: its CPU seconds, and the peak memory of its largest process

    async def exec(self, argv: Sequence[str], *, stdin: bool = False, tty: bool = False) -> Process:
        """Start a command with the container's user, variables, folder and namespaces. Raises StartError."""

    def usage(self) -> tuple[float, int]:
        """Return the CPU seconds and the bytes of memory."""

    def set_limits(self, container: Container, share: Share) -> str:
        """Resize it in place. Returns why that cannot be done yet, or an empty string."""

    def termination_message(self) -> str: ...

    async def remove(self) -> None:
        """Free its root filesystem, once it has ended."""


class Runtime(Protocol):
    async def prepare(self, plan: Plan) -> None:
        """Make the plan's volumes, or bring them up to date. Called for each new plan. Raises NotReadyError."""

    async def start(self, container: Container, attempt: int, target: RunningContainer | None) -> RunningContainer:
        """Start a run (the caller has filled in the pod's addresses). Raises NotReadyError or StartError."""

    async def eviction(self) -> str:
        """Wait until the pod passes a limit on storage, and say which."""

    def disks(self) -> tuple[dict[str, Disk], dict[str, Disk]]:
        """Measure the containers' writable layers, and the volumes. This blocks."""

    async def close(self) -> None: ...
