"""Takes each frame to its next hop. A connection's first packet asks the router, and the rest follow its flow."""

import contextlib
import functools
import socket
from collections.abc import Callable

from hpk.podnet.directory import UnknownError
from hpk.podnet.overlay import packets
from hpk.podnet.overlay.flows import CLOSED, GATEWAY, OPEN, OUTSIDE, POD, Flows, Way
from hpk.podnet.overlay.packets import ACK, FIN, HEAD, ICMP, MIN_LENGTH, PLAIN_IPV4, RST, SYN, TCP, TCP_FLAGS, Key
from hpk.podnet.overlay.queues import Queues
from hpk.podnet.router import Route, Router

HOME_PORT, CLOSED_PORT = 1, 9  # of the gateway
_FRAGMENTED = 64
_INWARD = Route("self")

Verdict = tuple[bytes, bytes, Route] | None  # the new ends, the hop and the route, or None to drop
Decide = Callable[[], Verdict]


class Tracker:
    """`emit` sends a frame to a hop. `defer` calls a decision until it can be made, and passes it to `resume`."""

    def __init__(
        self,
        router: Router,
        gateway_ip: str,
        emit: Callable[[memoryview, bytes], None],
        defer: Callable[[Key, Decide], None],
    ) -> None:
        self.flows = Flows()
        self.now = 0.0
        self.held = Queues[Key]()  # until their flow is decided
        self._router, self._emit, self._defer = router, emit, defer
        self._own, self._gateway = socket.inet_aton(router.ip), socket.inet_aton(gateway_ip)
        self._fragmented: dict[bytes, Key] = {}  # by addresses and IP id

    def deliver(self, frame: memoryview, origin: bytes) -> None:
        if len(frame) < packets.PAYLOAD + 4:
            frame = memoryview(bytearray(frame).ljust(packets.PAYLOAD + 4, b"\0"))
        kind, fragment, protocol, ends = HEAD.unpack_from(frame)
        if kind != PLAIN_IPV4:
            return
        if fragment & packets.FRAGMENT_OFFSET:
            self._later_fragment(frame, origin)
            return
        if protocol not in MIN_LENGTH or len(frame) < MIN_LENGTH[protocol]:
            return
        key = packets.echo_key(frame) if protocol == ICMP else (protocol, ends)
        if not key:
            self._error(frame, origin)
            return
        if fragment & packets.MORE_FRAGMENTS:
            self._first_fragment(frame, key)
        way = self.flows.ways.get(key)
        if way and protocol == TCP and (flags := frame[TCP_FLAGS]) & (SYN | FIN | RST):
            way = self._follow_tcp(way, frame, flags)
        if way := way or self._begin(key, frame, origin):
            way.flow.seen = self.now
            if way.to:
                packets.translate(frame, protocol, ends, way.to)
            if origin is POD or way.hop is POD:
                self._emit(frame, way.hop)

    def resume(self, key: Key, verdict: Verdict) -> None:
        frames = self.held.take(key)
        if key in self.flows.ways or self._track(key, verdict, *frames[0]):
            for frame, origin in frames:
                self.deliver(frame, origin)

    def home_endpoint(self, client_port: int) -> tuple[str, int]:
        """Where a connection that arrived at the gateway's HOME_PORT is bound. For any thread."""
        way = self.flows.ways.get((TCP, self._gateway + self._own + HOME_PORT.to_bytes(2) + client_port.to_bytes(2)))
        if not way:
            raise ConnectionResetError
        return way.flow.endpoint

    def _follow_tcp(self, way: Way, frame: memoryview, flags: int) -> Way | None:
        if flags & (SYN | ACK) == SYN and (way is way.flow.back or way.flow.sequence != _sequence(frame)):
            self.flows.remove(way.flow)
            return None
        way.flow.note(way, flags)
        return way

    def _begin(self, key: Key, frame: memoryview, origin: bytes) -> Way | None:
        own_end = key[1][:4] if origin is POD else key[1][4:8]
        if origin is GATEWAY or own_end != self._own:
            return None
        decide = functools.partial(self._outward if origin is POD else self._inward, key)
        if key not in self.held.frames:
            with contextlib.suppress(UnknownError):
                return self._track(key, decide(), frame, origin)
        if self.held.put(key, frame, origin):
            self._defer(key, decide)
        return None

    def _track(self, key: Key, verdict: Verdict, frame: memoryview, origin: bytes) -> Way | None:
        if not verdict:
            return None
        ends, hop, route = verdict
        way = self.flows.add(key, ends, hop, origin, self.now)
        way.flow.endpoint = route.ip, route.port
        if key[0] == TCP:
            way.flow.sequence = _sequence(frame)
            if not frame[TCP_FLAGS] & (SYN | FIN | RST):  # a connection that the table had no room for
                way.flow.life = OPEN
        elif hop is GATEWAY:  # a DNS query
            way.flow.life = CLOSED
        return way

    def _inward(self, key: Key) -> Verdict:
        protocol, ends = key
        admitted = self._router.admits(packets.NAMES[protocol], socket.inet_ntoa(ends[:4]), _port(key))
        return (ends, POD, _INWARD) if admitted else None

    def _outward(self, key: Key) -> Verdict:
        protocol, ends = key
        route = self._router.route(packets.NAMES[protocol], socket.inet_ntoa(ends[4:8]), _port(key))
        if route.kind == "drop":
            return None
        source, address, port, hop = self._ends_of(route, ends)
        if protocol == ICMP:
            return (ends, hop, route) if address == ends[4:8] else None
        return source + address + ends[8:10] + port.to_bytes(2), hop, route

    def _ends_of(self, route: Route, ends: bytes) -> tuple[bytes, bytes, int, bytes]:
        if route.kind in ("refuse", "home"):  # for a closed port, the gateway's kernel makes the refusal
            return self._own, self._gateway, CLOSED_PORT if route.kind == "refuse" else HOME_PORT, GATEWAY
        address = socket.inet_aton(route.ip)
        if route.kind == "self":  # the answer must come through here too, so it seems to be from the Service
            return ends[4:8], address, route.port, POD
        return self._own, address, route.port, {"relay": GATEWAY, "outside": OUTSIDE}.get(route.kind, address)

    def _error(self, frame: memoryview, origin: bytes) -> None:
        key = packets.error_key(frame)
        if key and (way := self.flows.ways.get(key)) and (origin is POD or way.hop is POD):
            if way.to:
                packets.translate_error(frame, way.to)
            self._emit(frame, way.hop)

    def _first_fragment(self, frame: memoryview, key: Key) -> None:
        if len(self._fragmented) >= _FRAGMENTED:
            del self._fragmented[next(iter(self._fragmented))]
        self._fragmented[_datagram(frame)] = key

    def _later_fragment(self, frame: memoryview, origin: bytes) -> None:
        key = self._fragmented.get(_datagram(frame))
        if key in self.held.frames:
            self.held.put(key, frame, origin)
        elif key and (way := self.flows.ways.get(key)) and (origin is POD or way.hop is POD):
            if way.to:
                packets.translate_addresses(frame, way.to)
            self._emit(frame, way.hop)


def _port(key: Key) -> int:
    return 0 if key[0] == ICMP else int.from_bytes(key[1][10:])


def _sequence(frame: memoryview) -> bytes:
    return bytes(frame[packets.TCP_SEQUENCE : packets.TCP_SEQUENCE + 4])


def _datagram(frame: memoryview) -> bytes:
    return bytes(frame[packets.SOURCE : packets.PAYLOAD]) + frame[packets.IP + 4 : packets.IP + 6]
