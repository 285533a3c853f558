"""The checks of `hpk doctor`, in the order of its report, and what to do about each gap."""

import asyncio
import fcntl
import ipaddress
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import Literal

from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.base.units import format_size
from hpk.commands.doctor.probe import ProbeError, ProbeJob
from hpk.commands.home import Home
from hpk.commands.launch import ensure_tools
from hpk.commands.progress import detail
from hpk.config.settings import Settings
from hpk.controlplane import host
from hpk.controlplane.folder import create
from hpk.controlplane.survey import ProbeResult, filesystem_type
from hpk.model.flags import Flags
from hpk.podnet.modes import choice
from hpk.slurm.client import interactive_client
from hpk.state.files import write_atomically

SHARED_FILESYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "panfs", "wekafs")


@frozen
class Finding:
    topic: str
    level: Literal["ok", "limit", "fault"]  # with a limit pods run, but lose something
    text: str
    advice: str = ""


def examine(home: Home, settings: Settings, flags: Flags, timeout: int) -> Iterator[Finding]:
    """Also stores what the next `hpk up` needs to know: the network mode, and the address that nodes reach."""
    create(home.cluster)
    yield _home(home)
    try:
        ensure_tools(home)
        yield Finding("Tools", "ok", str(home.tools))
    except HpkError as error:
        yield Finding("Tools", "fault", str(error), "Set HPK_TOOLS to a folder that was installed on another machine.")
        return
    slurm = _slurm()
    yield slurm
    if slurm.level != "ok":
        detail("Trying this host in the place of a compute node")
    addresses = host.addresses(str(settings.cluster.address or ""))
    shared = list(dict.fromkeys(filter(None, (home.cluster.root, home.images_for(settings), settings.volumes.folder))))
    job_flags = flags if slurm.level == "ok" else None
    probe = ProbeJob(settings, home.tools, shared, addresses, job_flags, timeout)
    try:
        result, reached = probe.run()
    except ProbeError as error:
        yield Finding(error.topic, "fault", str(error), error.advice)
        return
    yield from _node(result)
    yield from _addresses(settings, addresses, reached)
    choice.remember(home.cluster, choice.Finding(result.node, result.network))
    if reached:
        write_atomically(home.cluster.reachable, reached[0].encode())
    network = choice.choose(settings, home.cluster)
    fast = network.mode == "overlay" and result.fast_path and settings.network.fast_path != "off"
    yield Finding("Network mode", "ok", f"{network.mode}{', with the fast path' if fast else ''} ({network.reason})")


def _home(home: Home) -> Finding:
    free = shutil.disk_usage(home.root).free
    text = f"{home.root} ({filesystem_type(home.root)}, {format_size(free)} free)"
    try:
        with tempfile.TemporaryFile(dir=home.root) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        advice = "etcd needs flock, if only within one host (Lustre's localflock will do). Move HPK_HOME."
        return Finding("Home", "fault", f"cannot lock a file in {text}: {error.strerror}", advice)
    if free < 1 << 30:
        return Finding(
            "Home", "limit", text, "Tools, etcd and a few images need over 1Gi. Make room, or move HPK_HOME."
        )
    return Finding("Home", "ok", text)


def _slurm() -> Finding:
    slurm = interactive_client(30)
    if not (version := asyncio.run(slurm.version())).ok:
        return Finding("Slurm", "fault", version.complaint, "Load Slurm's module, or use `hpk up --local`.")
    if not (listing := asyncio.run(slurm.partition_names())).ok:
        return Finding("Slurm", "fault", listing.complaint, "Slurm does not answer. Try later, or ask the site.")
    return Finding("Slurm", "ok", f"{version.out.strip()}; partitions: {' '.join(listing.out.split())}")


def _node(result: ProbeResult) -> Iterator[Finding]:
    yield Finding("Compute node", "ok", f"{result.node} ({result.system})")
    if result.unseen:
        advice = "Put HPK_HOME, HPK_TOOLS, images.folder and volumes.folder on a filesystem that all nodes share."
        yield Finding("Shared folders", "fault", f"the node does not see {', '.join(result.unseen)}", advice)
    else:
        yield Finding("Shared folders", "ok", "the node sees hpk's home, tools, images and volumes")
    yield _apptainer(result)
    yield _limit(
        "User namespaces",
        result.user_namespaces,
        "allowed",
        "Pods run through the site's Apptainer alone. Ask for user.max_user_namespaces above 0.",
    )
    yield _limit(
        "Network namespaces",
        result.network,
        "allowed" + ("" if result.tun else "; without /dev/net/tun (docs/network.md says what is lost)"),
        "Pods share the node's network, and Services are headless. Ask for user.max_net_namespaces above 0.",
    )
    if not result.user_namespaces:
        yield _limit("FUSE", result.fuse, "mounts images", "Each pod unpacks its images. Ask for access to /dev/fuse.")
        advice = "Writable layers use fuse-overlayfs or a copy, which is slower. Is runtime.scratch a local disk?"
        yield _limit("Overlay mounts", result.overlay, "allowed", advice)
    yield _scratch(result)


def _addresses(settings: Settings, addresses: Sequence[str], reached: Sequence[str]) -> Iterator[Finding]:
    chosen = settings.cluster.address
    if chosen and reached and str(chosen) not in reached:
        yield Finding("Way back", "limit", f"the node does not reach {chosen}", f"Set cluster.address to {reached[0]}.")
    elif reached:
        yield Finding("Way back", "ok", f"the node reaches this host at {reached[0]}")
    else:
        advice = "Pods run and logs arrive, but exec, DNS and the API do not work in them. Use `hpk up --as-job`."
        yield Finding("Way back", "limit", f"the node cannot connect to {', '.join(addresses)}", advice)
    for key in ("pod_cidr", "service_cidr"):
        used = ipaddress.ip_network(getattr(settings.network, key))
        if clash := [address for address in addresses if ipaddress.ip_address(address) in used]:
            advice = f"Pods cannot reach hosts in that range. Set network.{key} to one that the site does not use."
            yield Finding("Address ranges", "limit", f"{used} holds this host's address {clash[0]}", advice)


def _apptainer(result: ProbeResult) -> Finding:
    if result.apptainer:
        advice = "Set runtime.apptainer to the site's own, with runtime.prologue for its module"
        advice += "." if result.user_namespaces else ", or set runtime.parent=unshare."
        return Finding("Apptainer", "fault", result.apptainer, advice)
    return Finding("Apptainer", "ok", f"{result.apptainer_version}; the pods' parent is {result.parent}")


def _scratch(result: ProbeResult) -> Finding:
    text = f"{result.scratch} ({result.scratch_type}, {format_size(result.scratch_free)} free)"
    cure = "Set runtime.scratch to a node-local disk."
    if result.scratch_type == "tmpfs":
        return Finding("Scratch space", "limit", text, f"What pods write may count as their job's memory. {cure}")
    if result.scratch_type.startswith(SHARED_FILESYSTEMS):
        return Finding("Scratch space", "limit", text, f"A shared filesystem makes a slow writable layer. {cure}")
    if result.scratch_free < 2 << 30:
        return Finding("Scratch space", "limit", text, f"That is little for writable layers and emptyDirs. {cure}")
    return Finding("Scratch space", "ok", text)


def _limit(topic: str, obstacle: str, fine: str, advice: str) -> Finding:
    return Finding(topic, "limit", obstacle, advice) if obstacle else Finding(topic, "ok", fine)
