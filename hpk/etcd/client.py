"""A running etcd, through the JSON gateway on its Unix socket. Every call blocks, and raises OSError."""

import base64
import contextlib
import http.client
import json
import socket
from collections.abc import Iterator
from pathlib import Path

from hpk.base.records import Json
from hpk.core.upkeep import EtcdStatus
from hpk.etcd.bolt import Pair
from hpk.etcd.guard import ETCD_CLIENTS

_TIMEOUT = 120
_PAGE = 64  # keys in one reply; each may have 1.5 MB


class Etcd:
    def __init__(self, sockets: Path) -> None:
        self._path = str(sockets / ETCD_CLIENTS)

    def status(self) -> EtcdStatus:
        reply = self._call("maintenance/status")
        return EtcdStatus(
            revision=int(reply["header"]["revision"]),
            changes=int(reply.get("raftIndex", 0)),
            size=int(reply.get("dbSize", 0)),
            used=int(reply.get("dbSizeInUse", 0)),
            full=any("NOSPACE" in error for error in reply.get("errors", ())),
        )

    def contents(self, revision: int) -> Iterator[Pair]:
        """The keys as they were at one revision, but for those that expire."""
        start, more = b"\0", True
        while more:
            span = {"key": base64.b64encode(start).decode(), "range_end": "AA=="}
            reply = self._call("kv/range", span | {"revision": revision, "limit": _PAGE, "serializable": True})
            more = reply.get("more", False)
            for entry in reply.get("kvs", ()):
                key = base64.b64decode(entry["key"])
                start = key + b"\0"
                if "lease" not in entry:
                    yield key, base64.b64decode(entry.get("value", ""))

    def compact(self, revision: int) -> None:
        try:
            self._call("kv/compaction", {"revision": revision, "physical": True})
        except OSError as error:
            if "has been compacted" not in str(error):  # The API server compacts too.
                raise

    def defragment(self) -> None:
        self._call("maintenance/defragment")

    def clear_alarm(self) -> None:
        for alarm in self.alarms():
            if alarm.get("alarm") == "NOSPACE":
                self._call("maintenance/alarm", alarm | {"action": "DEACTIVATE"})

    def alarms(self) -> list[Json]:
        """This goes through etcd's log like a change, though it changes nothing."""
        return list(self._call("maintenance/alarm", {"action": "GET"}).get("alarms", ()))

    def _call(self, method: str, request: Json | None = None) -> Json:
        with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(_TIMEOUT)
            connection.sock.connect(self._path)
            try:
                connection.request("POST", f"/v3/{method}", json.dumps(request or {}).encode())
                response = connection.getresponse()
                if response.status != 200:
                    raise OSError(f"etcd refused {method}: {response.read(300).decode(errors='replace').strip()}")
                reply: Json = json.load(response)
            except (http.client.HTTPException, ValueError) as error:
                raise OSError(f"etcd's answer to {method} broke off: {error!r}") from error
        return reply
