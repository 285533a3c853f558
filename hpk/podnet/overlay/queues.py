"""Frames that wait for something, within limits, so that a flood to one dead address starves nothing else."""

from typing import Generic, TypeVar

K = TypeVar("K")

MAX_QUEUES = 2048
QUEUE_BYTES, TOTAL_BYTES = 512 << 10, 8 << 20


class Queues(Generic[K]):
    def __init__(self) -> None:
        self.frames: dict[K, list[tuple[memoryview, bytes]]] = {}  # each with its origin
        self._sizes: dict[K, int] = {}
        self._total = 0

    def put(self, key: K, frame: memoryview, origin: bytes = b"") -> bool:
        """Keep a copy if there is room. True if that began a queue."""
        size, first = self._sizes.get(key, 0), key not in self.frames
        if size > QUEUE_BYTES or self._total > TOTAL_BYTES or (first and len(self.frames) >= MAX_QUEUES):
            return False
        cost = len(frame) + 300  # Python's own share
        self.frames.setdefault(key, []).append((memoryview(bytearray(frame)), origin))
        self._sizes[key] = size + cost
        self._total += cost
        return first

    def take(self, key: K) -> list[tuple[memoryview, bytes]]:
        self._total -= self._sizes.pop(key, 0)
        return self.frames.pop(key, [])
