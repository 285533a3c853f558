"""Kubernetes quantities, such as 250m and 64Mi."""

import re
from fractions import Fraction

_FORM = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+))(?:([KMGTPE]i|[numkMGTPE])|[eE]([+-]?\d{1,3}))?", re.ASCII)
_DECIMAL = {"n": -3, "u": -2, "m": -1, "k": 1, "M": 2, "G": 3, "T": 4, "P": 5, "E": 6}


def parse_quantity(text: str | int) -> Fraction:
    match = _FORM.fullmatch(str(text))
    if not match:
        raise ValueError(f"{text!r} is not a quantity")
    number, suffix, exponent = match.groups()
    if not suffix:
        return Fraction(number) * Fraction(10) ** int(exponent or 0)
    if suffix.endswith("i"):
        return Fraction(number) * Fraction(1024) ** ("KMGTPE".index(suffix[0]) + 1)
    return Fraction(number) * Fraction(1000) ** _DECIMAL[suffix]
