"""Run as a program, this tries what the overlay needs. It prints the obstacle and fails, if there is one."""

import errno
import os
import sys
from pathlib import Path

from hpk.base import libc
from hpk.base.errors import HpkError
from hpk.model.network import NetworkPlan
from hpk.podnet.device import open_pod_device


def enter_user_namespace(uid: int, gid: int) -> None:
    """Become these ids in a new user namespace. The process must have one thread."""
    own_uid, own_gid = os.geteuid(), os.getegid()
    try:
        libc.unshare(libc.CLONE_NEWUSER)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {own_uid} 1"), ("gid_map", f"{gid} {own_gid} 1")):
            Path("/proc/self", name).write_text(text)
    except OSError as error:
        cause = "user.max_user_namespaces is 0 or used up" if error.errno == errno.ENOSPC else error.strerror
        raise HpkError(f"cannot make a user namespace: {cause}") from error


def main() -> int:
    try:
        enter_user_namespace(0, 0)
        open_pod_device(NetworkPlan(ip="10.244.0.2"))
    except HpkError as error:
        print(error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
