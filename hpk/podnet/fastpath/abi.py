"""System call numbers, and the seccomp filter that is made from them."""

import errno
import signal
import struct
from collections.abc import Sequence

from hpk.base.frozen import frozen

# A 32-bit x86 program may make its socket calls through socketcall(2), whose first argument is one of these.
SOCKETCALLS = {3: "connect", 4: "listen", 5: "accept", 6: "getsockname", 7: "getpeername", 18: "accept4"}
X32_BIT = 0x40000000
CLOSE_RANGE, PIDFD_GETFD, IO_URING_SETUP = 436, 438, 425  # the same everywhere
SO_BINDTOIFINDEX, SO_BUF_LOCK = 62, 72

# The signals of timers and of programs' own protocols, which can come in storms. See guard.py.
FREQUENT_SIGNALS = (
    *(signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF, signal.SIGUSR1, signal.SIGUSR2, signal.SIGIO),
    *range(34, 37),  # SIGRTMIN and the next, for glibc and for musl
)


@frozen
class Machine:
    seccomp: int
    kcmp: int
    trapped: dict[int, dict[int, str]]  # by AUDIT_ARCH and number; the native table comes first


def _table(**numbers: int) -> dict[int, str]:
    return {number: name for name, number in numbers.items()}


X86_64 = _table(connect=42, accept=43, listen=50, getsockname=51, getpeername=52, accept4=288, sigaction=13)
_I386 = _table(connect=362, listen=363, accept4=364, getsockname=367, getpeername=368, socketcall=102)
_ARM64 = _table(listen=201, accept=202, connect=203, getsockname=204, getpeername=205, accept4=242)
_ARM = _table(connect=283, listen=284, accept=285, getsockname=286, getpeername=287, accept4=366)
MACHINES = {
    "x86_64": Machine(317, 312, {0xC000003E: X86_64, 0x40000003: _I386}),
    "aarch64": Machine(277, 272, {0xC00000B7: _ARM64, 0x40000028: _ARM}),
}

_LOAD, _AND, _SUBTRACT, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x14, 0x15, 0x35, 0x06
_NUMBER, _ARCH, _POINTER, _ARGUMENTS = 0, 4, 8, 16  # offsets in struct seccomp_data
_Code = list[tuple[int, int, int, int]]
_ALLOW: _Code = [(_RETURN, 0, 0, 0x7FFF0000)]
_NOTIFY: _Code = [(_RETURN, 0, 0, 0x7FC00000)]
_NO_SUCH_CALL: _Code = [(_RETURN, 0, 0, 0x00050000 | errno.ENOSYS)]
_NEAR = 1 << 14


def filter_program(machine: Machine, own_sigaction: Sequence[int]) -> bytes:
    """`own_sigaction` has the addresses near which this process makes that call."""
    code = _load(_ARCH)
    for arch, calls in machine.trapped.items():
        # A ring would connect and accept behind our back. Programs that use one fall back on ENOSYS.
        block = [*_load(_NUMBER), (_AND, 0, 0, ~X32_BIT & 0xFFFFFFFF), *_when(IO_URING_SETUP, _NO_SUCH_CALL)]
        for number, name in calls.items():
            block += _when(number, _verdict(name, own_sigaction))
        code += _when(arch, block + _ALLOW)
    return b"".join(struct.pack("HBBI", *instruction) for instruction in code + _ALLOW)


def _verdict(name: str, own_sigaction: Sequence[int]) -> _Code:
    if name == "socketcall":
        return _load(_ARGUMENTS) + [line for number in SOCKETCALLS for line in _when(number, _NOTIFY)] + _ALLOW
    if name != "sigaction":
        return _NOTIFY
    # The child of a vfork resets its handlers while its parent holds the interpreter's lock, so nobody could answer.
    ours: _Code = []
    for address in own_sigaction:
        ours += [*_load(_POINTER), (_SUBTRACT, 0, 0, (address - _NEAR) & 0xFFFFFFFF), (_IF_AT_LEAST, 1, 0, 2 * _NEAR)]
        ours += _ALLOW
    query = _load(_ARGUMENTS + 8) + _when(0, _load(_ARGUMENTS + 12) + _when(0, _ALLOW))
    frequent = _load(_ARGUMENTS) + [line for number in FREQUENT_SIGNALS for line in _when(number, _NOTIFY)]
    return ours + query + frequent + _ALLOW


def _load(offset: int) -> _Code:
    return [(_LOAD, 0, 0, offset)]


def _when(value: int, block: _Code) -> _Code:
    return [(_IF_EQUAL, 0, len(block), value), *block]
