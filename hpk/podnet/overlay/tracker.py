"""Connection tracking, which finds each frame's next hop and its new addresses.

The router is asked about a connection's first packet. Its verdict is kept as a flow, and holds for the later packets
and for the answers. Frames are held while the router fetches what it needs to decide.
"""

import contextlib
import functools
import os
import socket
from collections.abc import Callable
from typing import Generic, TypeVar

from hpk.podnet.directory import UnknownError
from hpk.podnet.overlay import packets
from hpk.podnet.overlay.packets import ACK, FIN, HEAD, ICMP, MIN_LENGTH, PLAIN_IPV4, RST, SYN, TCP, TCP_FLAGS, Key
from hpk.podnet.router import Route, Router

K = TypeVar("K")

MAX_QUEUES = 2048
QUEUE_BYTES, TOTAL_BYTES = 512 << 10, 8 << 20

# A hop is where a packet goes next: one of these, or the four bytes of another pod's address.
POD, GATEWAY, OUTSIDE = b"pod", b"gateway", b"outside"

# A flow is kept for at least this many idle seconds, according to its state.
CLOSED, BRIEF, OPEN = 10, 120, 5 * 86400
CAPACITY = 20_000
_FIRST_SWEEP = 256

HOME_PORT, CLOSED_PORT = 1, 9  # On the gateway, the first relays to the home cluster, and the second refuses.
_MAX_FRAGMENTED = 64
_INWARD = Route("self")

Verdict = tuple[bytes, bytes, Route] | None  # the new ends, the hop and the route, or None to drop
Decide = Callable[[], Verdict]


class Queues(Generic[K]):
    """Holds waiting frames within limits, so that a flood to one dead address starves nothing else."""

    def __init__(self) -> None:
        self.frames: dict[K, list[tuple[memoryview, bytes]]] = {}  # each with its origin
        self._sizes: dict[K, int] = {}
        self._total = 0

    def put(self, key: K, frame: memoryview, origin: bytes = b"") -> bool:
        """Keep a copy of the frame if there is room. Return whether that began a new queue."""
        size, first = self._sizes.get(key, 0), key not in self.frames
        if size > QUEUE_BYTES or self._total > TOTAL_BYTES or (first and len(self.frames) >= MAX_QUEUES):
            return False
        cost = len(frame) + 300  # Python's objects take about this much more.
        self.frames.setdefault(key, []).append((memoryview(bytearray(frame)), origin))
        self._sizes[key] = size + cost
        self._total += cost
        return first

    def take(self, key: K) -> list[tuple[memoryview, bytes]]:
        self._total -= self._sizes.pop(key, 0)
        return self.frames.pop(key, [])


class Flow:
    __slots__ = ("back", "endpoint", "finished", "forth", "life", "seen", "sequence")
    forth: "Way"
    back: "Way"

    def __init__(self, now: float) -> None:
        self.seen = now
        self.life = BRIEF
        self.endpoint = "", 0  # where the router sent it
        self.sequence = b""  # The SYN's number tells this connection from a later one between the same ports.
        self.finished: Way | None = None  # the way that has sent a FIN

    def note(self, way: "Way", flags: int) -> None:
        """Update the flow's state for a TCP packet that has SYN, FIN or RST."""
        if flags & RST or (flags & FIN and self.finished not in (None, way)):
            self.life = CLOSED
        elif flags & FIN:
            self.finished = way
        elif flags & SYN and flags & ACK:
            self.life = OPEN


class Way:
    """One direction of a flow. Packets with this key are rewritten to the ends `to`, if any, and go to `hop`."""

    __slots__ = ("flow", "hop", "key", "to")

    def __init__(self, flow: Flow, key: Key, to: bytes, hop: bytes) -> None:
        self.flow, self.key, self.hop = flow, key, hop
        self.to = to if to != key[1] else None


class Flows:
    def __init__(self) -> None:
        self.ways: dict[Key, Way] = {}
        self._sweep_at = _FIRST_SWEEP

    def add(self, key: Key, to: bytes, hop: bytes, back_hop: bytes, now: float) -> Way:
        if len(self.ways) >= 2 * self._sweep_at:
            self._sweep(now)
        protocol, ends = key
        # One client port may lead to one endpoint through two Services, and the answers must still be told apart.
        while (protocol, packets.mirrored(to)) in self.ways:
            to = to[:8] + (int.from_bytes(os.urandom(2)) | 1024).to_bytes(2) + to[10:]
        flow = Flow(now)
        flow.forth = self.ways[key] = Way(flow, key, to, hop)
        flow.back = Way(flow, (protocol, packets.mirrored(to)), packets.mirrored(ends), back_hop)
        self.ways[flow.back.key] = flow.back
        return flow.forth

    def remove(self, flow: Flow) -> None:
        for way in (flow.forth, flow.back):
            self.ways.pop(way.key, None)
        del flow.forth, flow.back  # Breaking the reference cycle frees the flow at once.
        flow.finished = None

    def remove_datagrams(self, stale: Callable[[Way], bool]) -> None:
        """Forget the stale flows, so that they are decided again. TCP flows stay, as they would not survive that."""
        for flow in self._flows():
            if flow.forth.key[0] != TCP and stale(flow.forth):
                self.remove(flow)

    def _flows(self) -> list[Flow]:
        return [way.flow for way in self.ways.values() if way is way.flow.forth]

    def _sweep(self, now: float) -> None:
        """Drop expired and surplus flows. This runs when the table has doubled, so an idle pod needs no timer."""
        flows = sorted(self._flows(), key=lambda flow: flow.seen + flow.life)
        surplus = len(flows) - CAPACITY * 3 // 4
        for index, flow in enumerate(flows):
            if index >= surplus and flow.seen + flow.life > now:
                break
            self.remove(flow)
        self._sweep_at = min(max(len(self.ways), _FIRST_SWEEP), CAPACITY)


class Tracker:
    """`emit` sends a frame to a hop. `defer` retries a decision, and then passes its verdict to `resume`."""

    def __init__(
        self,
        router: Router,
        gateway_ip: str,
        emit: Callable[[memoryview, bytes], None],
        defer: Callable[[Key, Decide], None],
    ) -> None:
        self.flows = Flows()
        self.now = 0.0
        self.held = Queues[Key]()  # Frames wait here until their flow is decided.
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
        """Return the real target of a connection that arrived at the gateway's HOME_PORT. Any thread may ask."""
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
            if not frame[TCP_FLAGS] & (SYN | FIN | RST):  # The connection is open, but lost its flow to a sweep.
                way.flow.life = OPEN
        elif hop is GATEWAY:  # This is a DNS query, which is soon over.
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
        if route.kind in ("refuse", "home"):  # A closed port makes the gateway's kernel send the refusal.
            return self._own, self._gateway, CLOSED_PORT if route.kind == "refuse" else HOME_PORT, GATEWAY
        address = socket.inet_aton(route.ip)
        if route.kind == "self":  # The Service poses as the source, so that the answer passes through here too.
            return ends[4:8], address, route.port, POD
        return self._own, address, route.port, {"relay": GATEWAY, "outside": OUTSIDE}.get(route.kind, address)

    def _error(self, frame: memoryview, origin: bytes) -> None:
        key = packets.error_key(frame)
        if key and (way := self.flows.ways.get(key)) and (origin is POD or way.hop is POD):
            if way.to:
                packets.translate_error(frame, way.to)
            self._emit(frame, way.hop)

    def _first_fragment(self, frame: memoryview, key: Key) -> None:
        if len(self._fragmented) >= _MAX_FRAGMENTED:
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
