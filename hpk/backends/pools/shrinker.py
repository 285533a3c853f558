"""Gives back a packed pool that has stayed mostly empty, by asking its pods to continue elsewhere.

Slurm cannot take CPUs back from a job, and a few pods that never end would otherwise hold a large pool to its limit.
The pods move as they do at a time limit, so their containers restart. That is why it waits for pools.idle first.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace

from hpk.backends.ledger import Entry, Ledger
from hpk.backends.pools.manager import ManagedPool
from hpk.backends.pools.pool import Pool
from hpk.base.tasks import now
from hpk.config.settings import Settings
from hpk.core.request import sizes
from hpk.core.request.job import JobRequest
from hpk.core.request.pool_sizes import PlannedPool, Size, deal, sized_flags
from hpk.model.site import Site
from hpk.slurm.allocation import left_of

_CHECK_EVERY = 5.0


def ask_to_move(ledger: Ledger, pool: Pool) -> None:
    for entry in list(ledger.booked.get(pool.key, {}).values()):
        if entry.record.alive:
            ledger.update(entry, replace(entry.record, job=replace(entry.record.job, move=True)))


class Shrinker:
    def __init__(self, settings: Settings, ledger: Ledger, site: Callable[[], Site]) -> None:
        self._settings, self._ledger, self._site = settings, ledger, site
        self._movable: dict[str, JobRequest] = {}  # by key. The ledger drops the request of a pod that runs.
        self._spare_since: dict[str, float] = {}  # by the pool's key
        self._check_at = 0.0

    def note(self, entry: Entry, request: JobRequest) -> None:
        if request.packing and request.continues and not request.packing.has_affinity:
            self._movable[entry.key] = request

    def is_emptying(self, pool: ManagedPool) -> bool:
        return any(entry.record.job.move for entry in self._entries(pool))

    def tend(self, pools: list[ManagedPool]) -> None:
        """Of each group, one pool at a time is emptied."""
        if now() < self._check_at:
            return
        self._check_at = now() + _CHECK_EVERY
        self._movable = {key: request for key, request in self._movable.items() if key in self._ledger.entries}
        groups: dict[str, list[ManagedPool]] = {}
        for pool in pools:
            if pool.open and pool.allocation and self._entries(pool):
                groups.setdefault(pool.spec.group, []).append(pool)
        spare = [pool for pool in map(self._spare_pool, groups.values()) if pool]
        self._spare_since = {pool.key: self._spare_since.get(pool.key, now()) for pool in spare}
        for pool in spare:
            if now() >= self._spare_since[pool.key] + self._settings.pools.idle:
                ask_to_move(self._ledger, pool)

    def _entries(self, pool: ManagedPool) -> list[Entry]:
        return list(self._ledger.booked.get(pool.key, {}).values())

    def _spare_pool(self, pools: list[ManagedPool]) -> ManagedPool | None:
        if any(map(self.is_emptying, pools)):
            return None
        # Near its limit a pool is about to be renewed anyway, at the right size.
        soon = time.time() + 2 * self._settings.pods.successor_lead
        lasting = [pool for pool in pools if pool.allocation and (pool.allocation.ends_at or soon) >= soon]
        lasting.sort(key=lambda pool: len(self._entries(pool)))
        return next((pool for pool in lasting[:3] if self._is_spare(pool, lasting)), None)

    def _is_spare(self, pool: ManagedPool, pools: list[ManagedPool]) -> bool:
        """Whether its pods would fit the other pools, with at most one new one that is clearly smaller."""
        site, slurm, entries = self._site(), self._settings.slurm, self._entries(pool)
        if not all(entry.key in self._movable and entry.record.job.id for entry in entries):
            return False
        planned = [self._room_in(other) for other in pools if other is not pool]
        for entry in entries:
            deal(planned, self._movable[entry.key], 1, site, slurm)
        held = sizes.share_of(pool.spec.flags, 1, 1)
        new = [sizes.share_of(sized_flags(each, site, slurm), 1, 1) for each in planned[len(pools) - 1 :]]
        if len(new) == 1 and held.memory:  # A whole node cannot be smaller.
            return new[0].cpus < held.cpus or 2 * new[0].memory <= held.memory
        return not new

    def _room_in(self, pool: ManagedPool) -> PlannedPool:
        assert pool.allocation
        booked = (booking for entry in self._entries(pool) for booking in entry.record.bookings)
        free = left_of(pool.allocation.nodes, booked)[0]
        return PlannedPool({"nodelist": free.node}, Size(free.millicores, free.memory, len(free.gpus)), math.inf)
