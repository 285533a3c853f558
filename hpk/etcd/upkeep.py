"""Makes backups of a running etcd, and keeps it small. `hpk status` says what was done, and what failed."""

import asyncio
import contextlib
import ctypes
import logging
import math
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from hpk.base.backoff import Backoff
from hpk.base.libc import LIBC
from hpk.base.threads import in_thread
from hpk.base.units import format_size
from hpk.config.cluster import ClusterInfo
from hpk.core.upkeep import SLACK, SNAPSHOT_COUNT, EtcdStatus, history_has_grown, is_hollow, log_is_heavy
from hpk.etcd import backups, store
from hpk.etcd.client import Etcd
from hpk.state import notices
from hpk.state.layout import ClusterFolder

log = logging.getLogger(__name__)

ROUND = 10  # seconds
_REMEMBERED = 5000  # changes that etcd always keeps in memory; it has no flag for this
_RESERVED = 2 << 20
_SAID_FOR = 3600
_SIZE, _BACKUP = "etcd-size", "etcd-backup"  # topics of notices
_KEEP_SIZE = 1


async def run(folder: ClusterFolder, info: ClusterInfo) -> None:
    upkeep = Upkeep(folder, info, Etcd(info.sockets))
    interval = info.settings.cluster.backup_interval
    await asyncio.sleep(2)  # `hpk up` has better use for the first moments.
    await asyncio.gather(_repeat(upkeep.shrink, ROUND), _repeat(upkeep.back_up, min(interval or ROUND, ROUND)))


async def _repeat(work: Callable[[], None], pause: float) -> None:
    backoff = Backoff(pause, 300)
    while True:
        try:
            await in_thread(work)
            backoff.reset()
        except OSError as error:
            log.warning("%s: %s", work.__name__, error)
        await asyncio.sleep(backoff.next())


class Upkeep:
    """Its methods block, and raise OSError."""

    def __init__(self, folder: ClusterFolder, info: ClusterInfo, etcd: Etcd) -> None:
        self._folder, self._info, self._etcd = folder, info, etcd
        self._lasting = info.backend != "allocation"  # A temporary cluster ends with its job.
        self._floor = 0
        self._marked: EtcdStatus | None = None  # what the next round compacts to, when watchers have caught up
        self._calm = 0
        self._changes_then = 0  # when etcd was last seen small
        self._withdraw_at = 0.0
        self._backup_at: float | None = None
        self._lost = False

    def back_up(self) -> None:
        if not self._lasting:
            return
        folder, settings = self._folder, self._info.settings.cluster
        interval = settings.backup_interval if settings.backups and settings.backup_interval else math.inf
        if self._backup_at is None:
            newest = backups.kept(folder)[:1]
            self._backup_at = (min(newest[0].stat().st_mtime, time.time()) if newest else 0) + interval
            notices.withdraw(folder, _BACKUP)
        lost, wanted = not store.is_present(folder.etcd), folder.backup_wanted.exists()
        if not (wanted or (lost and not self._lost) or time.time() >= self._backup_at):
            return
        try:
            backups.from_running(self._etcd, self._info.id, backups.new_path(folder))
        except OSError as error:
            notices.post(folder, _BACKUP, f"The latest backup of the cluster's objects failed: {error}")
            raise
        self._backup_at, self._lost = time.time() + interval, lost
        folder.backup_wanted.unlink(missing_ok=True)
        notices.withdraw(folder, _BACKUP)
        if settings.backups:
            backups.prune(folder, settings.backups)
        if lost:
            text = f"etcd's files in {folder.etcd} are gone. hpk has made a backup from its memory; run `hpk restore`."
            notices.post(folder, _BACKUP, text)

    def shrink(self) -> None:
        self._reserve_room()
        status, marked = self._etcd.status(), self._marked
        self._floor, self._marked = min(self._floor, status.used), None
        if status.full:
            self._relieve(status)
        elif marked:
            self._etcd.compact(marked.revision)
            # In one round the writing may just make up for the last compaction, so it takes two calm ones to stop.
            self._calm = self._calm + 1 if abs(status.used - marked.used) < SLACK // 4 else 0
            self._marked = status if self._calm < 2 else None
            self._floor = self._etcd.status().used
        elif history_has_grown(status, self._floor):
            self._marked, self._calm = status, 0
        elif is_hollow(status):
            sizes = self._defragment(status)
            self._say(f"etcd had grown, so hpk compacted and defragmented it {sizes}.")
            self._forget_changes(status)
        else:
            if status.size < self._floor + SLACK:
                self._changes_then = status.changes
            if time.time() >= self._withdraw_at:
                notices.withdraw(self._folder, _SIZE)
                self._withdraw_at = math.inf

    def _relieve(self, status: EtcdStatus) -> None:
        self._say(f"etcd is full, at {format_size(status.size)}, and refuses all changes. hpk is making room.")
        self._etcd.compact(status.revision)
        sizes = self._defragment(self._etcd.status())
        self._etcd.clear_alarm()
        self._floor = self._etcd.status().used
        text = f"etcd was full and refused changes. hpk compacted and defragmented it {sizes}, and cleared its alarm."
        if self._floor > max(0.9 * status.size, SLACK):
            text += (
                " The objects themselves fill it, so delete large ones. If that is refused, "
                "`hpk down --keep-running` and `hpk up` give it room for that."
            )
        self._say(text)
        self._forget_changes(status)

    def _defragment(self, status: EtcdStatus) -> str:
        """etcd writes a new file, and dies if there is no room for it."""
        if shutil.disk_usage(self._folder.etcd if self._lasting else self._info.sockets).free < status.used + SLACK:
            self._say(f"etcd takes {format_size(status.size)}, and needs {format_size(status.used)} free to shrink.")
            raise OSError("no room to defragment etcd")
        self._etcd.defragment()
        return f"from {format_size(status.size)} to {format_size(self._etcd.status().size)}"

    def _forget_changes(self, before: EtcdStatus) -> None:
        """Push large changes out of etcd's memory and its log, with empty ones. A quiet cluster would take hours."""
        if log_is_heavy(before.size - self._etcd.status().size, before.changes - self._changes_then):
            # Changes that come together share one write to the disk.
            with contextlib.suppress(RuntimeError), ThreadPoolExecutor(4) as pool:  # There may be no task to spare.
                for _ in range((_REMEMBERED + SNAPSHOT_COUNT) // 100 + 1):
                    list(pool.map(lambda _: self._etcd.alarms(), range(100)))

    def _reserve_room(self) -> None:
        """etcd dies when it cannot write its log. This lets it go on for a while on a disk that has filled up."""
        for path in sorted((self._folder.etcd / store.LOG).glob("*.wal"))[-1:]:
            with contextlib.suppress(OSError), path.open("r+b") as file:
                LIBC.fallocate(file.fileno(), _KEEP_SIZE, ctypes.c_long(file.seek(0, 2)), ctypes.c_long(_RESERVED))

    def _say(self, text: str) -> None:
        log.info("%s", text)
        self._withdraw_at = time.time() + _SAID_FOR
        notices.post(self._folder, _SIZE, f"{time.strftime('%H:%M')}: {text}")
