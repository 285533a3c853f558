"""One supervised process."""

import contextlib
import ctypes
import logging
import os
import shutil
import signal
import socket
import subprocess
import time
from dataclasses import field
from pathlib import Path

from hpk.base.frozen import frozen

log = logging.getLogger(__name__)

LOG_SIZE = 5 << 20
PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


@frozen
class Component:
    name: str
    argv: tuple[str, ...]
    env: dict[str, str] = field(default_factory=dict)
    inherit: bool = False  # it also gets the supervisor's environment
    after: str = ""  # a socket's path or a local port, which must listen before it starts
    sockets: tuple[str, ...] = ()  # in its working folder; it would not start with those of a killed run there
    grace: float = 10  # from SIGTERM to SIGKILL; 0 for one that has nothing to save
    stays: bool = False  # it runs on while the jobs are ended, so that how they ended can be recorded


class Child:
    def __init__(self, component: Component, logs: Path, folder: Path) -> None:
        self.component = component
        self.log = logs / f"{component.name}.log"
        self.process: subprocess.Popen[bytes] | None = None
        self.restarts = 0
        self._folder = folder
        self._started = self._due = self._delay = 0.0

    def tend(self) -> bool:
        """Start it if its time has come. True if it runs."""
        now = time.monotonic()
        if self.process and self.process.poll() is not None:
            log.warning("%s ended with status %d", self.component.name, self.process.returncode)
            self._back_off(now)
        if not self.process and now >= self._due and _listens(self.component.after):
            self._started = now
            try:
                self.start()
            except OSError as error:
                log.error("cannot start %s: %s", self.component.name, error)
                self._back_off(now)
        return self.process is not None

    def start(self) -> subprocess.Popen[bytes]:
        parent = os.getpid()

        def tie_to_parent() -> None:
            # An etcd that outlived its supervisor would share its files with the next control plane's.
            _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != parent:
                os._exit(1)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())

        for name in self.component.sockets:
            (self._folder / name).unlink(missing_ok=True)
        with self.log.open("ab") as output:
            self.process = subprocess.Popen(
                self.component.argv,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self._folder,
                env={**(os.environ if self.component.inherit else {}), **self.component.env},
                preexec_fn=tie_to_parent,
            )
        log.info("started %s as process %d", self.component.name, self.process.pid)
        return self.process

    def signal(self, number: int) -> None:
        if process := self.process:
            process.send_signal(number)

    def stop(self) -> None:
        if not self.process:
            return
        self.process.terminate()
        try:
            self.process.wait(self.component.grace)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self.process = None

    def _back_off(self, now: float) -> None:
        self._delay = 0.1 if now - self._started > 10 else min(self._delay * 2 + 0.1, 10)
        self.process, self._due = None, now + self._delay
        self.restarts += 1


def rotate(path: Path) -> None:
    """By copying, since the process keeps its log open."""
    with contextlib.suppress(OSError):
        if path.stat().st_size > LOG_SIZE:
            with contextlib.suppress(OSError):  # on a full disk, making room matters more
                shutil.copyfile(path, f"{path}.1")
            os.truncate(path, 0)


def _listens(address: str) -> bool:
    if not address:
        return True
    with socket.socket(socket.AF_INET if address.isdigit() else socket.AF_UNIX) as probe:
        probe.settimeout(1)
        return probe.connect_ex(("127.0.0.1", int(address)) if address.isdigit() else address) == 0
