"""Proof that a frame comes from the other end of its tunnel, in its place in the order."""

import hmac

TAG = 16


class Seal:
    """One direction of one tunnel. Its key is new, and each tag covers a count, so nothing can be replayed."""

    def __init__(self, key: bytes) -> None:
        self._keyed = hmac.new(key, digestmod="sha256")
        self._count = 0

    def tag(self, header: bytes | memoryview, frame: memoryview) -> bytes:
        self._count += 1
        mac = self._keyed.copy()
        mac.update(self._count.to_bytes(8) + header)
        mac.update(frame)
        return mac.digest()[:TAG]
