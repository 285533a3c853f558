"""The few routing requests that a pod's network needs. Compute nodes may lack the ip command."""

import os
import socket
import struct

from hpk.base.addresses import span

_NEW_LINK, _NEW_ADDRESS, _NEW_ROUTE = 16, 20, 24
_REQUEST_AND_ACK, _CREATE = 0x5, 0x400
_IFLA_ADDRESS, _IFLA_IFNAME, _IFLA_MTU, _IFLA_LINKINFO = 1, 3, 4, 18
_IFLA_INFO_KIND, _IFLA_INFO_DATA, _VETH_INFO_PEER = 1, 2, 1
_IFA_LOCAL = 2
_RTA_DST, _RTA_OIF, _RTA_GATEWAY = 1, 4, 5
_TABLE_MAIN, _PROTOCOL_BOOT, _SCOPE_LINK, _UNICAST = 254, 3, 253, 1
UP, NO_ARP = 0x1, 0x80


def add_veth(name: str, peer: str) -> None:
    data = _attribute(_VETH_INFO_PEER, _link(peer))
    kind = _attribute(_IFLA_INFO_KIND, b"veth") + _attribute(_IFLA_INFO_DATA, data)
    _request(_NEW_LINK, _link(name) + _attribute(_IFLA_LINKINFO, kind), _CREATE)


def set_link(name: str, flags: int, *, mtu: int = 0, mac: bytes = b"") -> None:
    body = _link(name, flags)
    body += _attribute(_IFLA_MTU, struct.pack("I", mtu)) if mtu else b""
    body += _attribute(_IFLA_ADDRESS, mac) if mac else b""
    _request(_NEW_LINK, body)


def add_address(name: str, ip: str, prefix: int) -> None:
    header = struct.pack("BBBBI", socket.AF_INET, prefix, 0, 0, socket.if_nametoindex(name))
    _request(_NEW_ADDRESS, header + _attribute(_IFA_LOCAL, socket.inet_aton(ip)), _CREATE)


def add_route(name: str, cidr: str, via: str = "") -> None:
    scope = 0 if via else _SCOPE_LINK
    body = struct.pack("8BI", socket.AF_INET, prefix_of(cidr), 0, 0, _TABLE_MAIN, _PROTOCOL_BOOT, scope, _UNICAST, 0)
    body += _attribute(_RTA_DST, span(cidr).start.to_bytes(4))
    body += _attribute(_RTA_OIF, struct.pack("I", socket.if_nametoindex(name)))
    body += _attribute(_RTA_GATEWAY, socket.inet_aton(via)) if via else b""
    _request(_NEW_ROUTE, body, _CREATE)


def prefix_of(cidr: str) -> int:
    return int(cidr.partition("/")[2])


def _link(name: str, flags: int = 0) -> bytes:
    return struct.pack("BxHiII", socket.AF_UNSPEC, 0, 0, flags, flags) + _attribute(_IFLA_IFNAME, f"{name}\0".encode())


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _request(kind: int, body: bytes, flags: int = 0) -> None:
    """Send one request, which acts on the calling thread's namespace."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(struct.pack("IHHII", 16 + len(body), kind, _REQUEST_AND_ACK | flags, 1, 0) + body)
        (code,) = struct.unpack_from("i", kernel.recv(4096), 16)
    if code:
        raise OSError(-code, os.strerror(-code))
