"""Waits that grow after each failure."""


def longer(previous: float, first: float, longest: float, factor: float = 2) -> float:
    """The wait that follows one of `previous` seconds, for code that keeps that number in a record of its own."""
    return min(max(previous * factor, first), longest)


class Backoff:
    def __init__(self, first: float, longest: float, factor: float = 2) -> None:
        self.delay = 0.0  # the latest that `next` gave
        self._rule = first, longest, factor

    def next(self) -> float:
        """Count one more failure, and return the seconds to wait."""
        self.delay = longer(self.delay, *self._rule)
        return self.delay

    def reset(self) -> None:
        self.delay = 0
