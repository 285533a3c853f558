"""Slurm's lists of names, such as n[1-4]. The agent uses this too."""

import re

_RANGES = re.compile(r"\[([\d,-]+)\]", re.ASCII)
_HOST = re.compile(r"(?:[^,\s\[]|\[[^\]]*\])+")
_MAX_HOSTS = 200_000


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
