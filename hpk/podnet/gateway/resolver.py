"""Answers a pod's DNS queries by asking CoreDNS, over TLS with the cluster's certificate."""

import asyncio
import contextlib
import logging

from hpk.base.errors import HpkError
from hpk.base.streams import Stream
from hpk.model.network import DOMAIN
from hpk.podnet.directory import Directory
from hpk.podnet.gateway import dns
from hpk.podnet.gateway.upstream import Upstream
from hpk.podnet.protocol import SHARES

log = logging.getLogger(__name__)

CONNECTIONS = 16  # CoreDNS answers the queries of one connection in turn, so a slow name would hold up the others
IDLE_SECONDS = 5  # CoreDNS hangs up after 8
ANSWER_SECONDS = 8


async def read_message(stream: Stream) -> bytes:
    return await stream[0].readexactly(int.from_bytes(await stream[0].readexactly(2)))


def write_message(stream: Stream, message: bytes) -> None:
    stream[1].write(len(message).to_bytes(2) + message)


class Resolver:
    def __init__(self, upstream: Upstream, directory: Directory) -> None:
        self._upstream, self._directory = upstream, directory
        self._idle: dict[Stream, asyncio.TimerHandle] = {}
        self._turns = asyncio.Semaphore(CONNECTIONS)
        self._problem = ""

    async def answer(self, query: bytes, *, datagram: bool) -> bytes:
        """Raises ValueError if the query is malformed."""
        question = dns.parse_query(query)
        try:
            async with asyncio.timeout(ANSWER_SECONDS), self._turns:
                answer = await self._ask(query)
        except (OSError, EOFError, HpkError) as error:
            if repr(error) != self._problem:
                self._problem = repr(error)
                log.warning("no answer from the cluster's DNS server: %s", str(error) or "timed out")
            answer = dns.reply(question, code=dns.SERVER_FAILURE)
        if dns.code_of(answer):
            name, shares = question.name.removesuffix(f".{DOMAIN}"), (await self._directory.lookup(SHARES)).names
            if addresses := shares.get(name) or shares.get(f"{name}.svc"):
                answer = dns.reply(question, addresses)
        return dns.shorten(answer, question) if datagram else answer

    async def _ask(self, query: bytes) -> bytes:
        while self._idle:
            stream, timer = self._idle.popitem()
            timer.cancel()
            with contextlib.suppress(OSError, EOFError):  # the server may have hung up meanwhile
                return await self._exchange(stream, query)
        return await self._exchange(await self._upstream.dns(), query)

    async def _exchange(self, stream: Stream, query: bytes) -> bytes:
        try:
            write_message(stream, query)
            answer = await read_message(stream)
        except BaseException:
            stream[1].transport.abort()
            raise
        self._idle[stream] = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._retire, stream)
        return answer

    def _retire(self, stream: Stream) -> None:
        del self._idle[stream]
        stream[1].close()
