"""The plan: all that an agent needs to run its pod. The kubelet writes it, and rewrites it as the pod changes."""

from dataclasses import field
from typing import Literal

from hpk.base.frozen import frozen
from hpk.model.cause import Cause
from hpk.model.network import NetworkPlan

# Addresses that only the agent knows. It replaces these marks in arguments, variables and sub-paths.
# No value from a user can hold one, since a NUL cannot pass through exec.
POD_IP = "\0pod-ip\0"
HOST_IP = "\0host-ip\0"
JOB_END = "\0job-end\0"  # likewise, for the value of the next
ENDS_AT = "slurm-job.hpk.io/ends-at"  # the annotation that says when the pod's job ends
HOST_IMAGE = "hpk.internal/host"  # stands for the compute node itself

Restart = Literal["Always", "OnFailure", "Never"]
Role = Literal["init", "sidecar", "main", "ephemeral"]


def is_host_image(name: str) -> bool:
    """Any tag will do, since most charts add one."""
    return name.strip().removeprefix("docker://").partition("@")[0].partition(":")[0].lower() == HOST_IMAGE


@frozen
class Image:
    """A stored image: a SIF file, and the parts of its OCI configuration that matter at run time."""

    id: str  # for imageID, such as docker.io/library/busybox@sha256:...
    path: str
    offset: int  # where the squashfs starts in the file
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    working_dir: str = ""
    user: str = ""
    stop_signal: str = ""
    architecture: str = ""
    owners: bool = False  # its files have the owners that its layers gave them
    volumes: tuple[str, ...] | None = None  # its VOLUME paths; None in a record from before hpk kept them

    @property
    def is_host(self) -> bool:
        """Whether it is HOST_IMAGE, which has no file."""
        return not self.path


@frozen
class Handler:
    """What a probe or a hook does."""

    kind: Literal["exec", "http", "tcp", "grpc", "sleep"]
    command: tuple[str, ...] = ()
    host: str = ""  # the pod's address if empty
    port: int = 0  # 0 if its name is not one of the container's ports
    path: str = "/"
    tls: bool = False
    headers: tuple[tuple[str, str], ...] = ()
    any_status: bool = False  # an HTTP hook passes on any answer
    service: str = ""
    seconds: int = 0


@frozen
class Probe:
    handler: Handler
    initial_delay: int = 0
    period: int = 10
    timeout: int = 1
    success_threshold: int = 1
    failure_threshold: int = 3
    grace: int | None = None


@frozen
class File:
    path: str  # relative to the volume
    data: str  # base64
    mode: int = 0o644
    owner: int = 0  # in a pod with many users


@frozen
class Volume:
    """An emptyDir, a set of files that is kept up to date, a path of the host (claims too), or an image."""

    name: str
    kind: Literal["empty", "files", "host", "image"]
    memory: bool = False
    size_limit: int | None = None
    files: tuple[File, ...] = ()
    path: str = ""
    path_type: str = ""  # as hostPath.type
    group: int | None = None  # the pod's fsGroup, unless this is a path of the host
    provisioned: bool = False  # hpk made this folder for a claim
    image: Image | None = None  # None until it is pulled, and the containers that mount it are blocked until then


@frozen
class Mount:
    volume: str
    path: str
    read_only: bool = False
    sub_path: str = ""  # variables are expanded; links are followed when the container starts


@frozen
class Security:
    uid: int | None = None  # else the image's USER
    gid: int | None = None
    groups: tuple[int, ...] = ()  # fsGroup and supplementalGroups
    image_groups: bool = True  # the user also has the groups that the image's /etc/group gives it
    read_only_root: bool = False
    add_capabilities: tuple[str, ...] = ()  # without CAP_; may be ALL
    drop_capabilities: tuple[str, ...] = ()
    no_new_privileges: bool = False
    unmasked_proc: bool = False
    privileged: bool = False


@frozen
class Resources:
    """A container's resources as its spec spells them, for its status."""

    requests: dict[str, str] = field(default_factory=dict)
    limits: dict[str, str] = field(default_factory=dict)


