"""What the probe job's result means: the findings about a compute node, and what to do about each gap."""

import ipaddress
from collections.abc import Iterator, Sequence

from hpk.base.units import format_size
from hpk.commands.doctor.finding import Finding
from hpk.commands.doctor.probe import SCRATCH
from hpk.config.settings import Settings
from hpk.controlplane.survey import ProbeResult, Scratch

_ROOMY = 2 << 30


def check_node(result: ProbeResult) -> Iterator[Finding]:
    yield Finding("Compute node", "ok", f"{result.node} ({result.system})")
    if result.unseen:
        advice = "Put HPK_HOME, HPK_TOOLS, images.folder and volumes.folder on a filesystem that all nodes share."
        yield Finding("Shared folders", "fault", f"the node does not see {', '.join(result.unseen)}", advice)
    else:
        yield Finding("Shared folders", "ok", "the node sees hpk's home, tools, images and volumes")
    yield _apptainer(result)
    advice = f"Pods run through the site's Apptainer alone. {_ask_for_user_namespaces(result)}"
    yield _limit("User namespaces", result.user_namespaces, "allowed", advice)
    cure = "They need user namespaces." if result.user_namespaces else "Ask for user.max_net_namespaces above 0."
    yield _limit(
        "Network namespaces",
        result.network and ("closed with user namespaces" if result.user_namespaces else result.network),
        "allowed" + ("" if result.tun else "; without /dev/net/tun (docs/network.md says what is lost)"),
        f"Pods share the node's network, and Services are headless. {cure}",
    )
    if not result.user_namespaces:
        yield _limit("FUSE", result.fuse, "mounts images", "Each pod unpacks its images. Ask for access to /dev/fuse.")
        advice = "Writable layers use fuse-overlayfs or a copy, which is slower. Is runtime.scratch a local disk?"
        yield _limit("Overlay mounts", result.overlay, "allowed", advice)
    yield _scratch(result)


def check_users(result: ProbeResult, settings: Settings) -> Finding:
    """Most sites give no range, and pods need none unless the settings say so."""
    if not result.many_users:
        use = "" if settings.runtime.users == "many" else "; for real users in pods, set runtime.users=many"
        return Finding("Many users", "ok", f"allowed by your subuid range{use}")
    if settings.runtime.users == "many":
        advice = "Set runtime.users=one, or ask the site for subuid and subgid ranges, as for Podman."
        return Finding("Many users", "fault", result.many_users, advice)
    return Finding("Many users", "ok", f"not allowed, so each container has one user ({result.many_users})")


def check_addresses(settings: Settings, addresses: Sequence[str], reached: Sequence[str]) -> Iterator[Finding]:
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


def best_scratch(result: ProbeResult) -> Scratch | None:
    """A local disk comes first. Then a shared one, since what pods write to memory may count against their limits."""
    working = (each for each in result.writable if each.works)
    return min(working, key=lambda each: (not each.has(_ROOMY), each.in_memory, each.shared), default=None)


def _ask_for_user_namespaces(result: ProbeResult) -> str:
    if "apparmor" in result.closed_by:
        return f"{result.closed_by} closes user namespaces: ask for 0, or for an AppArmor profile that allows them."
    if result.closed_by:
        return f"{result.closed_by} closes user namespaces: ask for a value above 0."
    return "Ask the site to allow user namespaces (user.max_user_namespaces, or its seccomp or SELinux policy)."


def _apptainer(result: ProbeResult) -> Finding:
    advice = "Set runtime.apptainer to the site's own, with runtime.prologue for its module"
    if result.user_namespaces and not result.site_apptainer:
        return Finding(
            "Apptainer", "fault", "the node has neither user namespaces nor an Apptainer of its own", f"{advice}."
        )
    if result.apptainer:
        advice += "." if result.user_namespaces else ", or set runtime.parent=unshare."
        return Finding("Apptainer", "fault", result.apptainer, advice)
    return Finding("Apptainer", "ok", f"{result.apptainer_version}; the pods' parent is {result.parent}")


def _scratch(result: ProbeResult) -> Finding:
    used, best = result.scratch, best_scratch(result)
    facts = [
        used.type,
        *(["noexec"] if used.noexec else []),
        *([f"{format_size(used.free)} free"] if used.free else []),
    ]
    text = f"{used.path} ({', '.join(facts)})"
    if not used.noexec and any(each.path == "/tmp" and each.noexec for each in result.writable):
        text += "; /tmp is noexec"
    is_disk = best and best.has(_ROOMY) and not best.in_memory and not best.shared
    cure = "Set runtime.scratch to a node-local disk" + (f", such as {best.path}." if best and is_disk else ".")
    if not used.works:
        loss = "Programs in emptyDirs cannot run." if used.noexec else "Pods have next to no room to write."
        return Finding(SCRATCH, "limit", text, f"{loss} `hpk doctor --fix` sets runtime.scratch to another folder.")
    if used.in_memory:
        return Finding(SCRATCH, "limit", text, f"What pods write may count as their job's memory. {cure}")
    if used.shared:
        return Finding(SCRATCH, "limit", text, f"A shared filesystem makes a slow writable layer. {cure}")
    if not used.has(_ROOMY):
        return Finding(SCRATCH, "limit", text, f"That is little for writable layers and emptyDirs. {cure}")
    return Finding(SCRATCH, "ok", text)


def _limit(topic: str, obstacle: str, fine: str, advice: str) -> Finding:
    return Finding(topic, "limit", obstacle, advice) if obstacle else Finding(topic, "ok", fine)
