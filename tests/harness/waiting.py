"""Waiting for a condition, never for a time."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def eventually(check: Callable[[], T | None], timeout: float = 120, what: str = "") -> T:
    """Repeats `check` until it returns something true. An AssertionError or a LookupError counts as "not yet"."""
    __tracebackhide__ = True
    deadline, pause = time.monotonic() + timeout, 0.1
    while True:
        try:
            if result := check():
                return result
            last = f"it returned {result!r}"
        except (AssertionError, LookupError) as error:
            last = f"{type(error).__name__}: {error}"
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what or 'a condition'}; last, {last}")
        time.sleep(pause)
        pause = min(pause * 1.4, 1)


def stays(check: Callable[[], object], seconds: float) -> None:
    """`check` must return something true each time for that long."""
    __tracebackhide__ = True
    deadline = time.monotonic() + seconds
    while True:
        assert check(), "the condition stopped holding"
        if time.monotonic() > deadline:
            return
        time.sleep(0.5)
