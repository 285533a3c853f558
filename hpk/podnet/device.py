"""An Ethernet interface whose far end is a file descriptor. Each read or write is a virtio header and one frame."""

import errno
import fcntl
import os
import socket
import struct

from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.base.user_namespaces import Pair, has_many, mapped_ids
from hpk.model.network import NetworkPlan
from hpk.podnet import netlink
from hpk.podnet.namespace import Namespace, tune

# Frames travel over TCP, so no real link limits their size, and a few large ones cost less than many small ones.
MTU = 65520
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_TAP, _NO_PACKET_INFO, _VNET_HEADER = 0x2, 0x1000, 0x4000
_CHECKSUM_AND_TSO = 0x3
_SOL_PACKET, _PACKET_VNET_HDR, _ETH_P_IP = 263, 15, 0x0800
_FAR_END = "hpk0"


@frozen
class Device:
    namespace: Namespace
    fd: int
    mac: bytes
    no_tap: str  # If there is no tap, this says why, and a veth pair with a packet socket stands in for it.


def open_pod_device(network: NetworkPlan, owner: Pair | None = None) -> Device:
    # A container that runs as another user than root has no capability in this namespace.
    sysctls = {"ipv4/ip_unprivileged_port_start": "0", "ipv4/ping_group_range": f"0 {_last_group()}"}
    return open_device(network.ip, network.pod_cidr, sysctls, ("0.0.0.0/0", network.gateway_ip), owner)


def _last_group() -> int:
    return mapped_ids("gid") - 1 if has_many() else 0


def open_device(
    ip: str, cidr: str, sysctls: dict[str, str], route: tuple[str, str], owner: Pair | None = None
) -> Device:
    """Make a namespace whose eth0 has this address. `route` is a range of addresses and its gateway, if any.

    Raises HpkError if the node does not allow it.
    """
    try:
        namespace = Namespace.create_for(owner) if owner else Namespace.create()
    except OSError as error:
        cause = "user.max_net_namespaces is 0 or used up" if error.errno == errno.ENOSPC else error.strerror
        raise HpkError(f"cannot make a network namespace: {cause}") from error
    mac = b"\x02\x68" + socket.inet_aton(ip)

    def configure() -> Device:
        # With IPv6 on, the interface would send frames by itself and wake a forwarder that many pods never need.
        tune({"ipv6/conf/default/disable_ipv6": "1", **sysctls})
        try:
            fd, no_tap = open_tap("eth0"), ""
        except OSError as error:
            fd, no_tap = _open_veth(), f"/dev/net/tun: {error.strerror}"
        netlink.set_link("lo", netlink.UP)
        netlink.set_link("eth0", netlink.UP | netlink.NO_ARP, mtu=MTU, mac=mac)
        netlink.add_address("eth0", ip, netlink.prefix_of(cidr))
        netlink.add_route("eth0", *route)
        return Device(namespace, fd, mac, no_tap)

    try:
        return namespace.run(configure)
    except OSError as error:
        namespace.close()
        raise HpkError(f"cannot make an interface in a network namespace: {error.strerror}") from error


def open_tap(name: str) -> int:
    fd = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    try:
        fcntl.ioctl(fd, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP | _NO_PACKET_INFO | _VNET_HEADER))
        fcntl.ioctl(fd, _TUNSETOFFLOAD, _CHECKSUM_AND_TSO)
    except OSError:
        os.close(fd)
        raise
    return fd


def _open_veth() -> int:
    netlink.add_veth("eth0", _FAR_END)
    netlink.set_link(_FAR_END, netlink.UP | netlink.NO_ARP, mtu=MTU)
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK) as far_end:
        far_end.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
        for buffer in (socket.SO_RCVBUF, socket.SO_SNDBUF):
            far_end.setsockopt(socket.SOL_SOCKET, buffer, 4 << 20)
        far_end.bind((_FAR_END, _ETH_P_IP))
        return far_end.detach()
