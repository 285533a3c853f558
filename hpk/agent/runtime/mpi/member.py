"""A rank's way into the pod network: it enters the namespaces of its node's member, which share_server.py holds."""

import json
import os
import re
import socket
import struct
import time
from collections.abc import Mapping
from pathlib import Path

from hpk.agent.runtime.node import linux
from hpk.agent.runtime.node.paths import Bind
from hpk.base import libc
from hpk.base.errors import HpkError

MAX_MESSAGE = 1 << 14
_START_SECONDS = 120


def is_own(connection: socket.socket) -> bool:
    """Check the peer's user, since any user of the node can connect to an abstract socket, or take its name."""
    uid: int = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
    return uid == os.getuid()


def join(name: str, variables: Mapping[str, str]) -> list[Bind]:
    """Move this process, which must have one thread, into the member's namespaces. Returns its files for /etc."""
    servers = " ".join(value for key, value in variables.items() if key.startswith("PMIX_SERVER_URI"))
    with _connect(name) as server:
        server.send(json.dumps(sorted({int(port) for port in re.findall(r"127\.0\.0\.1:(\d+)", servers)})).encode())
        answer, namespaces, _, _ = socket.recv_fds(server, MAX_MESSAGE, 2)
    if len(namespaces) != 2:
        raise HpkError(f"cannot join the pod network: {answer.decode()}")
    uid, gid = os.getuid(), os.getgid()
    for descriptor in namespaces:
        linux.enter(f"/proc/self/fd/{descriptor}")
        os.close(descriptor)
    libc.unshare(libc.CLONE_NEWNS)
    linux.mount("sysfs", Path("/sys"), "sysfs")  # UCX looks for interfaces there.
    # The member's user namespace calls this user root, and the PMIx server admits only the job's own uid.
    libc.unshare(libc.CLONE_NEWUSER)
    Path("/proc/self/uid_map").write_text(f"{uid} 0 1")
    Path("/proc/self/gid_map").write_text(f"{gid} 0 1")
    return [Bind(source, target) for target, source in json.loads(answer).items()]


def _connect(name: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    deadline = time.monotonic() + _START_SECONDS
    while connection.connect_ex(f"\0{name}"):
        if time.monotonic() > deadline:
            raise HpkError("this node's member of the pod network did not start; see the pod's job.out")
        time.sleep(0.05)
    if not is_own(connection):
        raise HpkError("another user holds the socket of this node's member of the pod network")
    return connection
