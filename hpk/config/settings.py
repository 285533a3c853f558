"""All settings, section by section. Each section follows the checks that its fields use."""

import os
import re
import shlex
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    field_validator,
    model_validator,
)

from hpk.base.machine import architecture_name, this_architecture
from hpk.base.units import parse_duration, parse_size, parse_switch
from hpk.model.flags import FlagError, join_flags, parse_flags
from hpk.model.policy import Ports

_DOCKER_HUB = ("index.docker.io", "registry-1.docker.io")
_PORTS = re.compile(r"(\d{1,5})(?:\s*-\s*(\d{1,5}))?(?:\s*/\s*(tcp|udp))?", re.ASCII | re.IGNORECASE)
_HOST = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*"
_LABEL = r"[A-Za-z0-9](?:[-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?"


class Section(BaseModel):
    """Keys are spelled as the fields are. A field's docstring is its entry in docs/settings.md."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True)


def _size(value: object) -> object:
    return parse_size(value) if isinstance(value, str) else value


def _duration(value: object) -> object:
    return parse_duration(value) if isinstance(value, str) else value


SIZE, DURATION = BeforeValidator(_size), BeforeValidator(_duration)
Size = Annotated[int, Field(ge=0), SIZE]  # bytes
Duration = Annotated[int, Field(ge=0), DURATION]  # seconds


def _in_unit(unit: str) -> BeforeValidator:
    """A bare number means what it means to sbatch."""
    return BeforeValidator(lambda value: f"{value}{unit}" if str(value).strip().isdigit() else value)


def _checked_flags(value: object) -> object:
    if not isinstance(value, str | list | tuple):
        return "" if value is None else value
    try:
        return join_flags(parse_flags(value if isinstance(value, str) else " ".join(map(str, value))))
    except FlagError as error:
        raise ValueError(str(error)) from None


Word = Annotated[str, BeforeValidator(lambda value: "" if value is None else str(value).strip())]
Flags = Annotated[str, BeforeValidator(_checked_flags)]
Minutes = Annotated[int, Field(gt=0), DURATION, _in_unit("m"), PlainSerializer(lambda seconds: f"{seconds}s")]
Megabytes = Annotated[int, Field(gt=0), SIZE, _in_unit("M"), PlainSerializer(lambda size: f"{size}B")]
_FORM = BeforeValidator(lambda value: str(value).strip().lstrip("-").lower().replace("_", "-"))


def _one_word(text: str) -> str:
    if not text.isprintable():
        raise ValueError(f"{text!r:.80} holds a control character")
    return text


def _cluster_name(text: str) -> str:
    if text.lower() == "all" or not re.fullmatch(r"(?:\w[-\w.]*)?", text, re.ASCII):
        raise ValueError(f"{text!r:.80} is not the name of one cluster")
    return text


def _rest_url(text: str) -> str:
    if not text:
        return text
    url = urlsplit(text if "://" in text else f"https://{text}")
    if url.username is not None:
        raise ValueError("the URL cannot hold a password: use slurm.rest_token_file or slurm.rest_token_command")
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or url.query or " " in text:
        raise ValueError(f"{text!r:.80} is not a URL such as https://slurm.example.org:6820")
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/')}"


def _labels(labels: dict[str, str]) -> dict[str, str]:
    """The API server would refuse a Node with such a label, and no pod can have one."""
    for key, value in labels.items():
        if not re.fullmatch(rf"(?:(?=.{{,253}}/){_HOST}/)?{_LABEL}", key) or not re.fullmatch(f"(?:{_LABEL})?", value):
            raise ValueError(f"{f'{key}={value}'!r:.80} is not a label; write it like example.org/site=north-1")
    return labels


class RouteRule(Section):
    """A pod that meets all the conditions gets the flags. docs/routing.md explains them."""

    min_gpus: int = Field(default=0, ge=0)
    gpu_type: Word = ""
    min_cpus: int = Field(default=0, ge=0)
    min_memory: Megabytes | None = None
    min_time: Minutes | None = None
    labels: Annotated[dict[str, str], AfterValidator(_labels)] = Field(default_factory=dict)
    priority_class: Word = ""
    flavor: Word = ""
    flags: Flags


class SlurmSettings(Section):
    account: Word = ""
    """The account that jobs are charged to. Empty leaves it to Slurm."""
    partition: Word = ""
    """The partition for jobs. If empty: the default one, or else [one that can hold it](routing.md)."""
    qos: Word = ""
    """The QOS for jobs. Empty leaves it to Slurm."""
    reservation: Annotated[Word, AfterValidator(_one_word)] = ""
    """The reservation for jobs."""
    constraint: Annotated[Word, AfterValidator(_one_word)] = ""
    """The features that jobs' nodes must have, as for --constraint."""
    cluster: Annotated[Word, AfterValidator(_cluster_name)] = ""
    """Which of the site's Slurm clusters to use, as for --clusters."""
    time: Minutes = 4 * 3600
    """The time limit of a pod without activeDeadlineSeconds, capped at the partition's. A bare number is minutes."""
    memory: Megabytes = 512 << 20
    """The memory of each container that has no limit and requests less. A bare number is megabytes."""
    memory_form: Annotated[Literal["mem", "mem-per-cpu", "none"], _FORM] = "mem"
    """How memory is requested. `none` is for sites that refuse both flags. See [routing](routing.md#forms)."""
    flags: Flags = ""
    """More sbatch flags for every job. A pod's own flags win."""
    routes: tuple[RouteRule, ...] = Field(default=(), max_length=1000)
    """Rules that give flags to pods by their needs, such as `[{min_gpus: 1, flags: --qos=gpu}]`.
    See [routing](routing.md#routes)."""
    gpu_type: Word = ""
    """The GPU type to ask for, such as a100. Empty takes any."""
    gpu_form: Annotated[Literal["gres", "gpus", "none"], _FORM] = "gres"
    """Whether GPUs are requested with --gres or with --gpus. With `none`, a GPU pod gets whole nodes."""
    mpi: Word = ""
    """The value of srun's --mpi. Empty picks from what `srun --mpi=list` offers."""
    submits_per_minute: int = Field(default=600, ge=1)
    """The most sbatch calls in a minute."""
    max_jobs: int = Field(default=500, ge=1)
    """The most jobs that the cluster has in Slurm at once. More pods wait inside hpk."""
    core_hours: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """The most core-hours that the cluster's jobs may use in all. Then they are cancelled, and new pods wait."""
    gpu_hours: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """The most GPU-hours that they may use. Then the jobs with GPUs are cancelled, and new pods with GPUs wait."""
    rest_url: Annotated[Word, AfterValidator(_rest_url)] = ""
    """The URL of slurmrestd, for a host that has the shared filesystem but not Slurm's commands."""
    rest_token_file: Path | None = None
    """A file that holds the token for slurmrestd."""
    rest_token_command: Word = ""
    """A shell command that prints the token for slurmrestd. It runs again when the token expires."""

    @property
    def exact_nodes(self) -> bool:
        """slurmrestd cannot be asked for as few nodes of a range as will do."""
        return bool(self.rest_url)


