"""Connection tracking: what was decided for a connection's first packet holds for the rest, and for the answers."""

import os
from collections.abc import Callable

from hpk.podnet.overlay.packets import ACK, FIN, RST, SYN, TCP, Key, mirrored

# A hop is where a packet goes next: one of these, or the four bytes of another pod's address.
POD, GATEWAY, OUTSIDE = b"pod", b"gateway", b"outside"

# For how many idle seconds a flow is sure to be kept.
CLOSED, BRIEF, OPEN = 10, 120, 5 * 86400
CAPACITY = 20_000
_FIRST_SWEEP = 256


class Flow:
    __slots__ = ("back", "endpoint", "finished", "forth", "life", "seen", "sequence")
    forth: "Way"
    back: "Way"

    def __init__(self, now: float) -> None:
        self.seen = now
        self.life = BRIEF
        self.endpoint = "", 0  # where the router sent it
        self.sequence = b""  # of the SYN, to tell it from that of a later connection between the same ports
        self.finished: Way | None = None  # the way that has sent a FIN

    def note(self, way: "Way", flags: int) -> None:
        """Follow a TCP packet with SYN, FIN or RST."""
        if flags & RST or (flags & FIN and self.finished not in (None, way)):
            self.life = CLOSED
        elif flags & FIN:
            self.finished = way
        elif flags & SYN and flags & ACK:
            self.life = OPEN


class Way:
    """One direction of a flow. Packets with this key get the ends `to`, if any, and go to the hop."""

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
        while (protocol, mirrored(to)) in self.ways:
            to = to[:8] + (int.from_bytes(os.urandom(2)) | 1024).to_bytes(2) + to[10:]
        flow = Flow(now)
        flow.forth = self.ways[key] = Way(flow, key, to, hop)
        flow.back = Way(flow, (protocol, mirrored(to)), mirrored(ends), back_hop)
        self.ways[flow.back.key] = flow.back
        return flow.forth

    def remove(self, flow: Flow) -> None:
        for way in (flow.forth, flow.back):
            self.ways.pop(way.key, None)
        del flow.forth, flow.back  # frees the cycle at once
        flow.finished = None

    def remove_datagrams(self, stale: Callable[[Way], bool]) -> None:
        """Have these flows decided again. A TCP connection could not survive that, and keeps its verdict."""
        for flow in self._flows():
            if flow.forth.key[0] != TCP and stale(flow.forth):
                self.remove(flow)

    def _flows(self) -> list[Flow]:
        return [way.flow for way in self.ways.values() if way is way.flow.forth]

    def _sweep(self, now: float) -> None:
        """Runs when the table has doubled, so an idle pod needs no timer."""
        flows = sorted(self._flows(), key=lambda flow: flow.seen + flow.life)
        surplus = len(flows) - CAPACITY * 3 // 4
        for index, flow in enumerate(flows):
            if index >= surplus and flow.seen + flow.life > now:
                break
            self.remove(flow)
        self._sweep_at = min(max(len(self.ways), _FIRST_SWEEP), CAPACITY)
