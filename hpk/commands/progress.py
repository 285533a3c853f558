"""Tells the user on stderr what a command is doing. Results are returned instead, and hpk.cli prints them."""

import contextlib
import shutil
import sys
import time
from collections.abc import Iterator

RED, GREEN, YELLOW = 31, 32, 33
_BAR_WIDTH = 30
_LINE_INTERVAL = 2  # seconds between the lines that stand for a bar in a log


def note(text: str, end: str = "\n") -> None:
    if sys.stderr:
        print(text, end=end, file=sys.stderr, flush=True)


def relay(output: bytes, *, to_stderr: bool) -> None:
    """Pass on another program's output as it is."""
    if stream := sys.stderr if to_stderr else sys.stdout:
        stream.buffer.write(output)
        stream.buffer.flush()


def detail(text: str) -> None:
    """A line that belongs to the current step."""
    note(f"   {text}")


def warn(text: str) -> None:
    note(f"{_coloured('warning:', YELLOW)} {text}")


def mark(good: bool) -> str:
    if "utf" in (sys.stderr.encoding or "").lower():
        return _coloured("✓", GREEN) if good else _coloured("✗", RED)
    return "+" if good else "x"


@contextlib.contextmanager
def step(text: str) -> Iterator[None]:
    """One line for a piece of work, with a tick once it is done. A terminal also shows it while it runs."""
    live, start, good = sys.stderr.isatty(), time.monotonic(), False
    if live:
        note(f" - {text} ...", end="\r")
    try:
        yield
        good = True
    finally:
        took = time.monotonic() - start
        note(("\x1b[K" if live else "") + f" {mark(good)} {text}" + (f" ({took:.1f} s)" if took >= 1 else ""))


class Bar:
    """Shows how far the current step is. A terminal has one line that is redrawn, and a log gets one now and then."""

    def __init__(self) -> None:
        self._text, self._shown = "", time.monotonic()

    def show(self, done: int, total: int, text: str) -> None:
        filled = _BAR_WIDTH * min(done, total) // max(total, 1)
        line = f"   [{'#' * filled:-<{_BAR_WIDTH}}] {text}"
        if sys.stderr.isatty():
            note(f"\x1b[K{line[: shutil.get_terminal_size().columns - 1]}", end="\r")
        elif text != self._text and time.monotonic() - self._shown > _LINE_INTERVAL:
            self._text, self._shown = text, time.monotonic()
            note(line)


def _coloured(text: str, colour: int) -> str:
    return f"\x1b[{colour}m{text}\x1b[0m" if sys.stderr and sys.stderr.isatty() else text
