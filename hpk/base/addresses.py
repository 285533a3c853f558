"""Arithmetic on IPv4 addresses. The ipaddress module is too slow to use for each new connection."""

import functools


def number_of(ip: str) -> int:
    return int.from_bytes(bytes(map(int, ip.split("."))))


def text_of(number: int) -> str:
    return ".".join(map(str, number.to_bytes(4)))


@functools.lru_cache(maxsize=4096)
def span(cidr: str) -> range:
    """Empty for an IPv6 range."""
    if ":" in cidr:
        return range(0)
    address, _, prefix = cidr.partition("/")
    size = 1 << 32 - int(prefix)
    first = number_of(address) & -size
    return range(first, first + size)


def within(ip: str, cidr: str) -> bool:
    return ":" not in ip and number_of(ip) in span(cidr)


def nth(cidr: str, index: int) -> str:
    return text_of(span(cidr)[index])


def is_ip(host: str) -> bool:
    parts = host.split(".")
    return len(parts) == 4 and all(part.isdecimal() and int(part) < 256 for part in parts)
