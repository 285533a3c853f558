"""Turning the fast path on. All else is imported when the pod first makes a socket call, or is called."""

import asyncio
import os
import queue
import select
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from hpk.base.errors import HpkError
from hpk.podnet.fastpath import abi, kernel
from hpk.podnet.namespace import Namespace
from hpk.podnet.node import interface_address
from hpk.podnet.router import Router

T = TypeVar("T")


def open_switch(router: Router, namespace: Namespace, key: bytes, host_ip: str, wanted: bool | None) -> "Switch | None":
    """`wanted` None leaves it to the kernel. Raises HpkError if it is True and the node cannot do it."""
    if wanted is False or (wanted is None and not is_default()):
        return None
    try:
        return Switch(router, namespace, key, host_ip)
    except OSError as error:
        if wanted:
            raise HpkError(f"the fast path cannot run on this node: {error}") from error
        return None


def is_default() -> bool:
    """Whether signals leave trapped calls alone here. That takes Linux 5.19, and guard.py, which is for x86-64."""
    flags = kernel.NEW_LISTENER | kernel.WAIT_KILLABLE_RECV
    return os.uname().machine == "x86_64" and kernel.knows_filter_flags(flags)


class Switch:
    def __init__(self, router: Router, namespace: Namespace, key: bytes, host_ip: str) -> None:
        _check_kernel()
        self.router, self.namespace, self.key, self.host_ip = router, namespace, key, host_ip
        self.loop = asyncio.get_running_loop()
        self.interface = _interface_of(host_ip)
        self.listener = _listen(host_ip, self.interface)
        self.port: int = self.listener.getsockname()[1]
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # One thread for all containers, so that they share a filter, and one that lasts, as their parent.
        threading.Thread(target=self._run_work, name="spawner", daemon=True).start()
        try:
            self.notifier = self.spawn(_install_filter)
        except OSError:
            self._work.put(None)
            self.listener.close()
            raise
        self._stop = os.eventfd(0)
        self._supervisor = threading.Thread(target=self._supervise, name="switch", daemon=True)
        self._supervisor.start()

    def spawn(self, start: Callable[[], T]) -> T:
        outcome: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()

        def work() -> None:
            try:
                outcome.put((start(), None))
            except Exception as error:  # noqa: BLE001 - raised again on the calling thread
                outcome.put((None, error))

        self._work.put(work)
        result: T
        result, error = outcome.get()
        if error:
            raise error
        return result

    def close(self) -> None:
        os.eventfd_write(self._stop, 1)
        self._supervisor.join()
        self._work.put(None)
        self.listener.close()
        os.close(self._stop)

    def _run_work(self) -> None:
        while work := self._work.get():
            work()

    def _supervise(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # one would cut a hand-over short
        try:
            poll = select.poll()
            for fd in (self.notifier, self.listener.fileno(), self._stop):
                poll.register(fd, select.POLLIN)
            if self._stop not in dict(poll.poll()):
                from hpk.podnet.fastpath.supervisor import Supervisor

                Supervisor(self).run(self._stop)
        finally:
            os.close(self.notifier)  # calls then fail, and do not hang


def _check_kernel() -> None:
    if os.uname().machine not in abi.MACHINES:
        raise OSError(f"it has no table of system calls for {os.uname().machine}")
    with socket.socket() as sock:
        try:
            sock.getsockopt(socket.SOL_SOCKET, abi.SO_BUF_LOCK)  # the newest of all that it needs
        except OSError as error:
            raise OSError(f"it needs Linux 5.15, and this is {os.uname().release}") from error
        kernel.copy_socket(os.getpid(), sock.fileno()).close()
    if _setting("kernel/yama/ptrace_scope") == "3":
        raise OSError("kernel.yama.ptrace_scope is 3, which forbids access to other processes")


def _setting(name: str) -> str:
    try:
        with open(f"/proc/sys/{name}") as file:
            return file.read().strip()
    except OSError:
        return ""


def _install_filter() -> int:
    flags = kernel.NEW_LISTENER | kernel.WAIT_KILLABLE_RECV
    return kernel.install_filter(flags if kernel.knows_filter_flags(flags) else kernel.NEW_LISTENER)


def _interface_of(ip: str) -> int:
    """0 if the address is a secondary one, or is kept on the loopback interface and routed."""
    return next((index for index, name in socket.if_nameindex() if name != "lo" and interface_address(name) == ip), 0)


def _listen(ip: str, interface: int) -> socket.socket:
    """An IPv6 socket where there are such, since it takes the options of both families, as programs may expect."""
    try:
        sock = socket.socket(socket.AF_INET6)
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        ip = f"::ffff:{ip}"
    except OSError:
        sock = socket.socket()
    try:
        sock.setsockopt(socket.SOL_SOCKET, abi.SO_BINDTOIFINDEX, interface)  # see options.confine
        sock.bind((ip, 0))
        sock.listen(1024)
    except OSError:
        sock.close()
        raise
    sock.setblocking(False)
    return sock
