"""Runs the `apptainer exec` of one container, and leaves none of the container's processes behind.

A keeper is a process of its own, between the agent and Apptainer. It reads signal numbers from a pipe, one to a line.
The end of the pipe means that the agent has gone.
"""

import contextlib
import fcntl
import operator
import os
import signal
import sys
import termios
from collections.abc import Callable, Sequence
from pathlib import Path

from hpk.agent.runtime.node import linux, procfs
from hpk.agent.runtime.node.paths import Bind
from hpk.base import records
from hpk.base.frozen import frozen
from hpk.base.shortage import start_thread_soon

_MAX_STRING = (128 << 10) - len("SINGULARITYENV_=\0")  # the kernel's limit for one variable
CONTROL, RECORD = 3, 4  # descriptors: the pipe, and a file that holds the Launch
START_ERROR = 128
# Slurm and a terminal send these to the container's processes themselves.
_BROADCAST = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_IGNORED = (signal.SIGPIPE, signal.SIGXFSZ)  # by Python
_HELPERS = (b"starter", b"squashfuse", b"fuse-overlayfs", b"apptainer", b"singularity")


@frozen
class Apptainer:
    program: str
    environment: dict[str, str]  # the variables that Apptainer itself needs
    setuid: bool


@frozen
class Launch:
    apptainer: Apptainer
    image: str  # a SIF file or a folder
    argv: tuple[str, ...]
    env: dict[str, str]
    working_dir: str
    binds: tuple[Bind, ...]
    flags: tuple[str, ...] = ()


def command(launch: Launch) -> list[str]:
    words = [launch.apptainer.program, "--silent", "exec", "--no-eval", "--no-mount", "home,tmp,cwd,hostfs,bind-paths"]
    home = launch.env.get("HOME", "/")
    words += ["--home", home if home.startswith("/") and ":" not in home else "/", "--pwd", launch.working_dir]
    for bind in launch.binds:
        fields = ["type=bind", f"src={bind.source}", f"dst={bind.target}", *(["ro"] if bind.read_only else [])]
        words += ["--mount", _csv(fields)]
    return [*words, *launch.flags, launch.image, *launch.argv]


def environment(launch: Launch) -> dict[str, str]:
    """Variables travel in the environment, since any user can read a command line.

    With the prefix they do not affect Apptainer itself. Those that cannot take it pass through as they are.
    """
    prefix = "SINGULARITYENV_" if "singularity" in Path(launch.apptainer.program).name else "APPTAINERENV_"
    variables = {}
    for name, value in launch.env.items():
        fits = name.isascii() and name.isidentifier() and len(os.fsencode(name + value)) <= _MAX_STRING
        variables[prefix + name if fits else name] = value
    variables.pop(prefix + "HOME", None)
    return variables | launch.apptainer.environment


def _csv(fields: Sequence[str]) -> str:
    return ",".join('"' + field.replace('"', '""') + '"' for field in fields)


class Keeper:
    def __init__(self) -> None:
        self.asked_to_stop = False
        self._pid = 0
        self._ended = False
        self._early: list[int] = []
        linux.adopt_orphans()
        for number in _BROADCAST:
            signal.signal(number, lambda *_: None)

    def obey(self, control: int) -> None:
        def listen() -> None:
            with open(control, "rb", closefd=False, buffering=0) as lines:
                for line in lines:
                    self.stop_with(int(line))
            self.stop_with(signal.SIGKILL)

        start_thread_soon(listen)

    def stop_with(self, number: int) -> None:
        self.asked_to_stop = True
        if self._pid:
            self.signal(number)
        else:
            self._early.append(number)

    def signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            if self._pid and not self._ended:
                os.kill(self._pid, number)

    def run(
        self, launch: Launch, *, stdin: bool, spawn: Callable[[Callable[[], int]], int] = operator.call
    ) -> tuple[int, int]:
        """Return the exit code and the peak resident size. Descriptors that a launcher has opened for PMI stay open."""
        actions = [] if stdin else [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
        argv = command(launch)
        try:
            self._pid = spawn(
                lambda: os.posix_spawnp(argv[0], argv, environment(launch), file_actions=actions, setsigdef=_IGNORED)
            )
        except OSError as error:
            print(f"hpk: cannot run {argv[0]} on {os.uname().nodename}: {error.strerror}", file=sys.stderr)
            return START_ERROR, 0
        for number in self._early:
            self.signal(number)
        while (ended := os.wait3(0))[0] != self._pid:
            pass
        self._ended = True
        code = os.waitstatus_to_exitcode(ended[1])
        return code if code >= 0 else 128 - code, ended[2].ru_maxrss << 10

    def kill_the_rest(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                for pid in procfs.descendants(os.getpid()):
                    with contextlib.suppress(OSError):
                        os.kill(pid, signal.SIGKILL)
                os.wait()


def contained(keeper: int) -> list[int]:
    """List the container's own processes, without Apptainer's."""
    return [pid for pid in procfs.descendants(keeper) if not procfs.read(f"/proc/{pid}/comm").startswith(_HELPERS)]


def main() -> int:
    keeper = Keeper()
    os.set_inheritable(CONTROL, False)
    with open(RECORD, "rb") as file:
        launch = records.loads(Launch, file.read())
    if os.isatty(0):
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    keeper.obey(CONTROL)
    code, _ = keeper.run(launch, stdin=True)
    keeper.kill_the_rest()
    os._exit(code)
