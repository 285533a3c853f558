"""Slurm's ways to write times and lists of nodes."""

import re

from hpk.config.units import parse_duration

_RANGES = re.compile(r"\[([\d,-]+)\]", re.ASCII)
_HOST = re.compile(r"(?:[^,\s\[]|\[[^\]]*\])+")
_MAX_HOSTS = 200_000


def parse_time(text: str) -> int | None:
    """Seconds, or None for no limit. A bare number is minutes. Raises ValueError."""
    clean = text.strip().lower()
    if clean in ("unlimited", "infinite", "-1"):
        return None
    return (int(clean) * 60 if clean.isdigit() else parse_duration(clean)) or None


def expand_hosts(text: str) -> list[str]:
    """The names in a list such as n[01-03,7],gpu1. Raises ValueError."""
    names: list[str] = []
    for pattern in _HOST.findall(text):
        heads = [""]
        for index, part in enumerate(_RANGES.split(pattern)):
            tails = _numbers(part) if index % 2 else [part]
            if len(names) + len(heads) * len(tails) > _MAX_HOSTS:
                raise ValueError("too many nodes")
            heads = [head + tail for head in heads for tail in tails]
        names += heads
    return names


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        values = range(int(first), int(last or first) + 1)
        if len(numbers) + values.stop - values.start > _MAX_HOSTS:
            raise ValueError("too many nodes")
        numbers += (str(value).zfill(len(first)) for value in values)
    return numbers
