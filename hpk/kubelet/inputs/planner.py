"""Gathers what one pod's plan is made from, and makes it."""

import dataclasses
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from hpk.base.records import Json
from hpk.core.podspec.pod import can_begin, plan_pod, with_gpus
from hpk.core.podspec.sources import BlockedError, Sources, claim_name, main_container, mounted_volumes, references
from hpk.core.podspec.support import check_supported, support_warnings
from hpk.core.request.job import JobRequest, job_request
from hpk.core.request.parallel import parallel_for
from hpk.images.store import ImageStore
from hpk.kube.api import ApiError, path_of
from hpk.kubelet.dependencies import Dependencies
from hpk.kubelet.events import Events
from hpk.kubelet.inputs.objects import Objects
from hpk.kubelet.inputs.pulls import PULLING, Pulls
from hpk.kubelet.inputs.tokens import Tokens
from hpk.kubelet.network.cluster import ClusterNetwork
from hpk.kubelet.pods.state import Planned
from hpk.model.cause import Cause, RefusedError
from hpk.model.network import NetworkPlan
from hpk.model.plan import Parallel, Plan
from hpk.model.report import Report

FIRST_RETRY, LAST_RETRY = 0.25, 15


@dataclass
class Supplies:
    """What all planners draw on."""

    deps: Dependencies
    objects: Objects
    images: ImageStore
    network: ClusterNetwork
    events: Events
    services: dict[str, dict[str, Json]] = field(default_factory=dict)  # by namespace and name

    async def start(self) -> None:
        namespaces, services = self.deps.informer("namespaces"), self.deps.informer("services")
        services.listen(self._on_service)
        namespaces.listen(self._on_namespace)
        self.deps.informer("networking.k8s.io/v1/networkpolicies").listen(self._on_policy)
        await self.network.start()
        for informer in (namespaces, services):
            await informer.synced.wait()

    def _on_namespace(self, old: Json | None, new: Json | None) -> None:
        if new and (old["metadata"].get("labels") if old else None) != new["metadata"].get("labels"):
            self._replan(new["metadata"]["name"])

    def _on_policy(self, old: Json | None, new: Json | None) -> None:
        if policy := new or old:
            self._replan(policy["metadata"]["namespace"])

    def _replan(self, namespace: str) -> None:
        for uid, known in self.deps.known.items():
            if known.pod["metadata"]["namespace"] == namespace and not known.over:
                self.deps.replan(uid)

    def _on_service(self, old: Json | None, new: Json | None) -> None:
        about = (new or old or {})["metadata"]
        services = self.services.setdefault(about["namespace"], {})
        if new:
            services[about["name"]] = new
        else:
            del services[about["name"]]
        if not (old and new and old["spec"] == new["spec"]):  # a container that starts from now on gets its variables
            for uid, known in self.deps.known.items():
                if not known.over and known.pod["metadata"]["namespace"] == about["namespace"]:
                    self.deps.replan(uid)


