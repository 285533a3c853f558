"""The way out to the site and the internet: slirp4netns, which turns packets into the node's own connections."""

import asyncio
import contextlib
import logging
import os
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.model.network import WAY_OUT
from hpk.podnet.device import MTU
from hpk.podnet.namespace import Namespace, tune

log = logging.getLogger(__name__)
_SYSCTLS = {"ipv4/neigh/tap0/proxy_delay": "0"}  # The gateway answers its ARP requests at once.


class Slirp:
    def __init__(self, program: Path, namespace: Namespace, on_exit: Callable[[], None]) -> None:
        self._program, self._namespace, self._on_exit = program, namespace, on_exit
        self._output: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Start slirp4netns unless it is running, and return once it carries packets."""
        if self._output and not self._output.done():
            return
        ready, ready_end = os.pipe()
        try:
            process = self._spawn(ready_end)
        except OSError as error:
            os.close(ready)
            raise HpkError(f"cannot start {self._program}: {error.strerror}") from error
        finally:
            os.close(ready_end)
        self._output = asyncio.create_task(self._attend(process))
        if not await _read(ready):
            raise HpkError("slirp4netns ended at once, so this pod has no way out of the pod network")
        self._namespace.run(lambda: tune(_SYSCTLS))

    async def close(self) -> None:
        if self._output:
            self._output.cancel()
            await asyncio.wait([self._output])

    def _spawn(self, ready: int) -> subprocess.Popen[bytes]:
        options = f"--configure --mtu={MTU} --cidr={WAY_OUT} --disable-host-loopback --ready-fd={ready} --exit-fd=0"
        # Slurm signals every process of a job, and the pod needs its network throughout its grace period.
        ending = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (*ending, signal.SIGUSR1, signal.SIGUSR2))
        try:
            return subprocess.Popen(
                [self._program, *options.split(), "--netns-type=path", self._namespace.path, "tap0"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[ready],
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    async def _attend(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stderr
        with process:
            try:
                last = b""
                while text := await _read(os.dup(process.stderr.fileno())):
                    last = text
            finally:
                process.kill()
        log.warning("slirp4netns ended with status %d; its last words: %r", process.returncode, last.decode("latin-1"))
        self._on_exit()


async def _read(fd: int) -> bytes:
    """Read once, and close the descriptor."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, fd)
        loop.add_reader(fd, readable.set)
        cleanup.callback(loop.remove_reader, fd)
        await readable.wait()
        return os.read(fd, 4096)
