"""The listening end, as programs meet it.

Every accept on a listener that a decoy could reach is made here. One left to the kernel might return a decoy.
"""

import errno
import os
import select
import socket
import threading
import time

from hpk.podnet.fastpath import addresses, handshake, kernel, options
from hpk.podnet.fastpath.addresses import Names
from hpk.podnet.fastpath.calls import Call
from hpk.podnet.fastpath.context import PATIENCE, Context
from hpk.podnet.fastpath.handshake import Address
from hpk.podnet.fastpath.server import Arrival, Server
from hpk.podnet.fastpath.tasks import READ, Task, events_of

_ERESTARTSYS = 512  # the kernel turns it into a restart or EINTR, as the handler's flags say
_SOONEST_LOOK, _LATEST_LOOK = 0.002, 0.5  # for signals, since nothing wakes us for one


class Acceptor:
    def __init__(self, context: Context, server: Server) -> None:
        self._context, self._server = context, server

    def listen(self, call: Call) -> None:
        failure = 0
        with call.socket() as sock:
            if self._context.switched.find(sock):
                failure = errno.EINVAL
            elif not self._is_reachable(sock):
                return
            else:
                try:
                    kernel.listen(sock, call.integer(1))  # it may have a port only afterwards
                    self._server.ports.add(sock.getsockname()[1])
                except OSError as error:
                    failure = error.errno or errno.EINVAL
        call.finish(failure)

    def accept(self, call: Call) -> Task[None]:
        flags = call.integer(3) if call.name == "accept4" else 0
        if flags & ~(os.O_NONBLOCK | os.O_CLOEXEC):
            return
        try:
            listener = call.socket()
        except OSError as error:
            call.check_waiting()
            if error.errno in (errno.EMFILE, errno.ENFILE) and self._server.arrivals:
                call.finish(errno.ENFILE)
            elif error.errno not in (errno.EBADF, errno.ENOTSOCK):
                self._server.ports.clear()  # we cannot see this program's listeners, so send it no decoys
            return
        began, known = time.monotonic(), None
        try:
            while (inode := os.fstat(listener.fileno()).st_ino) == known or self._is_reachable(listener):
                known = inode
                if events_of(listener.fileno(), READ):
                    with listener:
                        accepted, peer = listener.accept()
                    yield from self._take(call, accepted, addresses.plain(peer), flags)
                else:
                    yield from _wait(call, listener, began)
                if call.answered:
                    return
                listener = call.socket()
        except OSError as error:
            listener.close()
            call.finish(error.errno or errno.ECONNABORTED)
        finally:
            listener.close()

    def _is_reachable(self, sock: socket.socket) -> bool:
        return (
            self._context.is_pod_tcp(sock)
            and addresses.plain(sock.getsockname())[0] in ("0.0.0.0", "::", self._context.ip)
            and not options.is_ipv6_only(sock)
        )

    def _take(self, call: Call, accepted: socket.socket, peer: Address, flags: int) -> Task[None]:
        family, local = options.family_of(accepted), addresses.plain(accepted.getsockname())
        arrival = self._server.arrivals.pop((peer[1], local[1]), None) if peer[0] == self._context.ip else None
        if arrival is None:
            self._hand_over(call, accepted, Names(family, local, peer), flags, switched=False)
            return
        with accepted:
            sock, arrival.sock = arrival.sock, None
            changes = self._context.options.changes(accepted, family)
        if sock is None:
            return
        if not arrival.committed and not (yield from _has_committed(sock)):
            sock.close()  # the client took the overlay after all
            return
        options.apply(sock, changes)
        names = Names(family, local, arrival.peer)
        if not arrival.committed:  # else it has been here before
            self._context.switched.add(sock, names)
        self._hand_over(call, sock, names, flags, switched=arrival.switched)

    def _hand_over(self, call: Call, sock: socket.socket, names: Names, flags: int, *, switched: bool) -> None:
        try:
            os.set_blocking(sock.fileno(), not flags & os.O_NONBLOCK)
            if call.arguments[1]:
                call.write_address(addresses.encode(names.family, names.peer))
            call.return_descriptor(sock.fileno(), flags & os.O_CLOEXEC)
        except OSError:  # the program is out of descriptors, or has been killed: the connection waits for the next
            arrival = Arrival(sock, names.peer, committed=True, switched=switched)
            self._context.scheduler.start(self._server.enqueue(arrival, (self._context.ip, names.local[1])))
            raise
        if options.lingers(sock):  # ours may be the last descriptor by now, and closing that one blocks
            threading.Thread(target=sock.close, daemon=True).start()
        else:
            sock.close()


def _wait(call: Call, listener: socket.socket, began: float) -> Task[None]:
    """Until the listener has news. Raises the error that the program's call should end with.

    It closes our copy first, which would otherwise keep the port in use after the program has been killed.
    """
    if not os.get_blocking(listener.fileno()):
        raise OSError(errno.EAGAIN, "no connection")
    limit = options.receive_timeout(listener)
    with select.epoll() as watch:
        with listener:
            watch.register(listener, READ)
        while True:
            waited = time.monotonic() - began
            if limit is not None and waited >= limit:
                raise OSError(errno.EAGAIN, "no connection in time")
            pause = min(max(waited / 4, _SOONEST_LOOK), _LATEST_LOOK)
            woken = yield watch.fileno(), READ, pause if limit is None else min(pause, limit - waited)
            if woken and watch.poll(0, 1):  # another waiting call may have taken the connection
                return
            call.check_waiting()
            if call.has_signal():
                raise OSError(_ERESTARTSYS if limit is None else errno.EINTR, "interrupted")


def _has_committed(sock: socket.socket) -> Task[bool]:
    try:
        return (yield from handshake.receive(sock, 1, 5 * PATIENCE)) == handshake.COMMIT
    except OSError:
        return False