def _auto_or_off(value: object) -> object:
    """YAML reads a bare `off` as false."""
    word = str(value).strip().lower()
    return {None: word, True: "auto", False: "off"}[parse_switch(word)]


class PoolSettings(Section):
    idle: Duration = Field(default=600, ge=1)
    """How long a pool may be without pods before it ends itself."""
    wait: Duration = 30
    """How long pods wait for a full pool in which no pod ends, before they get jobs of their own."""
    launch: Annotated[Literal["step", "fork"], _FORM] = "step"
    """How pods start in a pool: each as a step that `sacct` names, or by a fork, which is faster and calls no Slurm."""
    memory: Megabytes = 64 << 20
    """The memory that a pool counts for each container that has no limit and requests less."""
    pack: Annotated[Literal["auto", "off"], BeforeValidator(_auto_or_off)] = "auto"
    """With `auto`, small long-running pods share jobs, and so do all pods where a partition gives whole nodes.
    See [packing](packing.md)."""
    auto: bool = False
    """Start pools when pods wait, so that many short pods cost few jobs. They end when idle."""
    auto_flags: Flags = "--cpus-per-task=4 --mem=4G"
    """The sbatch flags of each pool that starts by itself. With a `--time` below half of `slurm.time`, it takes only
    pods that state a time that fits."""
    auto_max: int = Field(default=4, ge=1)
    """The most pools that start by themselves."""
    gang_wait: Duration = 120
    """How long a [gang](gangs.md) keeps its job after its last pod has ended, if a controller may replace that pod."""


