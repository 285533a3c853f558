"""Asks Slurm, with `sbatch --test-only`, whether it would take the flags that a pod would get."""

import asyncio
import re

from hpk.base.records import Json
from hpk.commands.doctor.finding import FaultError, Finding
from hpk.commands.doctor.report import public_flags
from hpk.commands.doctor.trial import NAME, default_pod
from hpk.config.settings import Settings
from hpk.core.request.job import JobRequest, job_request, timed_flags
from hpk.model.flags import Flags, join_flags
from hpk.model.site import Site
from hpk.slurm.client import Slurm
from hpk.slurm.replies import Reply

MAX_CALLS = 60
TOPIC = "Default pod"
_SMALLEST_NODE = 16  # CPUs, where Slurm does not tell the size of its nodes


class Requests:
    """Asks about the same flags only once, and at most MAX_CALLS times in all."""

    def __init__(self, slurm: Slurm, flags: Flags) -> None:
        self.slurm, self._flags = slurm, flags
        self.site = asyncio.run(slurm.site()) or Site()
        self.log: list[Json] = []
        self._replies: dict[str, Reply] = {}

    def request(self, settings: Settings, gpus: int = 0) -> JobRequest:
        return job_request(default_pod(self._flags, gpus), {}, settings, self.site)

    def flags(self, settings: Settings, gpus: int = 0) -> Flags:
        return timed_flags(self.request(settings, gpus), self.site)

    def refusal(self, settings: Settings, gpus: int = 0) -> str:
        """Slurm's words, or nothing if it would take the pod. Raises FaultError if Slurm cannot say now."""
        reply = self._reply(self.flags(settings, gpus))
        if reply.kind == "doubt":
            raise FaultError("Slurm", f"it does not answer: {reply.text}", "Try later, or ask the site.")
        # A site closes an account by allowing it no jobs. With jobs in the queue, the limit may be a true one.
        if reply.kind == "full" and self._has_jobs():
            raise FaultError("Slurm", f"it takes no more jobs now: {reply.text}", "Try again when some have ended.")
        return "" if reply.kind == "accepted" or "test-only" in reply.text else reply.text

    def gpu_refusal(self, settings: Settings) -> str:
        """Slurm may take flags that no node can meet, or that get no GPU. hpk's own view of the nodes tells then."""
        return self.refusal(settings, 1) or (self.request(settings, 1).misfit if self.may_have_gpus else "")

    def gives_whole_nodes(self, settings: Settings) -> bool:
        """A filter may do that too, which shows only in the number of CPUs that Slurm would give."""
        flags = self.flags(settings)
        partitions = self.site.chosen(flags.get("partition"))
        if partitions and all(each.whole_nodes for each in partitions):
            return True
        given = re.search(r"using (\d+) processors", self._reply(flags).text)
        node = min((kind.cpus for each in partitions for kind in each.kinds), default=_SMALLEST_NODE)
        return bool(given and int(given[1]) >= node > 2 * int(flags.get("cpus-per-task") or 1))

    @property
    def may_have_gpus(self) -> bool:
        """Some sites tell Slurm nothing of their GPUs, and only name a partition after them."""
        return bool(self.site.gpus) or any("gpu" in each.name.lower() for each in self.site.partitions)

    def check_default_pod(self, settings: Settings) -> Finding:
        """Raises FaultError if it would be refused."""
        flags = public_flags(self.flags(settings))
        if refusal := self.refusal(settings):
            advice = "Run `hpk doctor --fix`. The site may want slurm.account, slurm.partition or slurm.qos to be set."
            raise FaultError(TOPIC, f"Slurm refuses {flags}: {refusal}", advice)
        return Finding(TOPIC, "ok", flags)

    def check_sharing(self, settings: Settings) -> Finding | None:
        if not self.gives_whole_nodes(settings):
            return None
        names = ", ".join(each.name for each in self.site.chosen(self.flags(settings).get("partition")))
        text = f"{f'partition {names}' if names else 'the default partition'} gives whole nodes"
        advice = "Each job is charged for a node. Pods with equal flags share one, unless pools.pack is off."
        return Finding("Whole nodes", "limit", text, advice)

    def check_gpu_pod(self, settings: Settings, *, fixed: bool) -> Finding | None:
        if not self.may_have_gpus:
            return None
        flags = public_flags(self.flags(settings, 1))
        if refusal := self.gpu_refusal(settings):
            advice = "Give GPU pods the site's flags with slurm.routes." if fixed else "Run `hpk doctor --fix`."
            return Finding("GPU pod", "limit", f"Slurm refuses {flags}: {refusal}", advice)
        return Finding("GPU pod", "ok", flags)

    def _reply(self, flags: Flags) -> Reply:
        key = join_flags(flags)
        if key not in self._replies:
            if len(self._replies) >= MAX_CALLS:
                raise FaultError(TOPIC, f"{MAX_CALLS} tries did not settle it", "Send `hpk doctor --json` to the site.")
            reply = self._replies[key] = asyncio.run(self.slurm.dry_run(flags | {"job-name": NAME}))
            self.log.append({"flags": public_flags(flags), "result": reply.kind, "answer": reply.text})
        return self._replies[key]

    def _has_jobs(self) -> bool:
        rows = asyncio.run(self.slurm.queue(lambda _: ""))
        return not isinstance(rows, list) or any(not row.over for row in rows)
