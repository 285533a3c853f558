"""What `hpk doctor` makes of what it saw, and what to do about each gap."""

import ipaddress
from collections.abc import Iterator, Sequence
from typing import Literal

from hpk.base.frozen import frozen
from hpk.base.units import format_size
from hpk.config.settings import Settings
from hpk.controlplane.survey import Answer

SHARED_FILESYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "panfs", "wekafs")


@frozen
class Finding:
    topic: str
    level: Literal["ok", "limit", "fault"]  # with a limit pods run, but lose something
    text: str
    advice: str = ""


def about_node(answer: Answer) -> Iterator[Finding]:
    yield Finding("Compute node", "ok", f"{answer.node} ({answer.system})")
    if answer.unseen:
        advice = "Put HPK_HOME, HPK_TOOLS, images.folder and volumes.folder on a filesystem that all nodes share."
        yield Finding("Shared folders", "fault", f"the node does not see {', '.join(answer.unseen)}", advice)
    else:
        yield Finding("Shared folders", "ok", "the node sees hpk's home, tools, images and volumes")
    yield _apptainer(answer)
    yield _limit(
        "User namespaces",
        answer.user_namespaces,
        "allowed",
        "Pods run through the site's Apptainer alone. Ask for user.max_user_namespaces above 0.",
    )
    yield _limit(
        "Network namespaces",
        answer.network,
        "allowed" + ("" if answer.tun else "; without /dev/net/tun (docs/network.md says what is lost)"),
        "Pods share the node's network, and Services are headless. Ask for user.max_net_namespaces above 0.",
    )
    if not answer.user_namespaces:
        yield _limit("FUSE", answer.fuse, "mounts images", "Each pod unpacks its images. Ask for access to /dev/fuse.")
        advice = "Writable layers use fuse-overlayfs or a copy, which is slower. Is runtime.scratch a local disk?"
        yield _limit("Overlay mounts", answer.overlay, "allowed", advice)
    yield _scratch(answer)


def about_addresses(settings: Settings, addresses: Sequence[str], reached: Sequence[str]) -> Iterator[Finding]:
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


def _apptainer(answer: Answer) -> Finding:
    if answer.apptainer:
        advice = "Set runtime.apptainer to the site's own, with runtime.prologue for its module"
        advice += "." if answer.user_namespaces else ", or set runtime.parent=unshare."
        return Finding("Apptainer", "fault", answer.apptainer, advice)
    return Finding("Apptainer", "ok", f"{answer.apptainer_version}; the pods' parent is {answer.parent}")


def _scratch(answer: Answer) -> Finding:
    text = f"{answer.scratch} ({answer.scratch_type}, {format_size(answer.scratch_free)} free)"
    cure = "Set runtime.scratch to a node-local disk."
    if answer.scratch_type == "tmpfs":
        return Finding("Scratch space", "limit", text, f"What pods write may count as their job's memory. {cure}")
    if answer.scratch_type.startswith(SHARED_FILESYSTEMS):
        return Finding("Scratch space", "limit", text, f"A shared filesystem makes a slow writable layer. {cure}")
    if answer.scratch_free < 2 << 30:
        return Finding("Scratch space", "limit", text, f"That is little for writable layers and emptyDirs. {cure}")
    return Finding("Scratch space", "ok", text)


def _limit(topic: str, obstacle: str, fine: str, advice: str) -> Finding:
    return Finding(topic, "limit", obstacle, advice) if obstacle else Finding(topic, "ok", fine)