def _lines(value: object) -> object:
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        value = "\n".join(value)
    return value.replace("\r\n", "\n") if isinstance(value, str) else value


def _program(value: str) -> str:
    return os.path.abspath(os.path.expanduser(os.path.expandvars(value))) if "/" in value else value


def _node_folder(value: str) -> str:
    if value and not value.startswith(("/", "$", "~")):
        raise ValueError(f"{value!r} is relative; write it like /local/$USER or $SLURM_TMPDIR")
    return os.path.expanduser(value)


class RuntimeSettings(Section):
    prologue: Annotated[str, BeforeValidator(_lines)] = ""
    """Shell commands that each job runs first, such as `module load apptainer`."""
    apptainer: Annotated[str, AfterValidator(_program)] = ""
    """The site's own `apptainer` or `singularity`, by name or path, to use in the place of the one in the tools."""
    template: Path | None = None
    """A Jinja template that replaces hpk's batch script."""
    scratch: Annotated[str, AfterValidator(_node_folder)] = ""
    """A node-local folder for writable layers and emptyDirs. `$NAME` is expanded in the job.
    If empty: the first that works of `$SLURM_TMPDIR`, `$TMPDIR`, `/tmp` and `/var/tmp`."""
    parent: Literal["auto", "apptainer", "unshare", "none"] = "auto"
    """What holds a pod's namespaces. `auto` is `apptainer` for a job and `unshare` for a step.
    A node without user namespaces always gets `none`."""
    users: Literal["one", "many"] = "one"
    """`many` gives containers real users, groups and owners, from your subuid range. Their files are then not yours."""
    gpu_fabric: bool = True
    """Whether a container with GPUs gets the node's [fabric devices](fabrics.md) without asking."""


def registry_name(host: str) -> str:
    host = host.strip().lower().removeprefix("https://").removeprefix("http://").rstrip("/")
    return "docker.io" if host in _DOCKER_HUB else host


class ImageSettings(Section):
    folder: Path | None = None
    """Where images are kept, on the shared filesystem. Empty: `$HPK_HOME/images`."""
    mirrors: dict[str, str] = Field(default_factory=dict)
    """For each registry (or `*`), a URL to ask in its place, such as `{docker.io: "http://login:5000"}`.
    Several, separated by commas, are tried in order."""
    ca_file: Path | None = None
    """A PEM file with certificate authorities to trust for registries, besides the system's."""
    architecture: str = ""
    """The architecture to pull images for, such as `amd64` or `arm64`. Empty: this machine's."""
    compression: Literal["zstd", "lz4", "gzip"] = "zstd"
    """How new images are compressed. A setuid Apptainer on an old kernel reads only `gzip`."""
    max_size: Size = 200 * 2**30
    """The most that an image's layers may hold when unpacked."""
    keep_unused: Duration = 7 * 86400
    """How long a pulled image stays after its last use. Imported images stay until they are removed."""
    convert_as_job: bool = False
    """Convert images in a Slurm job, for login nodes that limit memory or CPU time."""
    convert_flags: Flags = ""
    """More sbatch flags for that job, such as `--partition=debug --time=30`."""

    @field_validator("mirrors")
    @classmethod
    def _tidy_mirrors(cls, mirrors: dict[str, str]) -> dict[str, str]:
        return {
            registry_name(registry): ",".join(map(_mirror_url, urls.split(","))) for registry, urls in mirrors.items()
        }

    @field_validator("architecture")
    @classmethod
    def _tidy_architecture(cls, name: str) -> str:
        return architecture_name(name)

    @property
    def wanted_architecture(self) -> str:
        return self.architecture or this_architecture()


