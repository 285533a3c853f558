"""A pod's plan, as a pure function of the pod and its sources."""

import dataclasses

from hpk.base.records import Json
from hpk.core.podspec.containers import RUNS_AS_ROOT, plan_container
from hpk.core.podspec.resources import GPU_RESOURCES
from hpk.core.podspec.sources import BlockedError, Sources, containers_of, mounted_volumes
from hpk.core.podspec.volumes import plan_volume
from hpk.model.cause import Cause
from hpk.model.plan import Container, Plan, Volume


def plan_pod(pod: Json, sources: Sources, previous: Plan | None) -> Plan:
    """The plan, less its network and the site's settings. Raises BlockedError if a volume cannot be made."""
    metadata, spec = pod["metadata"], pod["spec"]
    return Plan(
        uid=metadata["uid"],
        namespace=metadata["namespace"],
        name=metadata["name"],
        hostname=_hostname(pod),
        containers=tuple(
            _numbered(plan_container(pod, role, container, sources), pod, previous)
            for role, container in containers_of(pod)
        ),
        volumes=tuple(_volume(pod, volume, sources, previous) for volume in mounted_volumes(pod)),
        share_processes=spec.get("shareProcessNamespace", False),
        host_ipc=spec.get("hostIPC", False),
        many_users=sources.many_users,
        sysctls=_sysctls(spec),
        grace=spec.get("terminationGracePeriodSeconds", 30),
        active_deadline=spec.get("activeDeadlineSeconds"),
    )


def can_begin(plan: Plan) -> bool:
    """Whether a job would have anything to run. A job that has nothing to run only wastes its allocation."""
    first = plan.containers[0]
    if any(container.role == "ephemeral" and container.blocked is None for container in plan.containers):
        return True
    if first.role != "main":
        return first.blocked is None
    return any(container.role == "main" and container.blocked is None for container in plan.containers)


def barred_as_root(plan: Plan) -> Cause | None:
    """Set if runAsNonRoot will stop the pod after its first init container. No container can mend that for the next."""
    barred = [each for each in plan.containers if each.blocked and each.blocked.message.startswith(RUNS_AS_ROOT)]
    mains = [each for each in plan.containers if each.role == "main"]
    for each in barred:
        if each.blocked and (each.role in ("init", "sidecar") or all(main in barred for main in mains)):
            return Cause(each.blocked.reason, f"{each.name}: {each.blocked.message}")
    return None


def with_gpus(plan: Plan, name: str, count: int) -> Plan:
    """Give a container the GPUs that flags, and no limit, asked for. The agent finds out who made them."""
    gpus = {GPU_RESOURCES[0]: count}
    containers = (dataclasses.replace(each, gpus=gpus) if each.name == name else each for each in plan.containers)
    return dataclasses.replace(plan, containers=tuple(containers))


def _hostname(pod: Json) -> str:
    metadata, spec = pod["metadata"], pod["spec"]
    hostname: str = (spec.get("hostname") or metadata["name"])[:63].rstrip("-.")
    if spec.get("setHostnameAsFQDN") and spec.get("subdomain"):
        hostname = f"{hostname}.{spec['subdomain']}.{metadata['namespace']}.svc.cluster.local"
        if len(hostname) > 64:
            raise BlockedError(f"setHostnameAsFQDN: {hostname} is longer than 64 characters")
    return hostname


def _sysctls(spec: Json) -> dict[str, str]:
    """ping_group_range is left out: all of the pod's groups may ping, and the kernel refuses any other group."""
    entries = spec.get("securityContext", {}).get("sysctls", ())
    return {entry["name"]: entry["value"] for entry in entries if not entry["name"].endswith("ping_group_range")}


def _volume(pod: Json, spec: Json, sources: Sources, previous: Plan | None) -> Volume:
    try:
        return plan_volume(pod, spec, sources)
    except BlockedError as error:
        # A volume keeps what it has when its source goes away.
        for volume in previous.volumes if previous else ():
            if volume.name == spec["name"]:
                return volume
        raise BlockedError(f'MountVolume.SetUp failed for volume "{spec["name"]}" : {error}') from error


def _numbered(container: Container, pod: Json, previous: Plan | None) -> Container:
    """Carry on the restart count of a pod that ran before the cluster was last stopped."""
    if previous:
        attempts = {known.name: known.first_attempt for known in previous.containers}
    else:
        status = pod.get("status", {})
        entries = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
        attempts = {entry["name"]: entry["restartCount"] + 1 for entry in entries if entry.get("lastState")}
    first = attempts.get(container.name, 0)
    return dataclasses.replace(container, first_attempt=first) if first else container
