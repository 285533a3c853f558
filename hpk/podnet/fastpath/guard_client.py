"""The agent's side of guard.py, which is started when a pod first needs it."""

import socket
import subprocess

from hpk.base.python import python_command
from hpk.podnet.fastpath.tasks import READ, Task

_PATIENCE = 10.0


class Guard:
    """A process of its own, since the agent reaps whatever it can wait for, and would take a tracer's events too."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._requests: socket.socket | None = None

    def protect(self, thread: int) -> Task[None]:
        """Returns once all threads of that one's process are guarded, or cannot be."""
        if self._requests is None:
            self._requests = self._start()
        answer, theirs = socket.socketpair()
        with answer:
            with theirs:
                socket.send_fds(self._requests, [b"%d" % thread], [theirs.fileno()])
            yield answer.fileno(), READ, _PATIENCE

    def _start(self) -> socket.socket:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            # It inherits this thread's mask, so the signals that Slurm sends to a whole job pass it by.
            self._process = subprocess.Popen(python_command("hpk.podnet.fastpath.guard"), stdin=theirs.fileno())
        ours.setblocking(False)
        return ours

    def close(self) -> None:
        if self._requests is not None and self._process is not None:
            self._requests.close()
            self._process.wait()
