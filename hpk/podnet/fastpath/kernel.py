"""The system calls that Python has no function for."""

import ctypes
import errno
import os
import socket
import struct

from hpk.base.libc import pidfd_open
from hpk.podnet.fastpath import abi

NEW_LISTENER, WAIT_KILLABLE_RECV = 1 << 3, 1 << 5
_SET_MODE_FILTER = 1
_PIDFD_THREAD = os.O_EXCL

# Quick calls keep the interpreter's lock: on giving it up, a thread may wait long to get it back.
_libc = ctypes.PyDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long
_blocking = ctypes.CDLL(None, use_errno=True)
_Vector = ctypes.c_size_t * 2


def machine() -> abi.Machine:
    return abi.MACHINES[os.uname().machine]


def checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def syscall(number: int, *arguments: int) -> int:
    return checked(_libc.syscall(*map(ctypes.c_long, (number, *arguments))))


def knows_filter_flags(flags: int) -> bool:
    try:
        syscall(machine().seccomp, _SET_MODE_FILTER, flags, 0)
    except OSError as error:
        return error.errno == errno.EFAULT  # it got as far as the missing program
    return False


def install_filter(flags: int) -> int:
    """Trap the socket calls of this thread and of all that it starts. Returns the descriptor that hears of them."""
    # Before glibc 2.34, the first is libpthread's, while posix_spawn calls libc's own, which lies next to the second.
    own = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in (_libc.sigaction, _libc.sigprocmask)]
    program = abi.filter_program(machine(), own)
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
    if checked(getattr(_blocking, function)(thread, ours, one, theirs, one, ctypes.c_long(0))) != size:
        raise OSError(errno.EFAULT, os.strerror(errno.EFAULT))


def copy_descriptor(thread: int, fd: int) -> int:
    """A descriptor of ours for the file that `thread` has open as `fd`."""
    try:
        handle = pidfd_open(thread, _PIDFD_THREAD)
    except OSError:  # before Linux 6.9, only whole processes have a handle
        with open(f"/proc/{thread}/status", "rb", buffering=0) as status:
            handle = pidfd_open(int(status.read(512).partition(b"\nTgid:")[2].split()[0]))
    try:
        return checked(_blocking.syscall(abi.PIDFD_GETFD, handle, fd, 0))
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
    """Whether that thread's `epoll` may hold `fd`. Much cheaper than reading the whole set."""
    slot = (ctypes.c_uint32 * 3)(epoll, fd, 0)
    try:
        syscall(machine().kcmp, thread, thread, 7, fd, ctypes.addressof(slot))  # KCMP_EPOLL_TFD
    except OSError as error:
        return error.errno != errno.ENOENT
    return True


def watch(epoll: int, fd: int, events: int, data: int) -> None:
    event = struct.pack("=IQ" if os.uname().machine == "x86_64" else "IQ", events, data)  # packed on x86-64 alone
    checked(_libc.epoll_ctl(epoll, 1, fd, event))


def unshare_descriptors() -> None:
    checked(_libc.unshare(0x400))  # CLONE_FILES


def close_descriptors() -> None:
    syscall(abi.CLOSE_RANGE, 0, 2**31 - 1, 0)


def listen(sock: socket.socket, backlog: int) -> None:
    """Unlike the method, this takes a negative backlog for the largest."""
    checked(_libc.listen(sock.fileno(), backlog))


def disconnect(sock: socket.socket) -> None:
    """Reset a TCP socket's connection, so that it can make another."""
    checked(_libc.connect(sock.fileno(), bytes(16), 16))


def ptrace(request: int, thread: int, data: int = 0, *, address: int = 0) -> None:
    checked(_libc.ptrace(*map(ctypes.c_long, (request, thread, address, data))))
