"""Tunnels between agents: how they are dialled and answered, and how frames are sent on them.

Each frame has a tag, made by the seal of its direction. A seal's key is new for each tunnel and each tag covers a
count, so a frame cannot be forged, reordered or replayed. Like any link, a tunnel drops what it cannot carry.
"""

import _ssl
import asyncio
import contextlib
import ctypes
import functools
import hmac
import socket
import weakref
from collections.abc import Callable

from hpk.link.tls import keep_alive
from hpk.podnet import handshake, node
from hpk.podnet.handshake import Session
from hpk.podnet.overlay.packets import MAX_FRAME, SOURCE
from hpk.podnet.router import Router

TAG = 16
_GET_TAG = 0x10
BACKLOG = 8 << 20  # This exceeds what a TCP connection keeps in flight by default, so one alone loses nothing.
_HEADER = 12  # the frame's length, and a VXLAN header
HANDSHAKE_SECONDS = 10
MAX_STRANGERS = 256  # Beyond this many callers that have yet to prove the key, the oldest is dropped.

Deliver = Callable[[memoryview, bytes], None]  # a frame, and the hop that it came from


class HmacSeal:
    """The fallback, which needs only the standard library."""

    def __init__(self, key: bytes) -> None:
        self._keyed = hmac.new(key, digestmod="sha256")
        self._count = 0

    def tag(self, frame: memoryview) -> bytes:
        self._count += 1
        mac = self._keyed.copy()
        mac.update(self._count.to_bytes(12))
        mac.update(frame)
        return mac.digest()[:TAG]


class GmacSeal:
    """AES-GCM with nothing to encrypt. It is four times as fast as HMAC, but the standard library lacks it."""

    def __init__(self, key: bytes) -> None:
        library = libcrypto()
        assert library
        self._library, self._count = library, 0
        self._context = ctypes.c_void_p(library.EVP_CIPHER_CTX_new())
        weakref.finalize(self, library.EVP_CIPHER_CTX_free, self._context).atexit = False
        self._tag, self._length = ctypes.create_string_buffer(TAG), ctypes.byref(ctypes.c_int())
        if not library.EVP_EncryptInit_ex(self._context, ctypes.c_void_p(library.EVP_aes_128_gcm()), None, key, None):
            raise OSError("OpenSSL refuses AES-GCM")

    def tag(self, frame: memoryview) -> bytes:
        self._count += 1
        library, context, start = self._library, self._context, ctypes.byref(ctypes.c_char.from_buffer(frame))
        if not (
            library.EVP_EncryptInit_ex(context, None, None, None, self._count.to_bytes(12))
            and library.EVP_EncryptUpdate(context, None, self._length, start, len(frame))
            and library.EVP_EncryptFinal_ex(context, self._tag, self._length)
            and library.EVP_CIPHER_CTX_ctrl(context, _GET_TAG, TAG, self._tag)
        ):
            raise OSError("OpenSSL failed to make a tag")
        return self._tag.raw


@functools.cache
def libcrypto() -> ctypes.CDLL | None:
    """Load the OpenSSL that Python itself uses, or the node's if Python hides its own."""
    for name in (getattr(_ssl, "__file__", None), "libcrypto.so.3", "libcrypto.so.1.1"):
        with contextlib.suppress(OSError, AttributeError):
            library = ctypes.CDLL(name)
            library.EVP_CIPHER_CTX_new.restype = library.EVP_aes_128_gcm.restype = ctypes.c_void_p
            return library
    return None


