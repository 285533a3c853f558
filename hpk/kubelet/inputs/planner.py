"""Gathers what a pod's plan and its job's request are made from, and has hpk.core make them."""

import functools
import getpass
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from hpk.base.backoff import Backoff
from hpk.base.records import Json
from hpk.core.facts import Planned
from hpk.core.podspec.fabric import fabric_choice, with_fabric
from hpk.core.podspec.host_image import Account, host_images, host_warnings, uses_host_image
from hpk.core.podspec.ownership import wants_many_users
from hpk.core.podspec.pod import barred_as_root, can_begin, plan_pod, with_gpus
from hpk.core.podspec.sources import (
    BlockedError,
    Sources,
    claim_name,
    digest,
    main_container,
    mounted_volumes,
    references,
)
from hpk.core.podspec.support import check_supported, support_warnings
from hpk.core.request import resize
from hpk.core.request.admission import admit
from hpk.core.request.affinity import Hosts, NoNodeError
from hpk.core.request.gangs import INCOMPLETE
from hpk.core.request.job import JobRequest, NodeFacts, job_request
from hpk.core.request.parallel import parallel_for
from hpk.core.request.selectors import compute_nodes, node_terms, posted_compute_nodes, select
from hpk.core.request.time_limits import CONTINUE, most_jobs
from hpk.core.terms import time_limit
from hpk.images.store import ImageStore
from hpk.kube.api import ApiError, path_of
from hpk.kubelet.dependencies import Dependencies
from hpk.kubelet.inputs import triggers
from hpk.kubelet.inputs.deadlines import JobDeadlines
from hpk.kubelet.inputs.groups import Groups, NoPodGroupError
from hpk.kubelet.inputs.host_paths import check_host_paths
from hpk.kubelet.inputs.lifetime import Lifetime
from hpk.kubelet.inputs.neighbours import Neighbours
from hpk.kubelet.inputs.objects import Objects
from hpk.kubelet.inputs.pulls import PULLING, Pulls
from hpk.kubelet.inputs.purged import PurgeWatch
from hpk.kubelet.inputs.tokens import Tokens
from hpk.kubelet.network.cluster import ClusterNetwork
from hpk.model.cause import Cause, RefusedError
from hpk.model.network import NetworkPlan
from hpk.model.plan import HOST_IMAGE, Parallel, Plan, Share
from hpk.model.report import Report

REFUSAL_RETRY = 60  # An address may become free, or the site may change, and no trigger says so.
_ONE_USER = Cause("OneUser", "this pod has one user: many cannot be had with ranks, or in network.mode cni")
_HOST_USER = Cause("OneUser", f"this pod has one user: many cannot be had with {HOST_IMAGE}")
RESIZE_RETRY = 5  # for room in a pool
_MakeRequest = Callable[[Hosts], JobRequest]


@dataclass(slots=True)
class _Gathered:
    """What is kept for one pod from one planning to the next."""

    pulls: Pulls
    tokens: Tokens
    claims: dict[str, tuple[Json, Json | None]] = field(default_factory=dict)
    request: JobRequest | None = None
    make_request: _MakeRequest | None = None
    unchecked: bool = False  # no scheduler has bound the pod, and the kubelet has yet to admit it
    missing_secrets: list[str] = field(default_factory=list)  # pull secrets, as an Event has named them
    routed: str = ""  # what an Event has said of its partition
    backoff: Backoff = field(default_factory=lambda: Backoff(0.5, 15))


