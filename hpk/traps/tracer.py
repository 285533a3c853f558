"""The process that traces containers' threads, for two reasons. tracee.py has one: the thread has set its ids.

The other is to keep signals from breaking trapped calls, on x86-64. Until the agent has picked up a trapped call, a
signal withdraws it. If the handler lacks SA_RESTART, the program then sees EINTR from a getsockname, which cannot fail
so, or from a connect that it takes to be under way but that never began. Python's handlers are all of that kind. No
seccomp flag closes the gap. So a process that sets such a handler for a frequent signal is traced from then until it
calls exec, and its withdrawn calls are made again after the handler. It stops for nothing but signals and new threads.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import signal
import socket
import time

from hpk.traps import calls, numbers, threads
from hpk.traps.registers import Registers
from hpk.traps.threads import ptrace
from hpk.traps.tracee import Tracee

_CONT, _DETACH, _SYSCALL, _GETEVENTMSG, _SEIZE, _INTERRUPT, _LISTEN = 7, 17, 24, 0x4201, 0x4206, 0x4207, 0x4208
_OPTIONS = 0x9F  # PTRACE_O_TRACESYSGOOD, _TRACEFORK, _TRACEVFORK, _TRACECLONE, _TRACEEXEC and _TRACESECCOMP
_EVENTS_OF_BIRTH, _EVENT_EXEC, _EVENT_SECCOMP, _EVENT_STOP = (1, 2, 3), 4, 7, 128
_AT_CALL = signal.SIGTRAP | 0x80
_ALL_THREADS = 0x40000000  # __WALL
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP)
_ORPHAN_SECONDS = 10


def main() -> None:
    """Each message on stdin has a request and a thread, and carries a descriptor that is closed when it is done."""
    wake = {signal.SIGCHLD, signal.SIGIO}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, wake)
    requests, tracer = socket.socket(fileno=0), Tracer()
    fcntl.fcntl(requests, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(requests, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    while _serve(requests, tracer):
        try:
            thread, status = os.waitpid(-1, os.WNOHANG | _ALL_THREADS)
        except ChildProcessError:
            thread = status = 0
        if thread:
            tracer.take(thread, status)
        elif tracer.release_orphans():
            signal.sigtimedwait(wake, 1)
        else:
            signal.sigwait(wake)


def _serve(requests: socket.socket, tracer: "Tracer") -> bool:
    while True:
        try:
            message, descriptors, _, _ = socket.recv_fds(requests, 64, 1)
        except BlockingIOError:
            return True
        if not message:
            return False
        request, thread, call_id = message.split()
        with contextlib.suppress(OSError):
            if request == b"ids":
                calls.respond(descriptors[0], int(call_id), -tracer.follow_ids(int(thread)))
            elif request == b"signals":
                tracer.follow_signals(int(thread))
            else:
                tracer.seize(int(thread)).for_good = True
        for descriptor in descriptors:
            os.close(descriptor)


class Tracer:
    def __init__(self) -> None:
        self._tracees: dict[int, Tracee] = {}
        self._newborn: dict[int, tuple[int, float]] = {}  # those that stopped before their parent did: status and time

    def seize(self, thread: int) -> Tracee:
        if thread not in self._tracees:
            ptrace(_SEIZE, thread, _OPTIONS)
            self._tracees[thread] = Tracee(thread)
        return self._tracees[thread]

    def follow_signals(self, thread_id: int) -> None:
        tried: set[str] = set()
        while found := set(os.listdir(f"/proc/{thread_id}/task")) - tried:
            tried |= found
            for thread in found:
                with contextlib.suppress(OSError):  # A debugger has it, or it is newborn.
                    self.seize(int(thread)).for_signals = True

    def follow_ids(self, thread: int) -> int:
        """Return the error for the thread's trapped call. It repeats the call after a stop, and so in our sight."""
        try:
            self.seize(thread).awaited = True
            ptrace(_INTERRUPT, thread)
        except OSError:  # A debugger has it.
            return errno.EPERM
        return numbers.ERESTARTNOINTR

    def take(self, thread: int, status: int) -> None:
        """Take a thread's stop or end."""
        if not os.WIFSTOPPED(status):
            self._tracees.pop(thread, None)
            self._newborn.pop(thread, None)
            return
        with contextlib.suppress(OSError):  # It has been killed.
            if status >> 16 == _EVENT_EXEC:  # A thread that calls exec takes over the id of its process.
                self._tracees[thread] = self._tracees.pop(_event_message(thread), Tracee(thread))
                self._tracees[thread].thread = thread
            if thread in self._tracees:
                self._stopped(self._tracees[thread], os.WSTOPSIG(status), status >> 16)
            else:
                self._newborn[thread] = status, time.monotonic()

    def release_orphans(self) -> bool:
        """A parent that is killed as it forks never reports its child. Return whether any child still waits."""
        for thread, (_, since) in list(self._newborn.items()):
            if time.monotonic() - since > _ORPHAN_SECONDS:
                self._adopt(Tracee(thread))
        return bool(self._newborn)

    def _adopt(self, child: Tracee) -> None:
        self._tracees[child.thread] = child
        if child.thread in self._newborn:
            self.take(child.thread, self._newborn.pop(child.thread)[0])

    def _stopped(self, tracee: Tracee, number: int, event: int) -> None:
        thread, deliver = tracee.thread, 0
        if event == _EVENT_STOP and number != signal.SIGTRAP:
            tracee.in_call = False
            ptrace(_LISTEN, thread)  # Job control has stopped it, so it stays stopped until SIGCONT.
            return
        if number in _FAULTS and not event and not _catches(thread, number):
            self._detach(tracee, number)  # A fault would not end a container's first process while it is traced.
            return
        with contextlib.suppress(OSError):  # Whatever went wrong, the thread must go on.
            if number == _AT_CALL:
                tracee.call_stopped()
            elif event == _EVENT_SECCOMP:
                tracee.filter_stopped()
            else:
                tracee.in_call, deliver = event not in (0, _EVENT_STOP), 0 if event else number
                if event in _EVENTS_OF_BIRTH:
                    self._adopt(tracee.child(_event_message(thread)))
                elif event == _EVENT_EXEC:
                    tracee.executed()
                elif not event:
                    _repeat_if_withdrawn(thread)
        if tracee.stops_at_calls:
            ptrace(_SYSCALL, thread, deliver)
        elif tracee.for_signals or tracee.for_good:
            tracee.in_call = False
            ptrace(_CONT, thread, deliver)
        else:
            self._detach(tracee, deliver)

    def _detach(self, tracee: Tracee, number: int) -> None:
        del self._tracees[tracee.thread]
        ptrace(_DETACH, tracee.thread, number)


def _event_message(thread: int) -> int:
    message = ctypes.c_ulong()
    ptrace(_GETEVENTMSG, thread, ctypes.addressof(message))
    return message.value


def _catches(thread: int, number: int) -> bool:
    return bool(int(threads.status(thread, b"SigCgt")[0], 16) >> (number - 1) & 1)


def _repeat_if_withdrawn(thread: int) -> None:
    call = Registers(thread)
    if call.table is numbers.X86_64 and call.result == -numbers.ERESTARTSYS and _was_withdrawn(thread, call):
        call.finish(-numbers.ERESTARTNOINTR)


def _was_withdrawn(thread: int, call: Registers) -> bool:
    """Say whether the signal interrupted a call that it could not have interrupted without the filter."""
    if call.name not in ("connect", "accept", "accept4"):
        return call.name in numbers.SOCKET_CALLS | numbers.USER_CALLS
    with threads.copy_socket(thread, call.arguments[0] & 0x7FFFFFFF) as sock:
        if not os.get_blocking(sock.fileno()):
            return True
        if call.name != "connect":
            return False
        is_tcp = sock.family != socket.AF_UNIX and sock.proto == socket.IPPROTO_TCP
        return not is_tcp or sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == numbers.TCP_CLOSE
