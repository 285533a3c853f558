"""Charges the files in /dev/shm and in Memory emptyDirs to the container that wrote them, as a cgroup would.

The kernel tells only how full such a folder is. Where several containers share one, its growth is charged to one of
them only if that one has written as much, and the others have been idle. What is left uncharged counts while mapped.
"""

import os
import threading
from collections.abc import Collection, Mapping
from pathlib import Path

from hpk.agent.runtime.node.memory import Meter
from hpk.agent.runtime.node.paths import measure

_Activity = tuple[float, int]  # CPU seconds, and bytes written


class MemoryFolder:
    def __init__(self, path: Path) -> None:
        self._path, self._is_mount = path, os.path.ismount(path)
        self._size = 0
        self._charges: dict[Meter, int] = {}  # of the running containers that mount it
        self._activity: dict[Meter, _Activity] = {}  # when it was last noted
        self._lock = threading.Lock()
        self.is_shared = False  # containers that mount it may run at the same time

    def add(self, meter: Meter) -> None:
        with self._lock:
            self._charges[meter], self._activity[meter] = 0, (0, 0)

    def remove(self, meter: Meter) -> None:
        """Its files outlast it, and are not charged to the next run."""
        self.settle()
        with self._lock:
            self._charges.pop(meter, None)
            self._activity.pop(meter, None)

    def settle(self, *, note_activity: bool = False) -> None:
        with self._lock:
            if not self._charges:
                return
            disk = measure(self._path, whole=self._is_mount)
            size = disk.used if disk else 0
            growth, self._size = size - self._size, size
            if growth > 0 and self.is_shared:
                self._charge(writer_of(growth, self._activity, self._read_activity()), growth)
            elif growth:  # Nobody knows whose files were removed, so each container gets the benefit of the doubt.
                self._charge(self._charges, growth)
            elif self.is_shared and note_activity:
                self._activity = self._read_activity()

    def _read_activity(self) -> dict[Meter, _Activity]:
        return {meter: meter.activity() for meter in self._charges}

    def _charge(self, meters: Collection[Meter], change: int) -> None:
        for meter in list(meters):
            meter.files[self._path] = self._charges[meter] = max(self._charges[meter] + change, 0)


def writer_of(growth: int, before: Mapping[Meter, _Activity], after: Mapping[Meter, _Activity]) -> list[Meter]:
    """The one container that must have caused the growth, if there is one."""
    busy = [meter for meter in after if after[meter][0] > before[meter][0] or _wrote(meter, before, after) > growth / 8]
    return busy if len(busy) == 1 and _wrote(busy[0], before, after) >= growth / 2 else []


def _wrote(meter: Meter, before: Mapping[Meter, _Activity], after: Mapping[Meter, _Activity]) -> int:
    return after[meter][1] - before[meter][1]
