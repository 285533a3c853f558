"""Downloads one layer. It goes on from what earlier attempts left, and gives up only when it gets no further."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from typing import Any, cast

import aiohttp

from hpk.base.backoff import Backoff
from hpk.base.threads import in_thread
from hpk.images.errors import PullError
from hpk.images.pieces import Pieces, Writer
from hpk.images.registry import Repository

FRUITLESS = 3  # connections in a row that bring nothing new
PAUSE = 0.5  # seconds after the first of them
_BROKEN = (aiohttp.ClientPayloadError, aiohttp.ClientConnectionError, TimeoutError)
_CHUNK = 2**20


class Download:
    def __init__(self, repository: Repository, digest: str, pieces: Pieces, progress: Callable[[int], None]) -> None:
        """`progress` is told of each change in the number of bytes held."""
        self._repository, self._digest, self._pieces, self._progress = repository, digest, pieces, progress

    async def run(self) -> None:
        # What an earlier attempt left may be damaged, as after a crash, so that is worth a second download.
        for _ in range(2 if await in_thread(self._pieces.held) else 1):
            await self._fill()
            if await in_thread(self._pieces.has_digest, self._digest):
                return
            await in_thread(self._pieces.delete)
            self._progress(-self._pieces.size)
        raise PullError(f"the content of {self._digest} does not match its digest")

    async def _fill(self) -> None:
        fruitless, pauses = 0, Backoff(PAUSE, 8 * PAUSE, 4)
        gap = await in_thread(self._pieces.gap)
        while gap:
            cause = ""
            try:
                await self._fetch(*gap)
            except _BROKEN as error:
                cause = f": {str(error) or 'no answer in time':.200}"
            before, gap = gap, await in_thread(self._pieces.gap)
            if gap != before:
                fruitless = 0
                pauses.reset()
            elif (fruitless := fruitless + 1) < FRUITLESS:
                await asyncio.sleep(pauses.next())
            else:
                held, size = await in_thread(self._pieces.held), self._pieces.size
                raise PullError(f"the download of {self._digest} broke off after {held} of {size} bytes{cause}")

    async def _fetch(self, start: int, end: int) -> None:
        writer, held = Writer(self._pieces), await in_thread(self._pieces.held)
        written = 0
        try:
            async with await self._repository.blob(self._digest, start) as response:
                position = _first_byte(response, start)
                async for data in _chunks(response):
                    if position + len(data) > self._pieces.size:
                        raise PullError(f"{self._digest} is larger than its manifest says")
                    # A server that ignores Range sends again what is here already.
                    if new := data[max(start - position, 0) : end - position]:
                        await in_thread(writer.write, max(position, start), new)
                        written += len(new)
                        self._progress(len(new))
                    position += len(data)
                    if position >= end and end < self._pieces.size:
                        return
        finally:
            await in_thread(writer.close)
            self._progress(await in_thread(self._pieces.held) - held - written)


def _first_byte(response: aiohttp.ClientResponse, asked: int) -> int:
    if response.status != 206:
        return 0
    stated = re.match(r"bytes (\d{1,20})-", response.headers.get("Content-Range", ""))
    if stated and int(stated[1]) > asked:
        raise PullError(f"it was asked for a layer from byte {asked}, and sent it from byte {stated[1]}")
    return int(stated[1]) if stated else asked


async def _chunks(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    try:
        async for data in response.content.iter_chunked(_CHUNK):
            yield data
    except _BROKEN:
        # aiohttp raises the error ahead of the data that came before it, and has no public way to read those.
        yield cast(Any, response.content)._read_nowait(-1)
        raise
