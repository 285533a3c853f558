"""Runs Traefik where nobody else can reach it: `python -m hpk.controllers.traefik PROGRAM KUBECONFIG SOCKETS API_PORT`.

Traefik listens only on TCP, which all users of a host share. So it gets a network namespace with nothing but loopback,
and this process relays between that and the cluster's private Unix sockets. Requests come in from the sockets of
`hpk expose --ingress`. Traefik dials pods through a SOCKS proxy here, which asks the kubelet, as the API server does.

It prints one line, READY or what went wrong, and ends when its standard input does.
"""

import asyncio
import contextlib
import functools
import os
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path

from hpk.base import libc
from hpk.base.errors import HpkError
from hpk.base.streams import Stream, join
from hpk.base.tasks import TaskSet
from hpk.podnet import netlink
from hpk.podnet.exposed import API_SOCKET, EGRESS_SOCKET, INGRESS_CLASS, INGRESS_SOCKET, INGRESS_TLS_SOCKET
from hpk.podnet.trial import enter_user_namespace

READY = "ready"
LOOPBACK = "127.0.0.1"
HTTP_PORT, HTTPS_PORT, SOCKS_PORT = 8080, 8443, 1080
FLAGS = {
    "global.checkNewVersion": "false",
    "global.sendAnonymousUsage": "false",
    "log.noColor": "true",
    "entryPoints.web.address": f"{LOOPBACK}:{HTTP_PORT}",
    "entryPoints.websecure.address": f"{LOOPBACK}:{HTTPS_PORT}",
    "entryPoints.websecure.http.tls": "true",
    # By default an upload is cut off after a minute.
    "entryPoints.web.transport.respondingTimeouts.readTimeout": "0",
    "entryPoints.websecure.transport.respondingTimeouts.readTimeout": "0",
    "providers.providersThrottleDuration": "200ms",
    "providers.kubernetesIngress.ingressClass": INGRESS_CLASS,
    "providers.kubernetesIngress.strictPrefixMatching": "true",  # /a does not match /ab, as Kubernetes specifies
    "providers.kubernetesIngress.allowEmptyServices": "true",  # 503 while a pod is queued, and not another rule's page
    "serversTransport.insecureSkipVerify": "true",  # pods are dialled by address, which their certificates do not name
}
_SOCKS_NO_LOGIN, _SOCKS_IPV4 = b"\5\0", 1
_SOCKS_GRANTED, _SOCKS_REFUSED = b"\5\0\0\1" + bytes(6), b"\5\5\0\1" + bytes(6)
_PR_SET_PDEATHSIG = 1

Dial = Callable[[], Awaitable[Stream]]


async def serve_socks(egress: Path, client: Stream) -> None:
    """As much of SOCKS 5 as Go's client uses for an IPv4 address."""
    reader, writer = client
    _, methods = await reader.readexactly(2)
    await reader.readexactly(methods)
    writer.write(_SOCKS_NO_LOGIN)
    if (await reader.readexactly(4))[3] != _SOCKS_IPV4:
        writer.write(_SOCKS_REFUSED)
        return
    target = await reader.readexactly(6)
    kubelet = await asyncio.open_unix_connection(egress)
    with contextlib.closing(kubelet[1]):
        kubelet[1].write(
            f"CONNECT {socket.inet_ntoa(target[:4])}:{int.from_bytes(target[4:])} HTTP/1.1\r\n\r\n".encode()
        )
        granted = (await kubelet[0].readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
        writer.write(_SOCKS_GRANTED if granted else _SOCKS_REFUSED)
        if granted:
            await join(client, kubelet)


async def _relay(dial: Dial, client: Stream) -> None:
    await join(client, await dial())


def _acceptor(
    tasks: TaskSet, handler: Callable[[Stream], Awaitable[None]]
) -> Callable[[asyncio.StreamReader, asyncio.StreamWriter], None]:
    async def serve(client: Stream) -> None:
        with contextlib.closing(client[1]), contextlib.suppress(OSError, EOFError):
            await handler(client)

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        tasks.spawn(serve((reader, writer)))

    return accept


async def _start_traefik(program: str, kubeconfig: str) -> asyncio.subprocess.Process:
    """Returns once it listens."""
    proxy = f"socks5://{LOOPBACK}:{SOCKS_PORT}"
    traefik = await asyncio.create_subprocess_exec(
        program,
        *(f"--{name}={value}" for name, value in FLAGS.items()),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=sys.stderr,
        env={"KUBECONFIG": kubeconfig, "HTTP_PROXY": proxy, "HTTPS_PROXY": proxy, "GOMAXPROCS": "2", "GOGC": "50"},
        preexec_fn=lambda: libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
    )
    while traefik.returncode is None:
        with contextlib.suppress(OSError):
            socket.create_connection((LOOPBACK, HTTP_PORT)).close()
            return traefik
        await asyncio.sleep(0.1)
    raise HpkError(f"Traefik ended with status {traefik.returncode}; see `hpk logs controllers`")


async def _serve(program: str, kubeconfig: str, sockets: Path, api_port: int) -> None:
    loop, tasks = asyncio.get_running_loop(), TaskSet()
    loop.add_reader(sys.stdin, os._exit, 0)  # The controllers have gone, or want no Traefik. It dies with this process.
    to_api = functools.partial(_relay, functools.partial(asyncio.open_unix_connection, sockets / API_SOCKET))
    to_pods = functools.partial(serve_socks, sockets / EGRESS_SOCKET)
    for port, handler in ((api_port, to_api), (SOCKS_PORT, to_pods)):
        await asyncio.start_server(_acceptor(tasks, handler), LOOPBACK, port, backlog=1024)
    traefik = await _start_traefik(program, kubeconfig)
    for name, port in ((INGRESS_SOCKET, HTTP_PORT), (INGRESS_TLS_SOCKET, HTTPS_PORT)):
        handler = functools.partial(_relay, functools.partial(asyncio.open_connection, LOOPBACK, port))
        await asyncio.start_unix_server(_acceptor(tasks, handler), sockets / name, backlog=1024)
        (sockets / name).chmod(0o600)
    print(READY, flush=True)
    await traefik.wait()


def main() -> None:
    program, kubeconfig, sockets, api_port = sys.argv[1:]
    try:
        enter_user_namespace(os.geteuid(), os.getegid())
        libc.unshare(libc.CLONE_NEWNET)
        netlink.set_link("lo", netlink.UP)
    except (HpkError, OSError) as error:
        print(f"Traefik needs a network namespace on {socket.gethostname()}, to shut out other users: {error}")
        return
    try:
        asyncio.run(_serve(program, kubeconfig, Path(sockets), int(api_port)))
    except (HpkError, OSError) as error:
        print(error)


if __name__ == "__main__":
    main()
