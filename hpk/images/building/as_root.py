"""Runs a builder so that what needs root seems to succeed.

Without a subuid range a user namespace has one id, so the kernel refuses to give a file or a process to any other.
Package managers do that all the time, and hardly ever check. A seccomp filter answers those calls with success.
"""

import ctypes
import os
import signal
import stat
import sys
from pathlib import Path

from hpk.base.python import module_command

APT_CONFIGURATION = 'APT::Sandbox::User "root";'  # apt does check that it has become its unprivileged user.
_ALLOW, _SUCCEED, _MASKED_EQUAL, _FILE_TYPE = 0x7FFF0000, 0x00050000, 7, 0o170000
_OWNERS = ("chown", "fchown", "lchown", "fchownat", "setgroups")
_IDS = tuple(f"set{kind}{which}id" for kind in ("", "re", "res", "fs") for which in "ug")
_MODE_ARGUMENT = {"mknod": 1, "mknodat": 2}


class _Comparison(ctypes.Structure):
    _fields_ = (("index", ctypes.c_uint), ("test", ctypes.c_int), ("mask", ctypes.c_uint64), ("value", ctypes.c_uint64))


def command(libseccomp: Path) -> list[str]:
    """Put this before a command. With its own PID namespace, nothing that a step starts outlives the build."""
    namespaces = ("unshare", "-Ur", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")
    return [*namespaces, *module_command("hpk.images.building.as_root", libseccomp)]


def _load_filter(library: str) -> None:
    """libseccomp knows the calls' numbers on each architecture."""
    seccomp = ctypes.CDLL(library)
    seccomp.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(seccomp.seccomp_init(_ALLOW))

    def check(result: int) -> None:
        if result < 0:
            sys.exit(f"cannot set up a seccomp filter: {os.strerror(-result)}")

    def pretend(call: str, only: _Comparison | None = None) -> None:
        number = seccomp.seccomp_syscall_resolve_name(call.encode())
        check(seccomp.seccomp_rule_add_array(context, _SUCCEED, number, bool(only), only and ctypes.byref(only)))

    for call in (*_OWNERS, *_IDS):
        pretend(call)
    for call, index in _MODE_ARGUMENT.items():
        pretend(call, _Comparison(index, _MASKED_EQUAL, _FILE_TYPE, stat.S_IFBLK))
    check(seccomp.seccomp_load(context))


def main(library: str, *words: str) -> None:
    _load_filter(library)
    os.umask(0o022)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and a step would inherit that.
    os.execv(words[0], words)


if __name__ == "__main__":
    main(*sys.argv[1:])
