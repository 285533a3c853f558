"""User namespaces with one id, and what the one that this process is in maps."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator

from hpk.base import libc

Pair = tuple[int, int]  # a uid and a gid


def mapped_ids(kind: str) -> int:
    """How many ids this process's user namespace maps. `kind` is uid or gid."""
    with open(f"/proc/self/{kind}_map", "rb") as lines:
        return sum(int(line.split()[2]) for line in lines)


def has_many() -> bool:
    """Whether this process is root over other users, as the agent of a pod with many is."""
    return os.getuid() == 0 and mapped_ids("uid") > 1


@contextlib.contextmanager
def made_for(ids: Pair, others: int = 0) -> Iterator[str]:
    """Make a user namespace in which our root has `ids`, and in it those that the flags `others` name.

    This yields the folder in /proc from which to open them.
    """
    (ready, theirs), (held, release) = os.pipe(), os.pipe()

    def hold() -> None:
        libc.unshare(libc.CLONE_NEWUSER | others)
        os.close(release)
        os.write(theirs, b"1")
        os.read(held, 1)

    with open(ready, "rb", buffering=0) as word, open(release, "wb", buffering=0) as done:
        try:
            child = _fork(hold)
        finally:
            os.close(theirs)
            os.close(held)
        try:
            if word.read(1):
                _write_maps(child, ids, (0, 0))
                yield f"/proc/{child}/ns"
                done.write(b"1")
        finally:
            done.close()
            _join(child)


def keep(path: str) -> str:
    """Keep a namespace for as long as this process lasts, and return a path by which its children can open it."""
    return f"/proc/{os.readlink('/proc/self')}/fd/{os.open(path, os.O_RDONLY)}"


def map_from(parent: int, process: int, inside: Pair, outside: Pair) -> None:
    """Give a process's new user namespace its maps. Only a member of the namespace `parent` above it may do that."""
    if os.path.samestat(os.fstat(parent), os.stat("/proc/self/ns/user")):
        _write_maps(process, inside, outside)
        return

    def work() -> None:
        libc.setns(parent, libc.CLONE_NEWUSER)
        _write_maps(process, inside, outside)

    _join(_fork(work))


def _write_maps(process: int, inside: Pair, outside: Pair) -> None:
    for kind, inner, outer in zip(("uid", "gid"), inside, outside, strict=True):
        with open(f"/proc/{process}/{kind}_map", "wb", buffering=0) as file:
            file.write(b"%d %d 1" % (inner, outer))


def _fork(work: Callable[[], None]) -> int:
    """Only a process with one thread may change its user namespace, and only for good."""
    if child := os.fork():
        return child
    code = errno.EIO
    try:
        work()
        code = 0
    except OSError as error:
        code = error.errno or code
    finally:
        os._exit(code)


def _join(child: int) -> None:
    if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        raise OSError(code, f"cannot set up a user namespace: {os.strerror(code)}")