def _mirror_url(text: str) -> str:
    text = text.strip()
    url = urlsplit(text if "://" in text else f"https://{text}")
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or url.query or " " in text:
        raise ValueError(f"{text!r} is not a URL such as https://mirror.example.org or http://login:5000")
    if url.username is not None:
        raise ValueError("a mirror's URL cannot hold a password: use imagePullSecrets or ~/.docker/config.json")
    return f"{url.scheme}://{url.netloc.lower()}{url.path.rstrip('/').removesuffix('/v2')}"


class ToolSettings(Section):
    programs: dict[str, Path] = Field(default_factory=dict)
    """Your own builds, to run in the place of hpk's, such as `{etcd: ~/bin/etcd}`.
    See [installing](install.md#your-own-builds)."""


class VolumeSettings(Section):
    folder: Path | None = None
    """Where new persistent volumes go, on a filesystem that all nodes share. Default: `$HPK_HOME/cluster/volumes`."""


def parse_ports(text: str) -> tuple[Ports, ...]:
    """Read 443, 8000-8100 or 53/udp. Without a protocol, both are meant."""
    match = _PORTS.fullmatch(text.strip())
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]) < 65536:
        raise ValueError(f"{text!r} is not a port; write it like 443, 8000-8100 or 53/udp")
    protocols = (match[3].upper(),) if match[3] else ("TCP", "UDP")
    return tuple(Ports(protocol, int(match[1]), int(match[2] or match[1])) for protocol in protocols)


def _range(text: str) -> str:
    try:
        return str(IPv4Network(text.strip(), strict=False))
    except ValueError:
        raise ValueError(f"{text!r} is not an IPv4 range; write it like 10.244.0.0/16") from None


def _ports(text: str) -> str:
    parse_ports(text)
    return text.strip()


Range = Annotated[str, AfterValidator(_range)]


class EgressRule(Section):
    action: Literal["allow", "deny"]
    cidr: Range = "0.0.0.0/0"
    ports: tuple[Annotated[str, AfterValidator(_ports)], ...] = ()


class NetworkSettings(Section):
    mode: Literal["auto", "overlay", "cni", "host"] = "auto"
    """How pods are connected. `auto` takes the best that the compute nodes allow."""
    services: Literal["auto", "headless"] = "auto"
    """`auto` gives ClusterIPs wherever the network carries them. `headless` makes every Service headless."""
    pod_cidr: Range = "10.244.0.0/16"
    """The range of pod addresses. Pods cannot reach hosts of the site that lie in it."""
    service_cidr: Range = "10.96.0.0/16"
    """The range of ClusterIPs. Pods cannot reach hosts of the site that lie in it."""
    fast_path: Literal["auto", "on", "off"] = "auto"
    """Socket switching for TCP between pods. `auto` turns it on where the kernel is new enough."""
    interface: str = ""
    """The compute nodes' interface for pod traffic, such as `ib0`. By default, the one that leads to the login node."""
    cni: str = ""
    """The Apptainer network that pods join in `cni` mode."""
    egress: tuple[EgressRule, ...] = Field(default=(), max_length=1000)
    """Rules (`action`, `cidr`, `ports`) for traffic that leaves the pod network. The first that matches decides."""

    @model_validator(mode="after")
    def _check_cni(self) -> Self:
        if self.mode == "cni" and not self.cni:
            raise ValueError("the mode is cni, so network.cni must name the site's Apptainer network")
        return self

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        pods, services = IPv4Network(self.pod_cidr), IPv4Network(self.service_cidr)
        if pods.overlaps(services):
            raise ValueError(f"network.pod_cidr {pods} overlaps network.service_cidr {services}")
        for key, addresses in (("pod_cidr", pods), ("service_cidr", services)):
            if not 12 <= addresses.prefixlen <= 26:
                raise ValueError(f"network.{key} {addresses} must have a prefix from /12 to /26")
            if addresses.is_loopback or addresses.is_link_local or not 0 < addresses[0].packed[0] < 224:
                raise ValueError(f"network.{key} {addresses} is reserved; choose a private range")
        return self


