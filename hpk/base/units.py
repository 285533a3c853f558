"""Sizes, durations, quantities and switches, as people, Slurm and Kubernetes write them."""

import math
import re
from fractions import Fraction

_NUMBER = r"\d{1,20}(?:\.\d{0,20})?|\.\d{1,20}"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgtp])i?)?b?", re.ASCII)
_TERM = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*", re.ASCII)
_CLOCK = re.compile(r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})", re.ASCII)
_QUANTITY = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+))(?:([KMGTPE]i|[numkMGTPE])|[eE]([+-]?\d{1,3}))?", re.ASCII)
_DECIMAL = {"n": -3, "u": -2, "m": -1, "k": 1, "M": 2, "G": 3, "T": 4, "P": 5, "E": 6}
_LARGEST = Fraction(2**63 - 1)
_SECONDS = {
    name: seconds
    for seconds, names in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}


def parse_size(text: str) -> int:
    """Bytes. K, M, G, T and P are powers of 1024 however they are spelled, as in Slurm."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 512Mi or 4G")
    number, prefix = match.groups()
    return math.ceil(Fraction(number) * (1 << 10 * ("kmgtp".index(prefix) + 1) if prefix else 1))


def parse_duration(text: str) -> int:
    """Seconds, from 90, 90s, 1h30m, 2 days, or Slurm's MM:SS, HH:MM:SS and D-HH[:MM[:SS]]."""
    clean = text.strip().lower()
    if match := _CLOCK.fullmatch(clean):
        parts = [int(part) for part in match[2].split(":")]
        zeros = [0] * (3 - len(parts))
        hours, minutes, seconds = parts + zeros if match[1] else zeros + parts
        return ((int(match[1] or 0) * 24 + hours) * 60 + minutes) * 60 + seconds
    terms = _TERM.findall(clean)
    if not terms or _TERM.sub("", clean) or any(unit not in _SECONDS for _, unit in terms):
        raise ValueError(f"{text!r} is not a duration; write it like 90s, 2h, 1d or 1-00:00:00")
    return math.ceil(sum(Fraction(number) * _SECONDS[unit] for number, unit in terms))


def parse_time(text: str) -> int | None:
    """A Slurm time limit in seconds, or None for no limit. A bare number is minutes. Raises ValueError."""
    clean = text.strip().lower()
    if clean in ("unlimited", "infinite", "-1"):
        return None
    return (int(clean) * 60 if clean.isdigit() else parse_duration(clean)) or None


def parse_quantity(text: str | int) -> Fraction:
    """A Kubernetes quantity, such as 250m or 64Mi. Kubernetes caps its magnitude at 63 bits."""
    match = _QUANTITY.fullmatch(str(text))
    if not match:
        raise ValueError(f"{text!r} is not a quantity")
    number, suffix, exponent = match.groups()
    if not suffix:
        scale = Fraction(10) ** int(exponent or 0)
    elif suffix.endswith("i"):
        scale = Fraction(1024) ** ("KMGTPE".index(suffix[0]) + 1)
    else:
        scale = Fraction(1000) ** _DECIMAL[suffix]
    return max(-_LARGEST, min(Fraction(number) * scale, _LARGEST))


def parse_switch(text: str) -> bool | None:
    """None for a word that means neither on nor off."""
    word = text.strip().strip("'\"").lower()
    return True if word in ("true", "yes", "on", "1") else False if word in ("false", "no", "off", "0") else None


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 5)
    return f"{size / (1 << 10 * power):.1f}".removesuffix(".0") + ("B", "Ki", "Mi", "Gi", "Ti", "Pi")[power]


def format_duration(seconds: float) -> str:
    """The two largest units, as kubectl shows ages."""
    left = int(seconds)
    parts: list[str] = []
    for unit in "dhms":
        count, left = divmod(left, _SECONDS[unit])
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"
