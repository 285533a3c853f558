"""A process that keeps signals from breaking trapped calls, on x86-64.

Until the agent has picked up a trapped call, a signal withdraws it. If the handler lacks SA_RESTART, the program then
sees EINTR from a getsockname, which cannot fail so, or from a connect that it takes to be under way but that never
began. Python's handlers are all of that kind. No seccomp flag closes the gap. So a process that sets such a handler
for a frequent signal is traced from then until it calls exec, and its withdrawn calls are made again after the
handler. It stops for nothing but signals and new threads.
"""

import contextlib
import ctypes
import fcntl
import os
import signal
import socket

from hpk.podnet.fastpath import kernel

_POKEUSER, _CONT, _GETREGS, _DETACH, _SEIZE, _LISTEN = 6, 7, 12, 17, 0x4206, 0x4208
_FOLLOW = 0x02 | 0x08 | 0x10  # PTRACE_O_TRACEFORK, _TRACECLONE and _TRACEEXEC
_EVENT_EXEC, _EVENT_STOP = 4, 128
_ALL_THREADS = 0x40000000  # __WALL
_RAX, _RDI, _ORIG_RAX, _REGISTERS = 10, 14, 15, 27  # in struct user_regs_struct
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP)


def main() -> None:
    """Each message on stdin names a thread, and carries a descriptor that is closed once the thread is traced."""
    wake = {signal.SIGCHLD, signal.SIGIO}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, wake)
    requests = socket.socket(fileno=0)
    fcntl.fcntl(requests, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(requests, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    while _serve(requests):
        with contextlib.suppress(ChildProcessError):
            while (stop := os.waitpid(-1, os.WNOHANG | _ALL_THREADS))[0]:
                with contextlib.suppress(OSError):  # The thread has been killed.
                    _resume(*stop)
        signal.sigwait(wake)


def _serve(requests: socket.socket) -> bool:
    while True:
        try:
            message, answers, _, _ = socket.recv_fds(requests, 32, 1)
        except BlockingIOError:
            return True
        if not message:
            return False
        with contextlib.suppress(OSError):
            _seize(int(message))
        for answer in answers:
            os.close(answer)


def _seize(thread_id: int) -> None:
    tried: set[str] = set()
    while threads := set(os.listdir(f"/proc/{thread_id}/task")) - tried:
        tried |= threads
        for thread in threads:
            with contextlib.suppress(OSError):  # It is traced already, by us or by a debugger.
                kernel.ptrace(_SEIZE, int(thread), _FOLLOW)


def _resume(thread: int, status: int) -> None:
    if not os.WIFSTOPPED(status):
        return
    number, event = os.WSTOPSIG(status), status >> 16
    if event == _EVENT_EXEC:
        kernel.ptrace(_DETACH, thread)
    elif event == _EVENT_STOP and number != signal.SIGTRAP:
        kernel.ptrace(_LISTEN, thread)  # Job control has stopped it, so it stays stopped until SIGCONT.
    elif event:
        kernel.ptrace(_CONT, thread)
    elif number in _FAULTS and not _catches(thread, number):
        kernel.ptrace(_DETACH, thread, number)  # A fault would not end a container's first process while it is traced.
    else:
        with contextlib.suppress(OSError):
            if _was_withdrawn(thread):
                kernel.ptrace(_POKEUSER, thread, -kernel.ERESTARTNOINTR, address=8 * _RAX)
        kernel.ptrace(_CONT, thread, number)


def _catches(thread: int, number: int) -> bool:
    with open(f"/proc/{thread}/status", "rb") as status:
        return bool(int(status.read().rpartition(b"\nSigCgt:")[2].split()[0], 16) >> (number - 1) & 1)


def _was_withdrawn(thread: int) -> bool:
    """Say whether the signal interrupted a call that it could not have interrupted without the filter."""
    registers = (ctypes.c_long * _REGISTERS)()
    kernel.ptrace(_GETREGS, thread, ctypes.addressof(registers))
    name = kernel.X86_64.get(registers[_ORIG_RAX])
    if name is None or registers[_RAX] != -kernel.ERESTARTSYS:
        return False
    if name not in ("connect", "accept", "accept4"):
        return True
    with kernel.copy_socket(thread, registers[_RDI] & 0x7FFFFFFF) as sock:
        if not os.get_blocking(sock.fileno()):
            return True
        if name != "connect":
            return False
        is_tcp = sock.family != socket.AF_UNIX and sock.proto == socket.IPPROTO_TCP
        return not is_tcp or sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == kernel.TCP_CLOSE
