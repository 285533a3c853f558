"""Follows the steps that no runner has started: those of an earlier release, whose srun ran on the login node.

A step goes on when that srun is lost, so its end is found by a census of the processes on its pool's nodes. Slurm's
list of steps is never asked for, since it is empty where the step manager is on.
"""

import asyncio
from collections.abc import Mapping
from typing import Literal

from hpk.backends.ledger import Entry
from hpk.backends.pacing import Polling
from hpk.backends.pools.pool import Pool
from hpk.backends.processes import script_runners
from hpk.base.tasks import now
from hpk.base.threads import in_thread
from hpk.config.settings import SlurmSettings
from hpk.model.runner import FORKED
from hpk.slurm import srun
from hpk.slurm.client import Slurm
from hpk.slurm.replies import Row
from hpk.state.layout import ClusterFolder

_SHOWS_WITHIN = 20.0  # seconds for a step to take the lock
_POLLS_AT_ONCE = 8


class Census:
    def __init__(self, folder: ClusterFolder, settings: SlurmSettings, slurm: Slurm, pools: Mapping[str, Pool]) -> None:
        self.polling = Polling(slowest=120)
        # By key, the steps that have not shown themselves in time, and those that are certainly over.
        self.found: dict[str, Literal["unseen", "over"]] = {}
        self._folder, self._settings, self._slurm, self._pools = folder, settings, slurm, pools

    async def take(self, entries: list[Entry]) -> None:
        began = now()
        self.polling.begin(began)
        attended = set((await in_thread(script_runners, self._folder)).values())
        by_job: dict[str, dict[str, Entry]] = {}
        for entry in (entry for entry in entries if entry.key not in attended and _is_followed(entry)):
            if not (step := entry.record.job.id):
                if began > entry.submitted + _SHOWS_WITHIN:
                    self.found[entry.key] = "unseen"
            elif not entry.record.job.suspended:
                by_job.setdefault(step.partition(".")[0], {})[step] = entry
        turns = asyncio.Semaphore(_POLLS_AT_ONCE)
        await asyncio.gather(*(self._count(job_id, steps, turns) for job_id, steps in by_job.items()))
        self.polling.end(now(), len(entries), idle=False)

    async def _count(self, job_id: str, steps: dict[str, Entry], turns: asyncio.Semaphore) -> None:
        """A step is over only if every node of its job has answered without it, or if the job itself is over."""
        held = next(
            (each for pool in self._pools.values() if (each := pool.allocation) and each.job_id == job_id), None
        )
        async with turns:
            if held:
                nodes = len(held.nodes)
                shape = [f"--nodes={nodes}", f"--ntasks={nodes}", *srun.everywhere(self._settings)]
                result = await self._slurm.call(["srun", f"--jobid={job_id}", *shape, "bash", "-c", srun.CENSUS])
                live = srun.read_census(result, nodes)
            else:
                row = await self._slurm.job(job_id)
                live = set() if isinstance(row, Row) and row.over else None
        for step, entry in steps.items():
            # A forked pod whose record was damaged comes this way too. It bears no mark, so only its job can tell.
            if live is not None and step not in live and _is_followed(entry) and not (held and FORKED in step):
                self.found[entry.key] = "over"


def _is_followed(entry: Entry) -> bool:
    return entry.record.alive and not entry.forgotten and not entry.record.ticket