def _node_name(text: str) -> str:
    if len(text) > 63 or not re.fullmatch(_HOST, text.lower()):
        raise ValueError(f"{text!r:.80} cannot name a Node; use up to 63 letters, digits, dashes and dots")
    return text.lower()


def _variables(variables: dict[str, str]) -> dict[str, str]:
    for name, value in variables.items():
        if not re.fullmatch(r"[!-<>-~]+", name) or "\0" in value:
            raise ValueError(f"{name!r:.80} cannot be a variable; write the map like {{NAME: value}}")
    return variables


class NodeSettings(Section):
    name: Annotated[str, AfterValidator(_node_name)] = "hpk-kubelet"
    """The name of the Node."""
    labels: Annotated[dict[str, str], AfterValidator(_labels)] = Field(default_factory=dict)
    """Labels to add to the Node."""


class PodSettings(Section):
    env: Annotated[dict[str, str], AfterValidator(_variables)] = Field(default_factory=dict)
    """Variables to add to every container. A pod's own variables win."""
    log_size: Size = Field(default=10 << 20, ge=4096)
    """The size at which a container's log rotates."""
    log_files: int = Field(default=5, ge=2)
    """How many log files each run of a container keeps."""
    keep_finished: Duration = 7 * 86400
    """How long a finished pod's logs are kept, if the pod is not deleted before."""
    release_after: Duration = 300
    """How long a pod may hold an allocation while a mount, a configuration error or a crash loop keeps it from
    doing any work. Then it [gives the allocation back](time-limits.md#letting-go). 0 means never."""
    successor_lead: Duration = 600
    """How long before its time limit the next job of a pod that [continues](time-limits.md) is queued, at least."""
    shutdown_grace: Duration = 10
    """The longest grace period that `hpk down` gives a pod."""
    file_lag: Duration = 60
    """The longest that a file may take to appear on another node."""


Words = Annotated[tuple[str, ...], BeforeValidator(lambda text: shlex.split(text) if isinstance(text, str) else text)]


class ControlSettings(Section):
    lifetime: Duration = 7 * 86400
    """How long after the latest `hpk up` the cluster ends its jobs and stops, as with `hpk down`. 0 means never."""
    address: IPv4Address | None = None
    """The address at which compute nodes reach this host. By default, what `hpk doctor` found, or the host name's."""
    start_timeout: Duration = Field(default=300, ge=1)
    """How long `hpk up` waits for the components."""
    certificate_lifetime: Duration = Field(default=365 * 86400, ge=60, le=3650 * 86400)
    """How long certificates are valid. They are renewed when a third of that is left."""
    backup_interval: Duration = 3600
    """How often the cluster's objects are backed up. 0 means never."""
    backups: int = Field(default=3, ge=0)
    """How many of the automatic backups are kept. With 0, hpk makes none."""
    apiserver_flags: Words = ()
    """Flags to add to kube-apiserver's, each as `--name=value`."""
    controller_manager_flags: Words = ()
    """Flags to add to kube-controller-manager's."""


class Settings(Section):
    slurm: SlurmSettings = SlurmSettings()
    pools: PoolSettings = PoolSettings()
    runtime: RuntimeSettings = RuntimeSettings()
    images: ImageSettings = ImageSettings()
    tools: ToolSettings = ToolSettings()
    volumes: VolumeSettings = VolumeSettings()
    network: NetworkSettings = NetworkSettings()
    pods: PodSettings = PodSettings()
    node: NodeSettings = NodeSettings()
    cluster: ControlSettings = ControlSettings()