class Planner:
    def __init__(self, deps: Dependencies, images: ImageStore, network: ClusterNetwork) -> None:
        self._deps, self._images, self._network = deps, images, network
        self._objects, self._groups = Objects(deps), Groups(deps)
        self._neighbours = Neighbours(deps, self._groups.mates)
        self._deadlines, self._lifetime = JobDeadlines(deps.api), Lifetime(deps)
        self._home = Path.home()
        self._gathered: dict[str, _Gathered] = {}
        self._services: dict[str, dict[str, Json]] = {}  # by namespace and name
        self._purges = PurgeWatch(deps, lambda: {uid: each.pulls for uid, each in self._gathered.items()})

    async def start(self) -> None:
        self._deps.informer("services").listen(self._on_service)
        triggers.watch(self._deps)
        self._neighbours.start()
        self._groups.start()
        self._deps.spawn(self._purges.run())
        await self._lifetime.start()
        await self._network.start()
        for watched in triggers.WATCHED:
            await self._deps.informer(watched.resource).synced.wait()

    async def plan(self, pod: Json, previous: Plan | None, *, submitted: bool) -> Planned:
        """Once the job is `submitted`, its shape and its network are settled, and the pod is no longer refused."""
        if not any(each["type"] == "PodScheduled" for each in pod.get("status", {}).get("conditions", ())):
            self._gathered_for(pod["metadata"]["uid"]).unchecked = True
        namespace = self._deps.informer("namespaces").get("", pod["metadata"]["namespace"])
        # Word of a new Namespace can come after word of its first pod. Its annotations may name the account to charge.
        if not submitted and (namespace is None or "deletionTimestamp" in namespace["metadata"]):
            return Planned()
        defaults = namespace["metadata"].get("annotations", {}) if namespace else {}
        try:
            if not (submitted and previous) or (granted := resize.as_granted(pod, previous)) is pod:
                return await self._plan(pod, defaults, previous, submitted)
            return await self._plan_resized(pod, granted, defaults, previous)
        except RefusedError as refusal:
            return Planned(refusal=refusal.cause, retry_at=time.time() + REFUSAL_RETRY)
        except NoNodeError as error:
            return Planned(problem=Cause("FailedScheduling", str(error)), retry_at=time.time() + REFUSAL_RETRY)

    def observe(self, uid: str, report: Report) -> None:
        self._network.observe(uid, report)
        self._purges.observe(report)

    def successor_request(self, pod: Json, present: JobRequest) -> JobRequest:
        """A request as for a new pod, to be submitted before anything is awaited. Raises NoNodeError."""
        make_request = self._gathered_for(pod["metadata"]["uid"]).make_request
        request = self._among_neighbours(pod, None, make_request) if make_request else present
        return replace(request, group=present.group, gang=present.gang)

    def vacate(self, uid: str) -> None:
        """The pod's job is over, but it will have another."""
        self._neighbours.release(uid)
        self._network.vacate(uid)

    def release(self, uid: str) -> None:
        """The pod is over. It may have an address from an earlier kubelet, without having been planned by this one."""
        if gathered := self._gathered.pop(uid, None):
            gathered.pulls.cancel()
        self._objects.release(uid)
        self._neighbours.release(uid)
        self._network.release(uid)

    def image_files(self) -> set[str]:
        """Those that have been found or pulled for pods that are not over."""
        return {path for gathered in self._gathered.values() for path in gathered.pulls.files()}

    async def _plan_resized(self, pod: Json, granted: Json, defaults: dict[str, str], previous: Plan) -> Planned:
        """A pod that cannot have its new resources is planned with those that it was `granted`."""
        uid, deps = pod["metadata"]["uid"], self._deps
        try:
            if previous.parallel:
                raise RefusedError(resize.INFEASIBLE, "The ranks of a parallel pod cannot be resized")
            if deps.backend.is_booked(key := deps.known[uid].key):
                request = job_request(pod, defaults, deps.info.settings, deps.backend.site)
                deps.backend.rebook(key, request)
                self._gathered_for(uid).request, previous = request, replace(previous, share=resize.share_of(request))
            else:
                resize.check_fits(pod, granted, previous.share)
        except (RefusedError, NoNodeError) as error:
            deferred = isinstance(error, RefusedError) and error.cause.reason == resize.DEFERRED
            cause = Cause(resize.DEFERRED if deferred else resize.INFEASIBLE, str(error))
            planned = await self._plan(granted, defaults, previous, True)
            warnings = (*planned.warnings, Cause(f"Resize{cause.reason}", cause.message))
            retry_at = min(planned.retry_at, time.time() + RESIZE_RETRY if deferred else math.inf)
            return replace(planned, resize=cause, warnings=warnings, retry_at=retry_at)
        return await self._plan(pod, defaults, previous, True)

    async def _admit(self, pod: Json) -> None:
        """Raises RefusedError, or NoNodeError while the labels that the pod selects are not known."""
        info, site = self._deps.info, self._deps.backend.site
        node = await self._deps.api.get(path_of("nodes", name=info.settings.node.name))
        terms, nodes = node_terms(pod["spec"]), compute_nodes(site, info.settings)
        if any(terms) and (not node or (info.backend == "slurm" and not site.partitions)):
            about = node["metadata"] if node else {}
            # Some sites never list their partitions, and the Node's own labels may be all that the pod asks for.
            if not node or select(terms, nodes, about["name"], about.get("labels", {})):
                raise NoNodeError("waiting for Slurm to list the compute nodes that the pod selects")
        if node:
            admit(pod, node, nodes)

    async def _plan(self, pod: Json, defaults: dict[str, str], previous: Plan | None, submitted: bool) -> Planned:
        info, gathered = self._deps.info, self._gathered_for(pod["metadata"]["uid"])
        settled = previous if submitted else None
        if not settled:
            check_supported(pod, joined=info.joined)
        if gathered.unchecked and not submitted:
            await self._admit(pod)
        gathered.unchecked = False
        labels = None if submitted else await self._node_labels(pod)
        sized = await self._deadlines.applied_to(pod)

        def make_request(hosts: Hosts) -> JobRequest:
            return job_request(sized, defaults, info.settings, self._deps.backend.site, NodeFacts(labels, hosts))

        def for_template(future: Json) -> JobRequest:
            return job_request(future, defaults, info.settings, self._deps.backend.site)

        if not (submitted and gathered.request):
            gathered.request = self._job_request(pod, make_request, submitted)
        gathered.make_request = make_request
        try:
            request = await self._groups.with_gang(pod, gathered.request, for_template, submitted=submitted)
        except NoPodGroupError as error:
            return Planned(problem=Cause(INCOMPLETE, str(error)), retry_at=time.time() + gathered.backoff.next())
        parallel = settled.parallel if settled else parallel_for(pod, request)
        network = self._network_plan(pod, parallel, settled)
        many_users = settled.many_users if settled else wants_many_users(pod, defaults, info.settings.runtime.users)
        fabric, warnings = fabric_choice(request.annotations), request.warnings
        if many_users and (parallel or network.mode == "cni"):
            many_users, warnings = False, (*warnings, _ONE_USER)
        if uses_host_image(pod):
            warnings += tuple(host_warnings(pod, self._account))
            if many_users and not settled:
                many_users, warnings = False, (*warnings, _HOST_USER)
        warnings += tuple(
            support_warnings(pod, joined=info.joined, local=info.backend == "local", many_users=many_users)
        )
        share = Share() if info.backend == "local" else resize.share_of(request)
        share = settled.share if settled and resize.has_sizes(settled) else share

        def make_plan() -> Plan:
            plan, logs = plan_pod(pod, sources, previous), info.settings.pods
            plan = replace(plan, network=network, parallel=parallel, share=share, tools=str(info.tools))
            plan = replace(plan, log_size=logs.log_size, log_files=logs.log_files)
            plan = self._with_time_limits(plan, pod, defaults, request, settled)
            gpus = 0 if request.resources.gpu_limits else request.resources.gpus
            plan = with_gpus(plan, main_container(pod), gpus) if gpus else plan
            return with_fabric(plan, pod, fabric, for_gpus=info.settings.runtime.gpu_fabric)

        try:
            sources = await self._sources(pod, gathered, previous, request, network, many_users=many_users)
            sources = self._with_host_images(pod, replace(sources, home=str(self._home)), parallel)
            plan = make_plan()
            if not submitted:
                await check_host_paths(plan.volumes, (self._home, self._deps.folder.root.parent, info.volumes))
        except (BlockedError, ApiError) as error:
            if not submitted:
                gathered.claims = {}  # One of them may be the cause, and be replaced.
            retry_at = time.time() + gathered.backoff.next()
            return Planned(problem=Cause("FailedMount", str(error)), warnings=warnings, retry_at=retry_at)
        gathered.backoff.reset()
        blocked = {container.name: container.blocked for container in plan.containers if container.blocked}
        ready = can_begin(plan) and PULLING not in blocked.values()
        if ready and not submitted and (root := barred_as_root(plan)):
            ready, blocked = False, blocked | {plan.containers[0].name: root}
        if ready and not submitted:
            warnings += self._lifetime.warning(request.time if request.continues else plan.time_limit or request.time)
        retry_at = min(gathered.pulls.retry_at or math.inf, gathered.tokens.renew_at or math.inf)
        if not submitted and (ready or self._deps.known[pod["metadata"]["uid"]].job):
            try:
                gathered.request = self._among_neighbours(pod, gathered.request, make_request)
                request = replace(gathered.request, group=request.group, gang=request.gang)
            except NoNodeError as error:
                self._neighbours.hold(
                    pod["metadata"]["uid"], functools.partial(self._has_news, pod, make_request, str(error))
                )
                return Planned(problem=Cause("FailedScheduling", str(error)), warnings=warnings, retry_at=retry_at)
            self._neighbours.admit(pod["metadata"]["uid"], request)
            if request.routed not in ("", gathered.routed):
                self._deps.events.emit(pod, "Routed", request.routed)
            gathered.routed = request.routed
        return Planned(
            request,
            (lambda: plan) if previous else make_plan,  # A pod that has a plan already holds that much memory.
            ready=ready,
            blocked=blocked,
            warnings=warnings,
            retry_at=retry_at,
            inputs=digest(pod, sources),
        )

    @functools.cached_property
    def _account(self) -> Account:
        return Account(getpass.getuser(), os.getuid(), os.getgid(), str(self._home))

    def _with_host_images(self, pod: Json, sources: Sources, parallel: Parallel | None) -> Sources:
        if not uses_host_image(pod):
            return sources
        namespace = self._deps.informer("namespaces").get("", pod["metadata"]["namespace"]) or {}
        labels, ranks = namespace.get("metadata", {}).get("labels", {}), parallel.container if parallel else ""
        images = host_images(pod, self._account, labels, ranks=ranks, many_users=sources.many_users)
        return replace(sources, images={**sources.images, **images})

    def _with_time_limits(
        self, plan: Plan, pod: Json, defaults: dict[str, str], request: JobRequest, settled: Plan | None
    ) -> Plan:
        """The annotation is read anew each time, so that it can be given to a pod that runs."""
        info = self._deps.info
        try:
            jobs = most_jobs(pod, (defaults | pod["metadata"].get("annotations", {})).get(CONTINUE, ""))
        except RefusedError:
            jobs = settled.most_jobs if settled else 1
        has_jobs = info.backend == "slurm"  # A cluster inside a job ends with that job.
        limit = settled.time_limit if settled else time_limit(request, self._deps.backend.site) if has_jobs else 0
        return replace(
            plan,
            most_jobs=jobs if has_jobs else 1,
            gang=request.group if request.group.startswith("gang.") else "",
            time_limit=limit,
            tells_end=jobs > 1 or "time" in request.own_flags or request.deadline is not None,
            release_after=0 if info.backend == "local" else info.settings.pods.release_after,
        )

    def _gathered_for(self, uid: str) -> _Gathered:
        if uid not in self._gathered:
            pulls = Pulls(self._images, self._deps.events, lambda: triggers.inputs_changed(self._deps, [uid]))
            self._gathered[uid] = _Gathered(pulls, Tokens(self._deps.api))
        return self._gathered[uid]

    async def _node_labels(self, pod: Json) -> dict[str, str] | None:
        """The scheduler has checked them, so they matter only to tell which of several terms are met.

        Raises NoNodeError if it bound the pod to compute nodes that this kubelet has not heard of yet.
        """
        terms, name = node_terms(pod["spec"]), self._deps.info.settings.node.name
        is_early = any(terms) and self._deps.info.backend == "slurm" and not self._deps.backend.site.partitions
        node = await self._deps.api.get(path_of("nodes", name=name)) if len(terms) > 1 or is_early else None
        if node and is_early and select(terms, posted_compute_nodes(node), name, None):
            raise NoNodeError("waiting for Slurm to list the compute nodes that the pod selects")
        return node["metadata"].get("labels") if node else None

    def _among_neighbours(self, pod: Json, request: JobRequest | None, make_request: _MakeRequest) -> JobRequest:
        """The request, kept to the nodes that pod affinity leaves. Raises NoNodeError."""
        hosts = self._neighbours.hosts(pod)
        try:
            return request if request and hosts == Hosts() else make_request(hosts)
        except RefusedError as error:  # The pod is sound, and the other pods may yet move.
            raise NoNodeError(f"the compute nodes that match the pod's affinity rules will not do: {error}") from None

    def _has_news(self, pod: Json, make_request: _MakeRequest, said: str) -> bool:
        try:
            self._among_neighbours(pod, None, make_request)
        except NoNodeError as error:
            return str(error) != said
        return True

    def _job_request(self, pod: Json, make_request: _MakeRequest, submitted: bool) -> JobRequest:
        try:
            return make_request(Hosts())
        except RefusedError:
            if submitted:
                return JobRequest(pod["metadata"]["name"])
            raise

    def _network_plan(self, pod: Json, parallel: Parallel | None, settled: Plan | None) -> NetworkPlan:
        if parallel and parallel.host_network:
            policy = pod["spec"].get("dnsPolicy", "ClusterFirst").replace("WithHostNet", "")
            policy += "WithHostNet" if policy == "ClusterFirst" else ""
            pod = pod | {"spec": pod["spec"] | {"hostNetwork": True, "dnsPolicy": policy}}
        nodes = parallel.nodes if parallel and parallel.pod_network else 1
        try:
            return self._network.plan_for(pod, settled.network if settled else None, nodes)
        except RefusedError:
            if settled:
                return settled.network
            raise

    async def _sources(
        self,
        pod: Json,
        gathered: _Gathered,
        previous: Plan | None,
        request: JobRequest,
        network: NetworkPlan,
        *,
        many_users: bool,
    ) -> Sources:
        namespace = pod["metadata"]["namespace"]
        objects = await self._objects.fetch(pod["metadata"]["uid"], namespace, references(pod))
        names = [secret.get("name", "") for secret in pod["spec"].get("imagePullSecrets", ())]
        missing = [name for name in names if name and ("secrets", name) not in objects]
        if missing and missing != gathered.missing_secrets:
            message = f"Unable to retrieve some image pull secrets ({', '.join(missing)})"
            message += "; attempting to pull the image may not succeed."
            self._deps.events.emit(pod, "FailedToRetrieveImagePullSecret", message, warning=True)
        gathered.missing_secrets = missing
        pull_secrets: Sequence[Json] = [objects["secrets", name] for name in names if ("secrets", name) in objects]
        images = await gathered.pulls.images(pod, pull_secrets, previous, owners=many_users)
        await self._read_claims(pod, gathered.claims)
        return Sources(
            objects=objects,
            claims=gathered.claims,
            tokens=await gathered.tokens.current(pod),
            images=images,
            services=list(self._services.get(namespace, {}).values()),
            api_address=self._network.api_address(network),
            allocation=request.default_limits(),
            extra_env=self._deps.info.settings.pods.env,
            many_users=many_users,
        )

    async def _read_claims(self, pod: Json, claims: dict[str, tuple[Json, Json | None]]) -> None:
        api = self._deps.api
        for name in filter(None, (claim_name(pod, volume) for volume in mounted_volumes(pod))):
            if name in claims and claims[name][1]:
                continue
            if claim := await api.get(path_of("persistentvolumeclaims", pod["metadata"]["namespace"], name)):
                bound = claim["status"].get("phase") == "Bound"
                volume = (
                    await api.get(path_of("persistentvolumes", name=claim["spec"]["volumeName"])) if bound else None
                )
                claims[name] = claim, volume

    def _on_service(self, old: Json | None, new: Json | None) -> None:
        about = (new or old or {})["metadata"]
        services = self._services.setdefault(about["namespace"], {})
        if new:
            services[about["name"]] = new
        else:
            del services[about["name"]]
