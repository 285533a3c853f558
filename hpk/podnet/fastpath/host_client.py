"""The connecting end on the node's own network. Having no overlay behind it, it retries, and reports failures."""

import asyncio
import contextlib
import dataclasses
import errno
import os
import socket
import time
from collections.abc import Callable

from hpk.base.addresses import is_ip
from hpk.base.shortage import start_thread
from hpk.model.network import NetworkPlan
from hpk.model.policy import Policy
from hpk.podnet.directory import Directory, UnknownError
from hpk.podnet.fastpath.client import Connector
from hpk.podnet.fastpath.loop import Task, pause
from hpk.podnet.fastpath.sockaddr import name_in
from hpk.podnet.fastpath.sockets import SocketNames
from hpk.podnet.fastpath.state import FastPathState
from hpk.podnet.handshake import Address
from hpk.podnet.node import node_address, read_contact
from hpk.podnet.router import API_PORT, PATIENCE, Router
from hpk.state.layout import ClusterFolder
from hpk.traps.calls import TrappedCall

_PAUSES = 0.02, 0.1, 0.4  # An agent declines in the same way for a closed port and for a backlog that is full just now.
_SILENCE = 15  # seconds for which a busy agent is dialled again


def open_connector(
    plan: NetworkPlan,
    folder: ClusterFolder,
    concerns: Callable[[str], bool],
    agent: tuple[Directory, asyncio.AbstractEventLoop] | None,
) -> "HostConnector":
    contact, key = read_contact(folder), folder.key("network").read_bytes()
    host_ip = node_address(contact, plan.interface)
    directory, loop = agent or (Directory(folder, None), asyncio.new_event_loop())
    if not agent:
        start_thread(loop.run_forever)
    router = Router(dataclasses.replace(plan, ip=host_ip, policy=Policy()), directory, contact, host_ip)
    api = next(((ip, contact.api_port) for ip in contact.addresses if is_ip(ip)), None)
    return HostConnector(FastPathState(router, None, key, loop), plan, concerns, api)


class HostConnector(Connector):
    def __init__(
        self, state: FastPathState, plan: NetworkPlan, concerns: Callable[[str], bool], api: Address | None
    ) -> None:
        super().__init__(state, 0)
        self._plan, self._concerns, self._api = plan, concerns, api

    def _connect_fresh(self, call: TrappedCall, original: socket.socket, family: int, target: Address) -> Task[None]:
        if not self._concerns(target[0]):
            return
        try:
            route = yield from self.state.wait_for_router(lambda: self.state.router.route("TCP", *target), PATIENCE + 2)
        except UnknownError:  # It may be a host of the site.
            return
        end = route.ip, route.port
        if route.peer and route.peer.contact.switch_port:
            names = SocketNames(family, (self.state.ip, original.getsockname()[1]), target, announced=False)
            original.close()  # A copy that is left open would count as another holder of the socket.
            yield from self._insist(call, names, (route.peer.contact.address, route.peer.contact.switch_port), end)
        elif route.kind == "refuse":
            call.finish(errno.ECONNREFUSED)
        elif route.kind in ("outside", "self") and end != target:
            _redirect(call, original, name_in(family, end))
        elif target == (self._plan.api_ip, API_PORT) and self._api:
            _redirect(call, original, name_in(family, self._api))
        elif route.peer or self._plan.is_inside(target[0]):
            call.finish(errno.EHOSTUNREACH)

    def _insist(self, call: TrappedCall, names: SocketNames, agent: Address, end: Address) -> Task[None]:
        pauses, deadline = iter(_PAUSES), time.monotonic() + _SILENCE
        while time.monotonic() < deadline:
            call.check_waiting()
            try:
                with call.socket() as original, contextlib.suppress(ConnectionError):
                    yield from self._switch(call, original, dataclasses.replace(names), agent, end)
            except TimeoutError:
                continue
            except OSError as error:
                call.finish(error.errno or errno.EHOSTUNREACH)
            if call.answered:
                return
            if not (seconds := next(pauses, 0)):
                call.finish(errno.ECONNREFUSED)
                return
            yield from pause(seconds)
        call.finish(errno.ETIMEDOUT)


def _redirect(call: TrappedCall, sock: socket.socket, address: Address) -> None:
    """Begin the connection on the program's own socket. A blocking call, left to the kernel, then waits for its end."""
    blocking = os.get_blocking(sock.fileno())
    os.set_blocking(sock.fileno(), False)
    code = sock.connect_ex(address)
    os.set_blocking(sock.fileno(), blocking)
    if code != errno.EINPROGRESS or not blocking:
        call.finish(code)
