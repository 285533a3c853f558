"""Kubernetes' channel protocols: what exec, attach and port-forward say over SPDY or WebSocket."""

import base64
import binascii
import json

from hpk.base.errors import HpkError
from hpk.base.records import Json

STDIN, STDOUT, STDERR, STATUS, RESIZE = range(5)
STREAM_TYPES = {"stdin": STDIN, "stdout": STDOUT, "stderr": STDERR, "error": STATUS, "resize": RESIZE}

# The version of each protocol. 3 adds resizing, 4 a status in JSON, and 5 a way to close stdin over WebSocket.
SPDY_PROTOCOLS = {"channel.k8s.io": 1, **{f"v{version}.channel.k8s.io": version for version in (2, 3, 4, 5)}}
WEBSOCKET_PROTOCOLS = {
    "": 1,
    "channel.k8s.io": 1,
    "base64.channel.k8s.io": 1,
    "v4.channel.k8s.io": 4,
    "v4.base64.channel.k8s.io": 4,
    "v5.channel.k8s.io": 5,
}
PORT_FORWARD = "portforward.k8s.io"
TUNNELLED_PORT_FORWARD = f"SPDY/3.1+{PORT_FORWARD}"

_CLOSE = 255
_MAX_RESIZE = 1024


class ProtocolError(HpkError):
    """The client broke the protocol or passed a limit. Only its own connection ends."""


def pack(protocol: str, channel: int, data: bytes) -> bytes | str:
    """Returns the WebSocket message that carries the data on that channel."""
    if "base64" in protocol:
        return chr(ord("0") + channel) + base64.b64encode(data).decode()
    return bytes([channel]) + data


def unpack(protocol: str, message: bytes | str) -> tuple[int, bytes] | None:
    """The channel and its data, which is empty if the client closes the channel. None if the message says nothing."""
    raw = message.encode(errors="replace") if isinstance(message, str) else message
    if raw[:1] == bytes([_CLOSE]) and WEBSOCKET_PROTOCOLS[protocol] >= 5:
        if len(raw) != 2:
            raise ProtocolError("a message that closes a channel must have two bytes")
        return raw[1], b""
    if len(raw) < 2:
        return None
    if "base64" not in protocol:
        return raw[0], raw[1:]
    try:
        data = base64.b64decode(raw[1:].translate(None, b"\r\n"), validate=True)
    except binascii.Error as error:
        raise ProtocolError(f"a message is not base64: {error}") from error
    return (raw[0] - ord("0"), data) if data else None


def status(version: int, *, exit_code: int = 0, error: str = "") -> bytes:
    """How a command ended, for the STATUS channel."""
    result: Json = {"metadata": {}, "status": "Failure"}
    if error:
        details = {"causes": [{"message": error}]}
        result |= {"message": f"Internal error occurred: {error}", "reason": "InternalError", "details": details}
        result["code"] = 500
    elif exit_code:
        details = {"causes": [{"reason": "ExitCode", "message": str(exit_code)}]}
        message = f"command terminated with non-zero exit code: exit status {exit_code}"
        result |= {"message": message, "reason": "NonZeroExitCode", "details": details}
    else:
        result["status"] = "Success"
    return (json.dumps(result, separators=(",", ":")) if version >= 4 else result.get("message", "")).encode()


class Sizes:
    """Reads the RESIZE channel: a row of objects such as {"Width":80,"Height":24}, split anywhere."""

    def __init__(self) -> None:
        self._pending = b""

    def feed(self, data: bytes) -> list[tuple[int, int]]:
        """Returns the rows and columns of each size that is now complete."""
        *objects, self._pending = (self._pending + data).split(b"}")
        if any(len(text) > _MAX_RESIZE for text in (*objects, self._pending)):
            raise ProtocolError(f"a terminal size is over the limit of {_MAX_RESIZE} bytes")
        return [_size(text + b"}") for text in objects]


def _size(text: bytes) -> tuple[int, int]:
    try:
        fields = {name.lower(): value for name, value in json.loads(text).items()}
    except (ValueError, AttributeError, RecursionError) as error:
        raise ProtocolError(f"a terminal size is not a JSON object: {error}") from error
    size = fields.get("height", 0), fields.get("width", 0)
    if not all(isinstance(value, int) and 0 <= value < 1 << 16 for value in size):
        raise ProtocolError(f"{size[0]!r} rows by {size[1]!r} columns is not a terminal size")
    return size


def port_number(text: str) -> int:
    text = text.strip()
    if not (text.isascii() and text.isdecimal() and len(text) <= 5 and 0 < int(text) < 1 << 16):
        raise ProtocolError(f"{text[:20]!r} is not a port number")
    return int(text)
