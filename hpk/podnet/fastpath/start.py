"""Turns the fast path on. To keep a pod's start quick, the rest is imported only when a socket first needs it."""

import asyncio
import contextlib
import os
import signal
import socket

from hpk.base.errors import HpkError
from hpk.base.shortage import start_thread
from hpk.model.network import NetworkPlan
from hpk.podnet.fastpath import kernel
from hpk.podnet.namespace import Namespace
from hpk.podnet.node import interface_address
from hpk.podnet.router import Router
from hpk.traps import filters, numbers, threads
from hpk.traps.spawner import Spawner, check_tracing


def open_fast_path(
    router: Router, namespace: Namespace, key: bytes, host_ip: str, wanted: bool | None
) -> "FastPath | None":
    """With `wanted` None, the node's kernel decides. Raises HpkError if it is True and the node cannot do it."""
    if wanted is False or (wanted is None and not is_default()):
        return None
    try:
        return FastPath(router, namespace, key, host_ip)
    except OSError as error:
        if wanted:
            raise HpkError(f"the fast path cannot run on this node: {error}") from error
        return None


def serves_host(plan: NetworkPlan) -> bool:
    """Whether programs on this node's own network get the fast path. Raises OSError if it is wanted in vain."""
    if plan.fast_path is False or (plan.fast_path is None and not is_default()):
        return False
    for _, name in socket.if_nameindex():
        if (ip := interface_address(name)) and plan.is_inside(ip):  # MPI's own connections would go astray.
            raise OSError(f"this node's address {ip} lies in network.pod_cidr or network.service_cidr")
    _check_kernel()
    return True


def is_default() -> bool:
    """The fast path is on where signals cannot break trapped calls. That takes a flag of Linux 5.19, on x86-64.

    Features are tried, and the version is never read, since distributions add new features to old kernels.
    """
    return os.uname().machine == "x86_64" and filters.knows(filters.NEW_LISTENER | filters.WAIT_KILLABLE_RECV)


class FastPath:
    def __init__(self, router: Router, namespace: Namespace, key: bytes, host_ip: str) -> None:
        _check_kernel()
        self._router, self._namespace, self._key, self._host_ip = router, namespace, key, host_ip
        self._loop = asyncio.get_running_loop()
        self._interface = _interface_of(host_ip)
        self._listener = _listen(host_ip, self._interface)
        self.port: int = self._listener.getsockname()[1]
        with contextlib.ExitStack() as undo:
            undo.callback(self._listener.close)
            self.spawner = Spawner(numbers.SOCKET_CALLS)
            undo.callback(self.spawner.close)
            self._stop, self._closing = os.eventfd(0), False
            self._dispatching = start_thread(self._dispatch)
            undo.pop_all()

    def close(self) -> None:
        self._closing = True
        os.eventfd_write(self._stop, 1)
        self._dispatching.join()
        self.spawner.close()
        self._listener.close()
        os.close(self._stop)

    def _dispatch(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # A signal would cut a hand-over short.
        try:
            first = self.spawner.wait_for_socket_call(self._listener.fileno(), self._stop)
            if not self._closing:
                from hpk.podnet.fastpath.client import Connector
                from hpk.podnet.fastpath.dispatch import Dispatcher
                from hpk.podnet.fastpath.server import AgentListener
                from hpk.podnet.fastpath.state import FastPathState

                state = FastPathState(self._router, self._namespace, self._key, self._loop)
                server = AgentListener(state, self._listener, (self._host_ip, self.port))
                Dispatcher(state, self.spawner, Connector(state, self._interface), server).run(self._stop, first)
        finally:
            os.close(self.spawner.notifier)  # Trapped calls then fail, and do not hang.


def _check_kernel() -> None:
    with socket.socket() as sock:
        try:
            sock.getsockopt(socket.SOL_SOCKET, kernel.SO_BUF_LOCK)  # This is the newest feature that it needs.
        except OSError as error:
            raise OSError(f"it needs SO_BUF_LOCK, from Linux 5.15, which {os.uname().release} lacks") from error
        threads.copy_socket(os.getpid(), sock.fileno()).close()
    check_tracing()


def _interface_of(ip: str) -> int:
    """Return the interface's index, or 0 if the address is a secondary one or lies on the loopback interface."""
    return next((index for index, name in socket.if_nameindex() if name != "lo" and interface_address(name) == ip), 0)


def _listen(ip: str, interface: int) -> socket.socket:
    """Prefer an IPv6 socket, since it takes the options of both families, as programs may expect."""
    try:
        sock = socket.socket(socket.AF_INET6)
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        ip = f"::ffff:{ip}"
    except OSError:
        sock = socket.socket()
    try:
        sock.setsockopt(socket.SOL_SOCKET, kernel.SO_BINDTOIFINDEX, interface)  # See sockets.confine.
        sock.bind((ip, 0))
        sock.listen(1024)
    except OSError:
        sock.close()
        raise
    sock.setblocking(False)
    return sock
