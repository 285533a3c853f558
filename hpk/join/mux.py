"""Many TCP connections over one byte stream, such as the input and output of an SSH command.

Each connection has a window of its own, so one that nobody reads holds up neither the others nor memory.
"""

import asyncio
import contextlib
import enum
import itertools
import json
import struct
from collections.abc import Awaitable, Callable
from typing import NoReturn

from hpk.base.records import Json
from hpk.base.streams import Stream, both_ways, copy, write_to
from hpk.base.tasks import Alarm, TaskSet

HEADER = struct.Struct("!BQI")  # kind, lane, length
CHUNK = 64 << 10
WINDOW = 1 << 20
MAX_LANES = 4096
DIAL_SECONDS = 20
SILENCE_SECONDS = 60  # each end sends a note more often than this

Dial = Callable[[str], Awaitable[Stream]]


class FrameKind(enum.IntEnum):
    NOTE = 0  # JSON, for no lane
    OPEN = 1  # the target's name
    OPENED = 2
    DATA = 3  # empty: no more in this direction
    CREDIT = 4  # how many bytes were passed on
    RESET = 5  # the reason


class Lane:
    """One connection."""

    def __init__(self, send: Callable[[FrameKind, bytes], None], release: Callable[[], object]) -> None:
        self._send, self._release = send, release
        self._inbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._unread = 0
        self._credit = WINDOW
        self._credited = Alarm()
        self.settled = asyncio.Event()  # it was opened, or refused
        self.broken: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def receive(self, kind: FrameKind, data: bytes) -> None:
        if kind is FrameKind.DATA:
            self._unread += len(data)
            if self._unread > WINDOW:
                raise ValueError("the other end overran its window")
            self._inbox.put_nowait(data)
        elif kind is FrameKind.CREDIT:
            self._credit += int.from_bytes(data)
            self._credited.ring()
        elif kind is FrameKind.RESET and not self.broken.done():
            self.broken.set_result(data.decode(errors="replace"))
        self.settled.set()

    def close(self, reason: str = "") -> None:
        """With a reason, the other end drops what it has not yet passed on."""
        if reason and not self.broken.done():
            self._send(FrameKind.RESET, reason.encode())
        self._release()

    async def carry(self, stream: Stream) -> None:
        """Returns once both directions have ended, or one has broken. Closes the stream and the lane."""
        both = asyncio.create_task(self._copy(*stream))
        both.add_done_callback(lambda done: done.cancelled() or done.exception())  # marks the error as seen
        whole = False
        try:
            await asyncio.wait([both, self.broken], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
            whole = both.done() and not both.exception()
        finally:
            both.cancel()
            self.close("" if whole else "the connection broke")
            stream[1].close() if whole else stream[1].transport.abort()

    async def _copy(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def read() -> bytes:
            while not self._credit:
                await self._credited.wait()
            return await reader.read(min(CHUNK, self._credit))

        async def send(data: bytes) -> None:
            self._credit -= len(data)
            self._send(FrameKind.DATA, data)

        async def deliver(data: bytes) -> None:
            await write_to(writer)(data)
            if data:
                self._unread -= len(data)
                self._send(FrameKind.CREDIT, len(data).to_bytes(4))
            elif not writer.can_write_eof():  # TLS can show the end only by closing
                writer.close()

        await both_ways(copy(read, send), copy(self._inbox.get, deliver))


class Mux:
    """`dial` connects what the other end opens, or raises OSError. The two ends differ in `odd`."""

    def __init__(self, stream: Stream, dial: Dial, on_note: Callable[[Json], None], *, odd: bool) -> None:
        self._reader, self._writer = stream
        self._dial, self._on_note = dial, on_note
        self._numbers = itertools.count(1 if odd else 2, 2)
        self._lanes: dict[int, Lane] = {}
        self._tasks = TaskSet()

    async def run(self) -> NoReturn:
        """Serves until the stream ends, and raises ConnectionError with the cause."""
        try:
            while True:
                async with asyncio.timeout(SILENCE_SECONDS):
                    kind, number, length = HEADER.unpack(await self._reader.readexactly(HEADER.size))
                    if length > CHUNK:
                        raise ValueError(f"a frame claims {length} bytes")
                    data = await self._reader.readexactly(length)
                self._receive(FrameKind(kind), number, data)
        except asyncio.IncompleteReadError:
            raise ConnectionError("the other end closed the tunnel") from None
        except TimeoutError:
            raise ConnectionError(f"the other end was silent for {SILENCE_SECONDS} s") from None
        except (OSError, ValueError) as error:
            raise ConnectionError(f"the tunnel broke: {error}") from error
        finally:
            self.close()

    def close(self) -> None:
        if not self._writer.is_closing():
            self._writer.transport.abort()
        for lane in list(self._lanes.values()):
            lane.receive(FrameKind.RESET, b"the tunnel is down")

    def note(self, message: Json) -> None:
        self._send(FrameKind.NOTE, 0, json.dumps(message).encode())

    async def open(self, target: str) -> Lane:
        """Raises ConnectionError with the other end's reason."""
        if self._writer.is_closing() or len(self._lanes) >= MAX_LANES:
            raise ConnectionError("the tunnel is down" if self._writer.is_closing() else "the tunnel is full")
        number = next(self._numbers)
        lane = self._add(number)
        self._send(FrameKind.OPEN, number, target.encode()[:1000])
        try:
            await lane.settled.wait()
            if lane.broken.done():
                raise ConnectionError(lane.broken.result())
        except BaseException:
            lane.close("given up")
            raise
        return lane

    async def forward(self, target: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Carries a client's connection to `target`, or closes it."""
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            await (await self.open(target)).carry((reader, writer))

    def _add(self, number: int) -> Lane:
        lane = Lane(lambda kind, data: self._send(kind, number, data), lambda: self._lanes.pop(number, None))
        self._lanes[number] = lane
        return lane

    def _send(self, kind: FrameKind, number: int, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(HEADER.pack(kind, number, len(data)) + data)

    def _receive(self, kind: FrameKind, number: int, data: bytes) -> None:
        if kind is FrameKind.NOTE:
            self._on_note(json.loads(data))
        elif kind is not FrameKind.OPEN:
            if lane := self._lanes.get(number):  # frames may cross the end of their lane
                lane.receive(kind, data)
        elif len(self._lanes) >= MAX_LANES:
            self._send(FrameKind.RESET, number, b"the tunnel is full")
        else:
            self._tasks.spawn(self._accept(number, self._add(number), data.decode()))

    async def _accept(self, number: int, lane: Lane, target: str) -> None:
        try:
            async with asyncio.timeout(DIAL_SECONDS):
                stream = await self._dial(target)
        except OSError as error:
            lane.close(f"cannot reach {target}: {str(error) or 'timed out'}")
            return
        self._send(FrameKind.OPENED, number, b"")
        await lane.carry(stream)
