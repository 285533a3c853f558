"""The image hpk.internal/host, which stands for the compute node itself. Nothing is pulled or stored for it."""

from collections.abc import Iterator, Mapping

from hpk.base.frozen import frozen
from hpk.base.records import Json
from hpk.core.podspec.sources import containers_of, image_users
from hpk.model.cause import Cause
from hpk.model.plan import HOST_IMAGE, Image, is_host_image

_ENFORCE = "pod-security.kubernetes.io/enforce"


@frozen
class Account:
    """The user who runs hpk. A container cannot look this up, since its agent is root in a namespace."""

    name: str
    uid: int
    gid: int
    home: str


def uses_host_image(pod: Json) -> bool:
    return any(is_host_image(spec["image"]) for spec in image_users(pod))


def host_images(
    pod: Json, account: Account, namespace_labels: Mapping[str, str], *, ranks: str = "", many_users: bool = False
) -> dict[str, Image | Cause]:
    """The part of `Sources.images` that names this image. `ranks` is the container that runs once for each rank."""
    containers = {spec["name"] for _, spec in containers_of(pod)}

    def obstacle(name: str) -> str:
        if name not in containers:
            return "cannot be a volume; use a hostPath"
        if (level := namespace_labels.get(_ENFORCE)) in ("baseline", "restricted"):
            return f"opens the node's files as a hostPath does, which the namespace forbids ({_ENFORCE}={level})"
        if name == ranks:
            return "cannot run as ranks; ask for one task, and start the parallel program with srun or sbatch"
        return "cannot be added to a pod that has many users" if many_users else ""

    image = Image(
        id=HOST_IMAGE,
        path="",
        offset=0,
        cmd=("bash", "-l"),
        env=(f"HOME={account.home}", f"USER={account.name}", f"LOGNAME={account.name}"),
        working_dir=account.home,
        user=f"{account.uid}:{account.gid}",
    )
    names = (spec["name"] for spec in image_users(pod) if is_host_image(spec["image"]))
    return {
        name: Cause("CreateContainerConfigError", f"{HOST_IMAGE} {problem}") if (problem := obstacle(name)) else image
        for name in names
    }


def host_warnings(pod: Json, account: Account) -> Iterator[Cause]:
    """Slurm refuses a caller whose ids are not the real ones, so such a container can have no others."""
    for _, spec in containers_of(pod):
        context = pod["spec"].get("securityContext", {}) | spec.get("securityContext", {})
        for field, own in (("runAsUser", account.uid), ("runAsGroup", account.gid)):
            if is_host_image(spec["image"]) and context.get(field, own) != own:
                message = f"{field} is ignored for container {spec['name']}: {HOST_IMAGE} always has yours, {own}"
                yield Cause("HostUser", message)
