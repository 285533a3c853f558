"""Every message that an agent and the kubelet exchange, and its form on the wire.

A message is one JSON object. Agents of an older release keep running across an upgrade, so no name in that object
may change. A field with a default can be added, and so can a message, because both ends ignore what they do not know.
"""

import json
import os
from dataclasses import field
from typing import Literal

from hpk.base import records
from hpk.base.frozen import frozen
from hpk.model.network import DirectoryEntry, NetworkPlan
from hpk.model.plan import Plan
from hpk.model.report import Report
from hpk.model.runner import Orders, RunnerReport

VERSION = 1


class Message:
    @property
    def subject(self) -> object:
        """A message makes an older one with the same subject obsolete, so only the newest needs to be sent."""
        return type(self), getattr(self, "key", None), getattr(self, "ticket", None)


@frozen
class Greeting(Message):
    """The agent opens each connection with this. With the ticket of a Dial, the connection is that stream."""

    version: int
    uid: str
    ticket: str | None = None


@frozen
class Connected(Message):
    """Each end tells its own listeners that the link is up. This is never sent."""


@frozen
class Disconnected(Message):
    """Each end tells its own listeners that the link is down. This is never sent."""


@frozen
class PlanMessage(Message):
    plan: Plan


@frozen
class ReportMessage(Message):
    report: Report


@frozen
class OrdersMessage(Message):
    orders: Orders


@frozen
class RunnerMessage(Message):
    report: RunnerReport


@frozen
class LogsWanted(Message):
    """The kubelet asks for one LogsWritten after the next write to a log."""


@frozen
class LogsWritten(Message):
    """The agent has written to a log since the kubelet last asked."""


@frozen
class UsageWanted(Message):
    """The kubelet asks for one UsageMessage."""


@frozen
class StorageWanted(Message):
    """The kubelet asks, ahead of a UsageWanted, for fresh figures on storage. They cost a walk over the pod's files."""


@frozen
class Disk:
    """The bytes and inodes that a folder uses, and those of its filesystem."""

    used: int
    capacity: int
    available: int
    inodes_used: int
    inodes: int
    inodes_free: int

    @classmethod
    def of(cls, found: os.statvfs_result) -> "Disk":
        """A whole filesystem."""
        size, free, available = (count * found.f_frsize for count in (found.f_blocks, found.f_bfree, found.f_bavail))
        return cls(size - free, size, available, found.f_files - found.f_ffree, found.f_files, found.f_ffree)


@frozen
class ProbeCount:
    container: str
    kind: str  # Startup, Liveness or Readiness
    result: str  # successful, failed or unknown
    count: int
    seconds: float


@frozen
class UsageMessage(Message):
    clock: float  # the agent's monotonic clock
    containers: dict[str, tuple[float, int]]  # CPU seconds, and bytes of memory


@frozen
class DetailsMessage(Message):
    """The agent sends this ahead of each UsageMessage."""

    probes: tuple[ProbeCount, ...] = ()
    layers: dict[str, Disk] = field(default_factory=dict)  # each container's writable layer
    logs: dict[str, Disk] = field(default_factory=dict)
    volumes: dict[str, Disk] = field(default_factory=dict)


@frozen
class DirectoryReset(Message):
    """The kubelet begins each link with this, because it has forgotten which entries the agent asked for."""


@frozen
class EntryWanted(Message):
    """The agent asks for an entry of the pod network's directory, now and after each change."""

    key: str


@frozen
class EntryMessage(Message):
    key: str
    entry: DirectoryEntry


@frozen
class MemberJoin(Message):
    """A member of the pod network that writes no report says where it is. A shell also names its namespace."""

    namespace: str | None = None
    ip: str | None = None
    contact: str | None = None
    names: tuple[str, ...] | None = None  # a shell's names in cluster DNS, less the part from the namespace on


@frozen
class MemberWelcome(Message):
    """The kubelet gives a shell its place in the network."""

    plan: NetworkPlan


@frozen
class Dial(Message):
    """The kubelet asks the agent to open a further connection, a stream. The messages below travel on streams."""

    ticket: str


@frozen
class CommandRequest(Message):
    stdin: bool
    stdout: bool
    stderr: bool
    tty: bool
    kind: Literal["exec", "attach"]
    container: str
    command: tuple[str, ...] = ()


@frozen
class ConnectRequest(Message):
    host: str | None = None  # None means the pod's own loopback
    port: int = 0


@frozen
class Accepted(Message):
    """The agent is serving the request."""


@frozen
class Failed(Message):
    """The agent refuses the request, or cannot go on serving it."""

    error: str


@frozen
class Exited(Message):
    exit: int


@frozen
class Resize(Message):
    rows: int
    columns: int


@frozen
class Leave(Message):
    """The client of an exec or an attach has gone."""

    leave: bool = True


_DIRECTORY = "network/"  # The type of a message about an entry is this and the entry's key.
_TYPES: dict[type[Message], str] = {
    PlanMessage: "plan",
    ReportMessage: "report",
    OrdersMessage: "orders",
    RunnerMessage: "runner-report",
    LogsWanted: "logs-wanted",
    LogsWritten: "logs-written",
    UsageWanted: "usage-wanted",
    StorageWanted: "storage-wanted",
    DetailsMessage: "usage-details",
    UsageMessage: "usage",
    DirectoryReset: "network",
    MemberWelcome: "network-join",
    MemberJoin: "network-join",
    Dial: "dial",
}
_BY_TYPE = {name: kind for kind, name in _TYPES.items()}
_BY_KIND = {"exec": CommandRequest, "attach": CommandRequest, "connect": ConnectRequest}
_BY_FIELD = {"version": Greeting, "error": Failed, "exit": Exited, "rows": Resize, "leave": Leave}


def encode(message: Message) -> bytes:
    """A field of the message itself that is None is left out."""
    fields = {name: value for name, value in vars(message).items() if value is not None}
    if isinstance(message, EntryWanted | EntryMessage):
        fields = {"type": _DIRECTORY + fields.pop("key"), **fields}
    elif isinstance(message, ConnectRequest):
        fields = {"kind": "connect", **fields}
    elif name := _TYPES.get(type(message)):
        fields = {"type": name, **fields}
    return records.dumps(fields)


def decode(payload: bytes) -> Message | None:
    """Returns None for a message that this release does not know. Raises BadRecordError for a damaged one."""
    try:
        data = json.loads(payload)
        kind = _kind_of(data)
    except (ValueError, RecursionError, TypeError, AttributeError) as error:
        raise records.BadRecordError(f"not a message: {error}") from error
    if kind in (EntryWanted, EntryMessage):
        data["key"] = data["type"].removeprefix(_DIRECTORY)
    return records.from_json(kind, data) if kind else None


def _kind_of(data: records.Json) -> type[Message] | None:
    """Messages on the link name their type, and requests their kind. The rest are known by their fields."""
    if name := data.get("type", ""):
        if name.startswith(_DIRECTORY):
            return EntryMessage if "entry" in data else EntryWanted
        return MemberWelcome if name == _TYPES[MemberWelcome] and "plan" in data else _BY_TYPE.get(name)
    if "kind" in data:
        return _BY_KIND.get(data["kind"])
    return next((kind for field, kind in _BY_FIELD.items() if field in data), None) if data else Accepted
