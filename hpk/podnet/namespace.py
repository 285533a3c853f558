"""A network namespace that this process makes and visits, while staying in the node's."""

import contextlib
import os
from collections.abc import Mapping
from typing import Self

from hpk.base import libc, user_namespaces
from hpk.base.resident import Resident
from hpk.base.user_namespaces import Pair


class Namespace:
    """A thread that has entered cannot go back to the node's namespace, so one stays inside and does all work there.

    Probes and new connections then need no new thread, which the user may be unable to start.
    """

    def __init__(self, fd: int, resident: Resident) -> None:
        self.fd, self._resident = fd, resident
        self.path = f"/proc/{os.readlink('/proc/self')}/fd/{fd}"
        self.run = resident.run
        self.owners: dict[Pair, str] = {}  # the path of its user namespace, if that was made for it

    @classmethod
    def create(cls) -> Self:
        def unshare() -> int:
            libc.unshare(libc.CLONE_NEWNET)
            return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

        resident = Resident()
        try:
            return cls(resident.run(unshare), resident)
        except OSError:
            resident.close()
            raise

    @classmethod
    def create_for(cls, owner: Pair) -> Self:
        """Make one that containers with that uid and gid can administer, from a user namespace of their own."""
        with user_namespaces.made_for(owner, libc.CLONE_NEWNET) as folder:
            users, fd = user_namespaces.keep(f"{folder}/user"), os.open(f"{folder}/net", os.O_RDONLY)
        namespace = cls(fd, Resident())
        namespace.owners[owner] = users
        namespace.run(namespace.enter)
        return namespace

    def enter(self) -> None:
        libc.setns(self.fd, libc.CLONE_NEWNET)

    def close(self) -> None:
        self._resident.close()
        os.close(self.fd)


def tune(sysctls: Mapping[str, str]) -> None:
    """Write settings under /proc/sys/net in the calling thread's namespace. Skip any that the kernel refuses."""
    for name, value in sysctls.items():
        with contextlib.suppress(OSError), open(f"/proc/sys/net/{name}", "wb", buffering=0) as file:
            file.write(value.encode())
