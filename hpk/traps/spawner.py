"""Starts containers under the filter, and gives the first answer to their calls that set ids."""

import atexit
import contextlib
import errno
import os
import select
import signal
import socket
import subprocess
import threading
from collections.abc import Callable
from typing import TypeVar

from hpk.base import user_namespaces
from hpk.base.python import python_command
from hpk.base.resident import Resident
from hpk.base.shortage import start_thread
from hpk.traps import filters, numbers, threads, users
from hpk.traps.calls import TrappedCall

T = TypeVar("T")
Spawn = Callable[[Callable[[], int]], int]  # calls a function that starts a process


def check_tracing() -> None:
    """Raises OSError if this node keeps the agent from looking into the containers' processes."""
    numbers.machine()
    scope = ""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/yama/ptrace_scope") as file:
        scope = file.read().strip()
    if scope == "3":
        raise OSError("kernel.yama.ptrace_scope is 3, which forbids access to other processes")


def spawn_for_root() -> Spawn:
    """Return what starts the root containers of a pod that has no fast path. Raises OSError if the node cannot."""
    check_tracing()
    if not filters.knows(filters.TSYNC_ESRCH):
        return _spawn_traced()
    spawner = Spawner(frozenset())

    def serve() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        spawner.wait_for_socket_call()

    start_thread(serve)
    return spawner.spawn


def _spawn_traced() -> Spawn:
    """Before Linux 5.7 the agent may be unable to answer calls, so the containers are traced from their start."""
    thread, tracer = Resident(), TracerClient()

    def prepare() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with tracer.ask("always", own := threading.get_native_id()) as done:
            done.recv(1)
        if not tracer.traces(own):
            raise OSError("this node does not allow ptrace")
        filters.install(numbers.USER_CALLS, filters.TRACE, 0)

    thread.run(prepare)
    atexit.register(tracer.close)  # This keeps the client, and so the tracer, for as long as the agent runs.
    return thread.run


class Spawner:
    """One thread starts the containers, so that they inherit one filter. As their parent, it must outlive them."""

    def __init__(self, names: frozenset[str], *, ids: bool = True) -> None:
        """Trap the named calls, and with `ids` those by which a container leaves root."""
        if ids and not user_namespaces.has_many():
            names |= numbers.USER_CALLS
        flags = filters.NEW_LISTENER
        if filters.knows(flags | filters.WAIT_KILLABLE_RECV):
            flags |= filters.WAIT_KILLABLE_RECV
        self.tracer = TracerClient()
        self._thread = Resident()
        try:
            self.notifier = self.spawn(lambda: filters.install(names, filters.NOTIFY, flags))
        except OSError:
            self._thread.close()
            raise

    def spawn(self, start: Callable[[], T]) -> T:
        """Call `start` on the thread that has the filter, so that the processes that it starts have it too."""
        return self._thread.run(start)

    def wait_for_socket_call(self, *others: int) -> TrappedCall | None:
        """Answer the other calls meanwhile. Return None if one of the descriptors `others` becomes readable first."""
        poll = select.poll()
        for descriptor in (self.notifier, *others):
            poll.register(descriptor, select.POLLIN)
        while dict(poll.poll()).keys().isdisjoint(others):
            if call := self.receive():
                return call
        return None

    def receive(self) -> TrappedCall | None:
        """Take the next call. Return it if it is the fast path's, and otherwise deal with it, without waiting."""
        try:
            call = TrappedCall(self.notifier)
        except OSError:
            return None
        if call.name not in numbers.USER_CALLS:
            return call
        try:
            self._answer(call)
        except OSError as error:
            call.finish(error.errno or errno.EAGAIN)
        return None

    def close(self) -> None:
        self.tracer.close()
        self._thread.close()

    def _answer(self, call: TrappedCall) -> None:
        """Most calls change nothing, as crun's do, or must fail. Those need no tracer."""
        if call.name == "setns":
            if users.must_not_join(call.thread, call.integer(0), call.integer(1)):
                raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        elif ids := users.kernel_ids(call.thread):
            privileged = ids.user.effective == 0 and users.has_capability_for(call.thread, call.name)
            if self.tracer.traces(call.thread) or ids.after(call.name, call.arguments, privileged=privileged) != ids:
                self.tracer.send("ids", call.thread, self.notifier, call.id)
                return
        call.proceed()


class TracerClient:
    """Starts tracer.py when first needed. The agent cannot trace, since its reaping would swallow the events."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def traces(self, thread: int) -> bool:
        return self._running is not None and threads.status(thread, b"TracerPid") == [b"%d" % self._running[0].pid]

    def ask(self, request: str, thread: int) -> socket.socket:
        """Return a socket that becomes readable once the thread is traced, or cannot be."""
        answer, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as undo:
            undo.enter_context(answer)
            self.send(request, thread, theirs.fileno())
            undo.pop_all()
        return answer

    def send(self, request: str, thread: int, descriptor: int, call_id: int = 0) -> None:
        if self._running and self._running[0].poll() is not None:
            self.close()
        self._running = self._running or _start_tracer()
        socket.send_fds(self._running[1], [f"{request} {thread} {call_id}".encode()], [descriptor])

    def close(self) -> None:
        if self._running:
            (process, requests), self._running = self._running, None
            requests.close()
            process.wait()


def _start_tracer() -> "tuple[subprocess.Popen[bytes], socket.socket]":
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        # It inherits this thread's mask, so the signals that Slurm sends to a whole job pass it by.
        return subprocess.Popen(python_command("hpk.traps.tracer"), stdin=theirs.fileno()), ours
