"""Tells a component that works from one that only lives. The supervisor uses it, so it needs only the standard library.

A probe connects to the component and at once closes its own direction. The kernel accepts a connection for a process
that hangs too, but only a working one closes the other direction. That needs no credentials, and logs nothing.
"""

import contextlib
import json
import socket
from pathlib import Path

from hpk.state.layout import ClusterFolder

Endpoint = str | tuple[str, int]  # the path of a Unix socket, or a host and port

PROBE_EVERY = 10
SILENT_AFTER = 6  # seconds without an answer after which a component counts as not responding
HUNG_AFTER = 30  # and after which it is restarted
FIRST_ANSWER = 300  # The API server listens long before it answers, and more so on a busy host.
_SOCKETS = {"etcd": "etcd:0", "kubelet": "egress", "gateway": "gateway"}
_PORTS = {"apiserver": "apiserver", "coredns": "dns", "controllers": "webhook"}


def endpoints(folder: ClusterFolder) -> dict[str, Endpoint]:
    """By component. The controller manager has none."""
    info = json.loads(folder.info.read_bytes())
    sockets: dict[str, Endpoint] = {name: f"{info['sockets']}/{file}" for name, file in _SOCKETS.items()}
    return sockets | {name: ("127.0.0.1", info["ports"][key]) for name, key in _PORTS.items()}


def knock(endpoint: Endpoint) -> socket.socket:
    """Begin a probe. The socket becomes readable when the component answers. Raises OSError if nothing listens."""
    probe = socket.socket(socket.AF_UNIX if isinstance(endpoint, str) else socket.AF_INET)
    try:
        probe.settimeout(1)
        probe.connect(endpoint)
        probe.shutdown(socket.SHUT_WR)
    except OSError:
        probe.close()
        raise
    probe.setblocking(False)
    return probe


class Health:
    """The health of one run of a component. It never waits, and is told how much time has passed between checks."""

    def __init__(self, pid: int, endpoint: Endpoint | None) -> None:
        self._pid, self._endpoint = pid, endpoint
        self._probe: socket.socket | None = None
        self._has_answered = False
        self._silence = self._rest = 0.0
        self._stopped = False

    @property
    def responding(self) -> bool:
        return self._silence < SILENT_AFTER or not (self._has_answered or self._stopped)

    def check(self, elapsed: float) -> str:
        """Why the component must be restarted, if it must."""
        if self._has_answered and isinstance(self._endpoint, str) and not Path(self._endpoint).exists():
            return f"has lost its socket {self._endpoint}"
        self._rest -= elapsed
        if self._rest > 0:
            return ""
        self._stopped = _is_stopped(self._pid)
        if not self._stopped and self._answers():
            self._silence, self._rest = 0, PROBE_EVERY
            return ""
        self._silence += elapsed
        limit = HUNG_AFTER if self._has_answered or self._stopped else FIRST_ANSWER
        return f"has not answered for {limit} s" if self._silence >= limit else ""

    def close(self) -> None:
        if self._probe:
            self._probe.close()
        self._probe = None

    def _answers(self) -> bool:
        if not self._endpoint:
            return True
        try:
            self._probe = self._probe or knock(self._endpoint)
        except OSError:
            if not self._has_answered:  # It is still starting, perhaps on a slow disk, which a restart would not help.
                self._silence = 0
            return False
        try:
            with contextlib.suppress(ConnectionError):
                self._probe.recv(1)
        except BlockingIOError:
            return False
        self.close()
        self._has_answered = True
        return True


def _is_stopped(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"T"
    except OSError:
        return False
