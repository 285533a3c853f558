"""The kernel's interfaces that the fast path needs: call numbers, the seccomp filter, and calls that Python lacks."""

import ctypes
import errno
import os
import signal
import socket
import struct
from collections.abc import Sequence

from hpk.base.frozen import frozen
from hpk.base.libc import LIBC, QUICK_LIBC, checked, pidfd_open, syscall

# A 32-bit x86 program may make its socket calls through socketcall(2), whose first argument is one of these.
SOCKETCALLS = {3: "connect", 4: "listen", 5: "accept", 6: "getsockname", 7: "getpeername", 18: "accept4"}
X32_BIT = 0x40000000
CLOSE_RANGE, PIDFD_GETFD, IO_URING_SETUP = 436, 438, 425  # These are the same on every architecture.
SO_BINDTOIFINDEX, SO_BUF_LOCK, TCP_CLOSE = 62, 72, 7
ERESTARTSYS, ERESTARTNOINTR = 512, 513  # The kernel turns the first into a restart or EINTR, as a handler's flags say.

# Timers and programs' own protocols use these signals, which can therefore come in storms. See tracer.py.
FREQUENT_SIGNALS = (
    *(signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF, signal.SIGUSR1, signal.SIGUSR2, signal.SIGIO),
    *range(34, 37),  # SIGRTMIN and the next, for glibc and for musl
)

NEW_LISTENER, WAIT_KILLABLE_RECV = 1 << 3, 1 << 5
_SET_MODE_FILTER = 1
_PIDFD_THREAD = os.O_EXCL
_Vector = ctypes.c_size_t * 2


@frozen
class CallNumbers:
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
    "x86_64": CallNumbers(317, 312, {0xC000003E: X86_64, 0x40000003: _I386}),
    "aarch64": CallNumbers(277, 272, {0xC00000B7: _ARM64, 0x40000028: _ARM}),
}

_LOAD, _AND, _SUBTRACT, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x14, 0x15, 0x35, 0x06
_NUMBER, _ARCH, _POINTER, _ARGUMENTS = 0, 4, 8, 16  # offsets in struct seccomp_data
_Code = list[tuple[int, int, int, int]]
_ALLOW: _Code = [(_RETURN, 0, 0, 0x7FFF0000)]
_NOTIFY: _Code = [(_RETURN, 0, 0, 0x7FC00000)]
_NO_SUCH_CALL: _Code = [(_RETURN, 0, 0, 0x00050000 | errno.ENOSYS)]
_NEAR = 1 << 14


def filter_program(machine: CallNumbers, own_sigaction: Sequence[int]) -> bytes:
    """Build the filter. A sigaction call from code near one of `own_sigaction` is the agent's, and is not trapped."""
    code = _load(_ARCH)
    for arch, calls in machine.trapped.items():
        # io_uring could connect and accept unseen by the filter. Programs do without it when they get ENOSYS.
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


def machine() -> CallNumbers:
    return MACHINES[os.uname().machine]


def knows_filter_flags(flags: int) -> bool:
    try:
        syscall(machine().seccomp, _SET_MODE_FILTER, flags, 0)
    except OSError as error:
        return error.errno == errno.EFAULT  # The kernel accepted the flags, and then missed the program.
    return False


def install_filter(flags: int) -> int:
    """Trap the socket calls of this thread and of all that it starts. Return the descriptor that reports them."""
    # Before glibc 2.34, the first is libpthread's, while posix_spawn calls libc's own, which lies next to the second.
    own = [
        ctypes.cast(function, ctypes.c_void_p).value or 0 for function in (QUICK_LIBC.sigaction, QUICK_LIBC.sigprocmask)
    ]
    program = filter_program(machine(), own)
    code = ctypes.create_string_buffer(program)
    header = _Vector(len(program) // 8, ctypes.addressof(code))
    return syscall(machine().seccomp, _SET_MODE_FILTER, flags, ctypes.addressof(header))


def read_memory(thread: int, address: int, size: int) -> bytes:
    buffer = ctypes.create_string_buffer(size)
    _transfer("process_vm_readv", thread, address, buffer)
    return buffer.raw


def write_memory(thread: int, address: int, data: bytes) -> None:
    _transfer("process_vm_writev", thread, address, ctypes.create_string_buffer(data, len(data)))


def _transfer(function: str, thread: int, address: int, buffer: "ctypes.Array[ctypes.c_char]") -> None:
    size, one = len(buffer), ctypes.c_long(1)
    ours, theirs = _Vector(ctypes.addressof(buffer), size), _Vector(address, size)
    if checked(getattr(LIBC, function)(thread, ours, one, theirs, one, ctypes.c_long(0))) != size:
        raise OSError(errno.EFAULT, os.strerror(errno.EFAULT))


def copy_descriptor(thread: int, fd: int) -> int:
    """Return a descriptor of ours for the file that `thread` has open as `fd`."""
    try:
        handle = pidfd_open(thread, _PIDFD_THREAD)
    except OSError:  # Before Linux 6.9, only whole processes have a pidfd.
        with open(f"/proc/{thread}/status", "rb", buffering=0) as status:
            handle = pidfd_open(int(status.read(512).partition(b"\nTgid:")[2].split()[0]))
    try:
        return checked(LIBC.syscall(PIDFD_GETFD, handle, fd, 0))
    finally:
        os.close(handle)


def copy_socket(thread: int, fd: int) -> socket.socket:
    copy = copy_descriptor(thread, fd)
    try:
        return socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise


def is_watched(thread: int, epoll: int, fd: int) -> bool:
    """Say whether that thread's `epoll` may hold `fd`. This is much cheaper than reading the whole set."""
    slot = (ctypes.c_uint32 * 3)(epoll, fd, 0)
    try:
        syscall(machine().kcmp, thread, thread, 7, fd, ctypes.addressof(slot))  # KCMP_EPOLL_TFD
    except OSError as error:
        return error.errno != errno.ENOENT
    return True


def watch(epoll: int, fd: int, events: int, data: int) -> None:
    event = struct.pack("=IQ" if os.uname().machine == "x86_64" else "IQ", events, data)  # Only x86-64 packs it.
    checked(QUICK_LIBC.epoll_ctl(epoll, 1, fd, event))


def unshare_descriptors() -> None:
    checked(QUICK_LIBC.unshare(0x400))  # CLONE_FILES


def close_descriptors() -> None:
    syscall(CLOSE_RANGE, 0, 2**31 - 1, 0)


def listen(sock: socket.socket, backlog: int) -> None:
    """Unlike socket.listen, this takes a negative backlog for the largest."""
    checked(QUICK_LIBC.listen(sock.fileno(), backlog))


def disconnect(sock: socket.socket) -> None:
    """Reset a TCP socket's connection, so that it can make another."""
    checked(QUICK_LIBC.connect(sock.fileno(), bytes(16), 16))


def ptrace(request: int, thread: int, data: int = 0, *, address: int = 0) -> None:
    checked(QUICK_LIBC.ptrace(*map(ctypes.c_long, (request, thread, address, data))))
