"""Builds and installs seccomp filters."""

import ctypes
import errno
import signal
import struct
from collections.abc import Collection, Sequence

from hpk.base.libc import QUICK_LIBC, syscall
from hpk.traps.numbers import IO_URING_SETUP, SOCKETCALLS, X32_BIT, Machine, machine

# Timers and programs' own protocols use these signals, which can therefore come in storms. See tracer.py.
FREQUENT_SIGNALS = (
    *(signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF, signal.SIGUSR1, signal.SIGUSR2, signal.SIGIO),
    *range(34, 37),  # SIGRTMIN and the next, for glibc and for musl
)
SET_MODE_FILTER = 1
SPEC_ALLOW = 1 << 2  # Without this, kernels before 5.16 slow the program down.
NEW_LISTENER, TSYNC_ESRCH, WAIT_KILLABLE_RECV = 1 << 3, 1 << 4, 1 << 5
NOTIFY, TRACE = 0x7FC00000, 0x7FF00000

_LOAD, _AND, _SUBTRACT, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x14, 0x15, 0x35, 0x06
_NUMBER, _ARCH, _POINTER, _ARGUMENTS = 0, 4, 8, 16  # offsets in struct seccomp_data
_Code = list[tuple[int, int, int, int]]
_ALLOW: _Code = [(_RETURN, 0, 0, 0x7FFF0000)]
_NO_SUCH_CALL: _Code = [(_RETURN, 0, 0, 0x00050000 | errno.ENOSYS)]
_NEAR = 1 << 14


def program(machine: Machine, names: Collection[str], action: int, own_sigaction: Sequence[int] = ()) -> bytes:
    """Build a filter that traps the named calls, but not a sigaction from code near one of `own_sigaction`."""
    code = _load(_ARCH)
    for table in machine.tables:
        block = [*_load(_NUMBER), (_AND, 0, 0, ~X32_BIT & 0xFFFFFFFF)]
        if "accept" in names:  # io_uring could accept a decoy unseen. Programs do without it when they get ENOSYS.
            block += _when(IO_URING_SETUP, _NO_SUCH_CALL)
        for name, number in table.numbers.items():
            if name in names:
                block += _when(number, _verdict(name, [(_RETURN, 0, 0, action)], own_sigaction))
        code += _when(table.arch, block + _ALLOW)
    return b"".join(struct.pack("HBBI", *instruction) for instruction in code + _ALLOW)


def _verdict(name: str, trap: _Code, own_sigaction: Sequence[int]) -> _Code:
    if name == "socketcall":
        return _load(_ARGUMENTS) + [line for number in SOCKETCALLS for line in _when(number, trap)] + _ALLOW
    if name != "sigaction":
        return trap
    # The child of a vfork resets its handlers while its parent holds the interpreter's lock, so nobody could answer.
    ours: _Code = []
    for address in own_sigaction:
        ours += [*_load(_POINTER), (_SUBTRACT, 0, 0, (address - _NEAR) & 0xFFFFFFFF), (_IF_AT_LEAST, 1, 0, 2 * _NEAR)]
        ours += _ALLOW
    query = _load(_ARGUMENTS + 8) + _when(0, _load(_ARGUMENTS + 12) + _when(0, _ALLOW))
    frequent = _load(_ARGUMENTS) + [line for number in FREQUENT_SIGNALS for line in _when(number, trap)]
    return ours + query + frequent + _ALLOW


def _load(offset: int) -> _Code:
    return [(_LOAD, 0, 0, offset)]


def _when(value: int, block: _Code) -> _Code:
    return [(_IF_EQUAL, 0, len(block), value), *block]


def knows(flags: int) -> bool:
    try:
        _seccomp(flags, 0)
    except OSError as error:
        return error.errno == errno.EFAULT  # The kernel accepted the flags, and then missed the program.
    return False


def install(names: Collection[str], action: int, flags: int) -> int:
    """Trap calls of this thread and of all that it starts. With NEW_LISTENER, return the descriptor that has them."""
    # Before glibc 2.34, the first is libpthread's, while posix_spawn calls libc's own, which lies next to the second.
    own = [
        ctypes.cast(function, ctypes.c_void_p).value or 0 for function in (QUICK_LIBC.sigaction, QUICK_LIBC.sigprocmask)
    ]
    text = program(machine(), names, action, own)
    code = ctypes.create_string_buffer(text)
    header = (ctypes.c_size_t * 2)(len(text) // 8, ctypes.addressof(code))
    return _seccomp(flags | SPEC_ALLOW, ctypes.addressof(header))


def _seccomp(flags: int, address: int) -> int:
    return syscall(machine().tables[0].numbers["seccomp"], SET_MODE_FILTER, flags, address)
