"""The parts of a pod spec that hpk refuses, and those that it runs without."""

from collections.abc import Iterator

from hpk.base.records import Json
from hpk.core.podspec.fabric import RDMA
from hpk.core.podspec.resources import GPU_RESOURCES, gpu_limit_names, mig_profiles
from hpk.core.podspec.sources import claim_name, containers_of, mounted_volumes
from hpk.core.podspec.volumes import KINDS, kind_of
from hpk.model.cause import Cause, RefusedError
from hpk.model.site import MIG

TAINT = "virtual-kubelet.io/provider"  # of the Node, in someone else's cluster
_RESOURCES = {"cpu", "memory", "ephemeral-storage", *GPU_RESOURCES}
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_NODE_TAINTS = ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")


def check_supported(pod: Json, *, joined: bool) -> None:
    """Raises RefusedError where running the pod anyway would give a wrong result."""
    for problem in _refusals(pod, joined):
        raise RefusedError("Unsupported", problem)


def support_warnings(pod: Json, *, joined: bool, local: bool = False, many_users: bool = False) -> list[Cause]:
    ignored = [*_ignored(pod), *_ignored_placement(pod["spec"], local)]
    if pod["spec"].get("securityContext", {}).get("supplementalGroups") and not many_users:
        ignored.append("spec.securityContext.supplementalGroups is ignored: it needs runtime.users=many")
    warnings = [Cause("IgnoredField", message) for message in ignored]
    if joined and (missing := [taint for taint in _NODE_TAINTS if not _tolerates_for_ever(pod, taint)]):
        message = (
            f"spec.tolerations does not tolerate {' and '.join(missing)} without a time limit, "
            "so a long break in the connection to the Slurm site evicts this pod"
        )
        warnings.append(Cause("MissingToleration", message))
    return warnings


def _refusals(pod: Json, joined: bool) -> Iterator[str]:
    spec = pod["spec"]
    for volume in mounted_volumes(pod):
        kind, field = kind_of(volume), f"spec.volumes[{volume['name']}]"
        if kind not in KINDS:
            yield f"{field}.{kind}: hpk cannot mount this type of volume; it has {', '.join(KINDS)}"
        elif joined and claim_name(pod, volume):
            yield f"{field}.{kind}: this cluster's volumes do not reach the Slurm site; use a hostPath of the site"
        elif kind == "hostPath" and not volume[kind]["path"].strip("/."):
            yield f"{field}.hostPath.path: hpk cannot mount a node's whole root; name a folder"
        elif (medium := volume.get("emptyDir", {}).get("medium", "")) not in ("", "Memory"):
            yield f"{field}.emptyDir.medium: hpk does not support {medium}"
    is_daemon = any(owner["kind"] == "DaemonSet" for owner in pod["metadata"].get("ownerReferences", ()))
    if joined and is_daemon and not any(toleration.get("key") == TAINT for toleration in spec.get("tolerations", ())):
        yield f"spec.tolerations: a DaemonSet runs at the Slurm site only if it tolerates {TAINT} by name"
    if spec.get("os", {}).get("name", "linux") != "linux":
        yield "spec.os.name: hpk runs only Linux containers"
    if mig_profiles(spec) and len(names := gpu_limit_names(spec)) > 1:
        yield f"resources.limits: a pod can have one kind of MIG slice, and not {' and '.join(sorted(names))}"
    if spec.get("resourceClaims"):
        yield "spec.resourceClaims: hpk has no dynamic resource allocation; ask for nvidia.com/gpu or amd.com/gpu"
    for _, container in containers_of(pod):
        if container.get("volumeDevices"):
            yield f"containers[{container['name']}].volumeDevices: block devices need root"


def _ignored(pod: Json) -> Iterator[str]:
    spec = pod["spec"]
    if spec.get("hostPID"):
        yield "spec.hostPID is ignored: a pod sees only its own processes"
    if spec.get("hostIPC"):
        yield "spec.hostIPC only lifts the limit on /dev/shm: a pod sees only its own IPC objects"
    if spec.get("runtimeClassName"):
        yield "spec.runtimeClassName is ignored: hpk has one runtime"
    yield from _ignored_security("spec.securityContext", spec.get("securityContext", {}))
    for _, container in containers_of(pod):
        field = f"containers[{container['name']}]"
        yield from _ignored_security(f"{field}.securityContext", container.get("securityContext", {}))
        for name in sorted(container.get("resources", {}).get("limits", {}).keys() - _RESOURCES):
            if not name.startswith((MIG, RDMA)):
                yield f"{field}.resources.limits.{name} is ignored: ask Slurm for it with the flags annotation"
        if not spec.get("hostNetwork") and any(port.get("hostPort") for port in container.get("ports", ())):
            yield f"{field}.ports.hostPort is ignored outside the pod network: no port opens on the real node"
        if any(mount.get("mountPropagation") == "Bidirectional" for mount in container.get("volumeMounts", ())):
            yield f"{field}.volumeMounts.mountPropagation is ignored: a container's mounts never reach the node"
        if any(mount.get("recursiveReadOnly") == "Enabled" for mount in container.get("volumeMounts", ())):
            yield f"{field}.volumeMounts.recursiveReadOnly is ignored: mounts below the volume stay writable"


def _ignored_placement(spec: Json, local: bool) -> Iterator[str]:
    if spec.get("topologySpreadConstraints"):
        yield "spec.topologySpreadConstraints is ignored: Slurm places the job; a required anti-affinity does hold"
    for kind, rules in spec.get("affinity", {}).items():
        if rules.get(_PREFERRED):
            yield f"spec.affinity.{kind}.{_PREFERRED} is ignored: Slurm places the job"
        terms = () if kind == "nodeAffinity" else rules.get("requiredDuringSchedulingIgnoredDuringExecution", ())
        for key in sorted({term["topologyKey"] for term in terms}):
            if local:
                yield f"spec.affinity.{kind} is ignored: this cluster runs all pods on one machine"
            elif key != "kubernetes.io/hostname":
                yield f"spec.affinity.{kind} on {key} is ignored: it holds only on kubernetes.io/hostname"


def _ignored_security(field: str, context: Json) -> Iterator[str]:
    if context.get("privileged"):
        yield f"{field}.privileged gives all capabilities inside the pod's user namespace, and none on the node"
    if context.get("seLinuxOptions"):
        yield f"{field}.seLinuxOptions is ignored: labelling needs root"
    for key in ("seccompProfile", "appArmorProfile"):
        if context.get(key, {}).get("type") == "Localhost":
            yield f"{field}.{key} is ignored: hpk loads no profiles from the node"


def _tolerates_for_ever(pod: Json, taint: str) -> bool:
    matching = [
        toleration
        for toleration in pod["spec"].get("tolerations", ())
        if toleration.get("key", "") in ("", taint) and toleration.get("effect", "") in ("", "NoExecute")
    ]
    return bool(matching) and "tolerationSeconds" not in matching[0]