@frozen
class Share:
    """What a pod has of its job. 0 stands for all that the node has."""

    millicores: int = 0
    memory: int = 0


@frozen
class Container:
    name: str
    role: Role
    restart: Restart
    image_name: str  # as the pod spells it
    image: Image | None = None  # None only while blocked
    blocked: Cause | None = None  # why it cannot start yet; a later plan may clear it
    argv: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)  # the agent adds HOME, HOSTNAME and TERM if they are absent
    working_dir: str = "/"
    mounts: tuple[Mount, ...] = ()
    security: Security = Security()
    stdin: bool = False
    stdin_once: bool = False
    tty: bool = False
    memory_limit: int | None = None
    storage_limit: int | None = None
    cpu_limit: int = 0  # millicores, as is the next
    cpu_request: int = 0
    memory_request: int = 0
    qos: str = "Guaranteed"  # the pod's class
    resources: Resources | None = None  # those that it was granted, which a resize that is pending leaves as they are
    restart_to_resize: tuple[str, ...] = ()  # cpu, memory or both
    gpus: dict[str, int] = field(default_factory=dict)  # by resource name, such as nvidia.com/gpu
    fabric: bool = False  # It gets the node's InfiniBand or Slingshot devices.
    stop_signal: str = "SIGTERM"
    message_path: str = "/dev/termination-log"
    message_from_logs: bool = False
    startup: Probe | None = None
    liveness: Probe | None = None
    readiness: Probe | None = None
    post_start: Handler | None = None
    pre_stop: Handler | None = None
    target: str = ""  # the container whose processes an ephemeral one sees
    first_attempt: int = 0  # above 0 if it ran in an earlier job


@frozen
class Parallel:
    """How the main container of a parallel pod is started."""

    container: str
    launcher: Literal["srun", "mpiexec", "once"] = "srun"
    flags: tuple[str, ...] = ()  # the launcher's
    nodes: int = 1  # the most that the job may get
    pod_network: bool = False  # else the ranks use the nodes' own network
    host_network: bool = False  # and so does the rest of the pod


@frozen
class Stop:
    """The kubelet's request to end the pod."""

    grace: int
    cause: Cause | None = None  # None for a deletion


@frozen
class Plan:
    uid: str
    namespace: str
    name: str
    hostname: str
    containers: tuple[Container, ...]  # init containers and sidecars in order, then the main ones, then ephemeral ones
    volumes: tuple[Volume, ...] = ()
    network: NetworkPlan = field(default_factory=NetworkPlan)
    parallel: Parallel | None = None
    share: Share = Share()
    share_processes: bool = False
    host_ipc: bool = False
    needs_fabric: bool = False  # It asked for one outright, so a node without one is worth a warning.
    many_users: bool = False  # the user's subordinate ids are mapped too
    sysctls: dict[str, str] = field(default_factory=dict)
    grace: int = 30
    active_deadline: int | None = None  # seconds from the start of the agent: waiting in the queue does not count
    active_before: int = 0  # the seconds of that deadline that earlier jobs have used
    term: int = 0  # tells the pod's jobs apart, and grows from one to the next
    most_jobs: int = 1  # above 1 if the pod continues after a time limit or a preemption
    gang: str = ""  # the same for all pods that must stop and start together
    standby_until: float = 0  # if set, another job may still run the pod: wait until then for a plan without this
    ends_at: float = 0  # the end of the allocation, if it was known before the pod started there
    time_limit: int = 0  # the seconds that a job of its own asks for, or 0 for no limit
    tells_end: bool = False  # Its containers get a variable with that end. A kubelet would give them none.
    release_after: int = 0  # the seconds without useful work after which the pod gives up its allocation, or 0
    log_size: int = 10 << 20
    log_files: int = 5
    tools: str = ""  # the tools folder
    stop: Stop | None = None
    revision: int = 0  # grows with each change; the agent ignores an older plan

    def image_files(self) -> set[str]:
        images = [each.image for each in self.containers] + [each.image for each in self.volumes]
        return {image.path for image in images if image and not image.is_host}

    def container(self, name: str) -> Container:
        return next(container for container in self.containers if container.name == name)