class Tunnel:
    """Carries VXLAN frames on a TCP stream, each with a length before it and a tag after it."""

    def __init__(self, connection: socket.socket, session: Session) -> None:
        self.fd, self.peer = connection.fileno(), session.peer
        self.backlog = bytearray()
        self._connection = connection
        self._vxlan = b"\x08\0\0\0" + session.network_id + b"\0"
        seal = GmacSeal if session.gmac else HmacSeal
        self._sending, self._receiving = seal(session.sending_key), seal(session.receiving_key)
        self._batch: list[bytes | memoryview] = []
        self._batch_size = 0
        self._partial = b""

    def send(self, frame: memoryview) -> None:
        """The frame must stay as it is until `flush`."""
        if len(self.backlog) < BACKLOG:
            self._batch += len(frame).to_bytes(4) + self._vxlan, frame, self._sending.tag(frame)
            self._batch_size += _HEADER + len(frame) + TAG

    def flush(self) -> None:
        """Send the frames in one system call, and keep a copy of what does not fit."""
        batch, size = self._batch, self._batch_size
        self._batch, self._batch_size = [], 0
        try:
            sent = 0 if self.backlog else self._connection.sendmsg(batch)
        except OSError:  # The socket is full, the batch has too many parts, or `receive` will report a failure.
            sent = 0
        if sent < size:
            for part in batch:
                self.backlog += part[sent:]
                sent = max(sent - len(part), 0)

    def catch_up(self) -> None:
        with contextlib.suppress(BlockingIOError):
            del self.backlog[: self._connection.send(self.backlog)]

    def receive(self, buffer: memoryview, deliver: Deliver) -> None:
        """Raises OSError if the tunnel has ended or has been tampered with."""
        kept = len(self._partial)
        buffer[:kept] = self._partial
        try:
            end = kept + self._connection.recv_into(buffer[kept:])
        except BlockingIOError:
            return
        if end == kept:
            raise ConnectionError("the other agent hung up")
        at = 0
        while (start := at + _HEADER) <= end:
            stop = start + int.from_bytes(buffer[at : at + 4])
            if not start < stop <= start + MAX_FRAME or buffer[at + 4 : start] != self._vxlan:
                raise ConnectionError("a frame has a wrong header")
            if stop + TAG > end:
                break
            frame = buffer[start:stop]
            if not hmac.compare_digest(self._receiving.tag(frame), buffer[stop : stop + TAG]):
                raise ConnectionError("a frame is forged or out of order")
            if frame[SOURCE : SOURCE + 4] == self.peer:
                deliver(frame, self.peer)
            at = stop + TAG
        self._partial = bytes(buffer[at:end])

    def close(self) -> None:
        self._connection.close()


async def dial(router: Router, key: bytes, peer: bytes) -> Tunnel:
    own, ip = socket.inet_aton(router.ip), socket.inet_ntoa(peer)
    contact = (await router.settle(lambda: router.peer(ip))).contact
    try:
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            with contextlib.ExitStack() as undo:
                connection = undo.enter_context(await node.connect(contact.address, contact.port))
                session = await handshake.call(connection, key, own, peer, gmac=libcrypto() is not None)
                keep_alive(connection, always_read=True)
                tunnel = Tunnel(connection, session)
                undo.pop_all()
    except OSError as error:
        where = f"{contact.address} port {contact.port}"
        raise ConnectionError(f"cannot reach pod {ip} at {where}: {str(error) or 'no answer'}") from error
    return tunnel


async def answer_calls(listener: socket.socket, key: bytes, own_ip: str, adopt: Callable[[Tunnel], None]) -> None:
    """Anyone on the site may dial, so a caller gets little time and room until it has proved the key."""
    strangers: dict[asyncio.Task[None], socket.socket] = {}  # oldest first

    async def answer(connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                session = await handshake.answer(
                    connection, key, socket.inet_aton(own_ip), gmac=libcrypto() is not None
                )
            keep_alive(connection, always_read=True)
            adopt(Tunnel(connection.dup(), session))

    def forget(task: asyncio.Task[None]) -> None:
        strangers.pop(task).close()

    try:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # This process is out of descriptors, or the caller has gone.
                await asyncio.sleep(0.1)
                continue
            if len(strangers) >= MAX_STRANGERS:
                next(iter(strangers)).cancel()
            strangers[task := asyncio.create_task(answer(connection))] = connection
            task.add_done_callback(forget)
            await asyncio.sleep(0)  # Accepting does not yield to other tasks while callers are queued.
    finally:
        for task in strangers:
            task.cancel()
