"""The checks of `hpk doctor`, in the order of its report."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from typing import Any

from hpk.base.errors import HpkError
from hpk.commands.doctor import login, node
from hpk.commands.doctor.finding import FaultError, Finding
from hpk.commands.doctor.fix import Ask, Fixer, assignments, flags_as_changes
from hpk.commands.doctor.probe import SCRATCH, ProbeJob
from hpk.commands.doctor.report import make_report
from hpk.commands.doctor.requests import Requests
from hpk.commands.doctor.trial import Trial
from hpk.commands.home import Home
from hpk.commands.launch import ensure_tools, tools_for
from hpk.commands.progress import detail
from hpk.config.settings import Settings
from hpk.controlplane import host
from hpk.controlplane.folder import create
from hpk.controlplane.survey import ProbeResult
from hpk.model.flags import Flags
from hpk.podnet.modes import choice
from hpk.slurm.open import open_client
from hpk.state.files import write_atomically

_PROBE_MINUTES = 5


class Doctor:
    """With `ask`, it also finds and writes the settings that the site needs, and `flags` are among them."""

    def __init__(self, home: Home, settings: Settings, flags: Flags, timeout: int, ask: Ask | None = None) -> None:
        self._home, self._settings, self._timeout, self._ask = home, settings, timeout, ask
        self._flags, self._given = ({}, flags_as_changes(flags, settings)) if ask else (flags, {})
        self._slurm = open_client(settings.slurm, timeout=60)
        self._requests: Requests | None = None  # None without Slurm
        self._limits = login.own_limits()
        self._written: list[str] = []
        self._findings: list[Finding] = []

    def examine(self) -> Iterator[Finding]:
        """Also stores what the next `hpk up` needs to know: the network mode, and the address that nodes reach."""
        try:
            for finding in filter(None, self._checks()):
                self._findings.append(finding)
                yield finding
        except FaultError as error:
            self._findings.append(error.finding)
            yield error.finding

    def report(self) -> dict[str, Any]:
        tries = self._requests.log if self._requests else []
        written = [assignment.partition("=")[0] for assignment in self._written]
        facts = {"limits": self._limits, "test_only": tries, "written": written}
        return make_report(self._findings, self._settings, facts, os.environ)

    def _checks(self) -> Iterator[Finding | None]:
        home = self._home
        create(home.cluster)
        yield (at_home := login.check_home(home))
        yield login.check_limits(self._limits)
        try:
            ensure_tools(home)
        except HpkError as error:
            advice = "Set HPK_TOOLS to a folder that was installed on another machine."
            raise FaultError("Tools", str(error), advice) from error
        yield Finding("Tools", "ok", str(home.tools))
        yield from self._check_slurm()

        addresses = host.addresses(str(self._settings.cluster.address or ""))
        result, reached, scratch = self._probe_and_find_scratch(addresses)
        if scratch is not None:
            yield from self._write([f"runtime.scratch={scratch}"])
        on_node = [*node.check_node(result), node.check_users(result, self._settings)]
        yield from on_node
        yield from node.check_addresses(self._settings, addresses, reached)
        yield self._remember_network(result, reached)
        if all(finding.level != "fault" for finding in (at_home, *on_node)):
            yield self._check_pod(reached[0] if reached else "")

    def _check_slurm(self) -> Iterator[Finding | None]:
        if not (version := asyncio.run(self._slurm.version())).ok:
            advice = "Load Slurm's module, or use `hpk up --local`."
            rest = "Check slurm.rest_url and its token."
            yield Finding("Slurm", "fault", version.complaint, rest if self._settings.slurm.rest_url else advice)
            detail("Trying this host in the place of a compute node")
            return
        requests = self._requests = Requests(self._slurm, self._flags)
        names = " ".join(each.name + "*" * each.default for each in requests.site.partitions)
        text = version.out.strip().rpartition("\n")[2]
        if names:
            yield Finding("Slurm", "ok", f"{text}; partitions: {names}")
        else:
            requests.refusal(
                self._settings
            )  # This tells a Slurm that is away from one that keeps its partitions private.
            advice = "hpk cannot pick a partition for a pod, or cap its time. Use slurm.routes and slurm.time."
            yield Finding("Slurm", "limit", f"{text}; it does not show its partitions", advice)
        if self._ask:
            yield from self._write(assignments(Fixer(self._home, requests, self._ask).find(self._given)))
        yield requests.check_default_pod(self._settings)
        yield requests.check_gpu_pod(self._settings, fixed=bool(self._ask))
        yield requests.check_sharing(self._settings)
        if self._slurm.no_steps:
            yield Finding("Pools", "limit", self._slurm.no_steps, "Each pod gets a job of its own.")

    def _write(self, changes: Sequence[str]) -> Iterator[Finding]:
        if changes:
            self._settings = self._home.remember(changes)
            self._written += changes
        for change in changes:
            key, _, value = change.partition("=")
            is_private = key in ("slurm.flags", "slurm.routes")  # The user's own flags are in these.
            text = f"{key if is_private else change} in {self._home.config}"
            yield Finding("Written", "ok", text, output=value if is_private else "")

    def _probe_and_find_scratch(self, addresses: tuple[str, ...]) -> tuple[ProbeResult, list[str], str | None]:
        """The last is a new value for runtime.scratch, which a further probe job has tried."""
        own = str(self._home.root / "scratch")
        try:
            result, reached = self._probe(addresses, self._settings.runtime.scratch)
            if not self._ask or result.scratch.works:
                return result, reached, None
        except FaultError as error:
            if not self._ask or error.finding.topic != SCRATCH:
                raise
            result, _ = self._probe(addresses, own)  # From a folder that must be there, it can look for others.
        scratch = best.path if (best := node.best_scratch(result)) else own
        return *self._probe(addresses, scratch), scratch

    def _probe(self, addresses: tuple[str, ...], scratch: str) -> tuple[ProbeResult, list[str]]:
        home, runtime = self._home, self._settings.runtime.model_copy(update={"scratch": scratch})
        settings = self._settings.model_copy(update={"runtime": runtime})
        folders = (home.cluster.root, home.images_for(settings), settings.volumes.folder)
        flags = None
        if self._requests:
            flags = self._requests.flags(settings)
            flags.pop("signal", None)
            if "time" not in self._flags and not (
                str(flags["time"]).isdigit() and int(flags["time"] or 0) < _PROBE_MINUTES
            ):
                flags["time"] = str(_PROBE_MINUTES)  # A short job waits less.
        shared = list(dict.fromkeys(filter(None, folders)))
        tools = tools_for(home, settings.tools.programs)
        return ProbeJob(self._slurm, settings, tools, shared, addresses, flags, self._timeout).run()

    def _remember_network(self, result: ProbeResult, reached: Sequence[str]) -> Finding:
        folder, settings = self._home.cluster, self._settings
        choice.remember(folder, choice.Finding(result.node, result.network))
        if reached:
            write_atomically(folder.reachable, reached[0].encode())
        network = choice.choose(settings, folder)
        fast = network.mode == "overlay" and result.fast_path and settings.network.fast_path != "off"
        reason = f"node {result.node} has no user namespaces" if result.user_namespaces else network.reason
        return Finding("Network mode", "ok", f"{network.mode}{', with the fast path' if fast else ''} ({reason})")

    def _check_pod(self, address: str) -> Finding:
        result = Trial(
            self._home, self._settings, self._flags if self._requests else None, address, self._timeout
        ).run()
        text = f"ran {f'as job {result.job}' if self._requests else 'on this host'}, with an emptyDir"
        if result.has_dns:
            return Finding("Trial pod", "ok", f"{text}, a Secret and DNS")
        advice = "Pods cannot find Services by name. Check cluster.address, or use `hpk up --as-job`."
        return Finding("Trial pod", "limit", f"{text} and a Secret, but without DNS", advice)
