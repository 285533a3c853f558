"""Dials other agents, and answers them. Anyone on the site may dial, so a stranger gets little time and room."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from hpk.link.tls import keep_alive
from hpk.podnet import handshake, node
from hpk.podnet.overlay.ports import Tunnel
from hpk.podnet.router import Router

HANDSHAKE_SECONDS = 10
MAX_STRANGERS = 256  # one more drops the oldest


async def dial(router: Router, key: bytes, peer: bytes) -> Tunnel:
    ip = socket.inet_ntoa(peer)
    contact = (await router.settle(lambda: router.peer(ip))).contact
    try:
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            with contextlib.ExitStack() as undo:
                connection = undo.enter_context(await node.connect(contact.address, contact.port))
                session = await handshake.call(connection, key, socket.inet_aton(router.ip), peer)
                keep_alive(connection, always_read=True)
                undo.pop_all()
    except OSError as error:
        where = f"{contact.address} port {contact.port}"
        raise ConnectionError(f"cannot reach pod {ip} at {where}: {str(error) or 'no answer'}") from error
    return Tunnel(connection, session)


async def answer_calls(listener: socket.socket, key: bytes, own_ip: str, adopt: Callable[[Tunnel], None]) -> None:
    strangers: dict[asyncio.Task[None], socket.socket] = {}  # oldest first

    async def answer(connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                session = await handshake.answer(connection, key, socket.inet_aton(own_ip))
            keep_alive(connection, always_read=True)
            adopt(Tunnel(connection.dup(), session))

    def forget(task: asyncio.Task[None]) -> None:
        strangers.pop(task).close()

    try:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # out of descriptors, or the caller has gone
                await asyncio.sleep(0.1)
                continue
            if len(strangers) >= MAX_STRANGERS:
                next(iter(strangers)).cancel()
            strangers[task := asyncio.create_task(answer(connection))] = connection
            task.add_done_callback(forget)
            await asyncio.sleep(0)  # accepting never yields while callers queue
    finally:
        for task in strangers:
            task.cancel()