class Planner:
    def __init__(self, supplies: Supplies, uid: str) -> None:
        self._supplies, self._uid = supplies, uid
        self._pulls = Pulls(supplies.images, supplies.events, lambda: supplies.deps.replan(uid))
        self._tokens = Tokens(supplies.deps.api)
        self._claims: dict[str, tuple[Json, Json | None]] = {}
        self._request: JobRequest | None = None
        self._retry = FIRST_RETRY

    async def plan(self, pod: Json, previous: Plan | None, *, submitted: bool) -> Planned:
        """Raises RefusedError, but not once the job is `submitted`: its shape and its network are settled then."""
        info = self._supplies.deps.info
        settled = previous if submitted else None
        if not settled:
            check_supported(pod, joined=info.joined)
        request = self._request = self._job_request(pod, submitted)
        parallel = settled.parallel if settled else parallel_for(pod, request)
        network = self._network(pod, parallel, settled)
        warnings = (*request.warnings, *support_warnings(pod, joined=info.joined))
        try:
            plan = plan_pod(pod, await self._sources(pod, previous, request, network), previous)
        except (BlockedError, ApiError) as error:
            self._retry = min(self._retry * 2, LAST_RETRY)
            retry_at = time.time() + self._retry
            return Planned(None, request, warnings, Cause("FailedMount", str(error)), retry_at=retry_at)
        self._retry, logs = FIRST_RETRY, info.settings.pods
        plan = dataclasses.replace(
            plan,
            network=network,
            parallel=parallel,
            log_size=logs.log_size,
            log_files=logs.log_files,
            tools=str(info.tools),
        )
        if request.gpu_count and not request.gpus:
            plan = with_gpus(plan, main_container(pod), request.gpu_count)
        pulling = any(container.blocked == PULLING for container in plan.containers)
        retry_at = min(self._pulls.retry_at or math.inf, self._tokens.renew_at or math.inf)
        return Planned(plan, request, warnings, ready=can_begin(plan) and not pulling, retry_at=retry_at)

    def observe(self, report: Report) -> None:
        self._supplies.network.observe(self._uid, report)

    def release(self) -> None:
        self._pulls.cancel()
        self._supplies.objects.release(self._uid)
        self._supplies.network.release(self._uid)

    def _job_request(self, pod: Json, submitted: bool) -> JobRequest:
        deps = self._supplies.deps
        if submitted and self._request:
            return self._request
        namespace = deps.informer("namespaces").get("", pod["metadata"]["namespace"])
        defaults = namespace["metadata"].get("annotations", {}) if namespace else {}
        try:
            return job_request(pod, defaults, deps.info.settings, deps.backend.site)
        except RefusedError:
            if submitted:
                return JobRequest(pod["metadata"]["name"])
            raise

    def _network(self, pod: Json, parallel: Parallel | None, settled: Plan | None) -> NetworkPlan:
        if parallel and parallel.host_network:
            policy = pod["spec"].get("dnsPolicy", "ClusterFirst").replace("WithHostNet", "")
            policy += "WithHostNet" if policy == "ClusterFirst" else ""
            pod = pod | {"spec": pod["spec"] | {"hostNetwork": True, "dnsPolicy": policy}}
        nodes = parallel.nodes if parallel and parallel.pod_network else 1
        try:
            return self._supplies.network.plan_for(pod, settled.network if settled else None, nodes)
        except RefusedError:
            if settled:
                return settled.network
            raise

    async def _sources(self, pod: Json, previous: Plan | None, request: JobRequest, network: NetworkPlan) -> Sources:
        supplies, namespace = self._supplies, pod["metadata"]["namespace"]
        objects = await supplies.objects.fetch(self._uid, namespace, references(pod))
        names = (secret.get("name", "") for secret in pod["spec"].get("imagePullSecrets", ()))
        pull_secrets: Sequence[Json] = [objects["secrets", name] for name in names if ("secrets", name) in objects]
        images = self._pulls.images(pod, pull_secrets, previous)
        await self._read_claims(pod)
        return Sources(
            objects=objects,
            claims=self._claims,
            tokens=await self._tokens.current(pod),
            images=images,
            services=list(supplies.services.get(namespace, {}).values()),
            api_address=supplies.network.api_address(network),
            allocation=request.default_limits(),
            extra_env=supplies.deps.info.settings.pods.env,
        )

    async def _read_claims(self, pod: Json) -> None:
        api = self._supplies.deps.api
        for name in filter(None, (claim_name(pod, volume) for volume in mounted_volumes(pod))):
            if name in self._claims and self._claims[name][1]:
                continue
            if claim := await api.get(path_of("persistentvolumeclaims", pod["metadata"]["namespace"], name)):
                bound = claim["status"].get("phase") == "Bound"
                volume = (
                    await api.get(path_of("persistentvolumes", name=claim["spec"]["volumeName"])) if bound else None
                )
                self._claims[name] = claim, volume
