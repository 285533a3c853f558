"""The part of a pod's network plan that follows from the pod and the settings alone."""

from hpk.base.records import Json
from hpk.base.units import parse_switch
from hpk.config.cluster import ClusterInfo
from hpk.config.settings import NetworkSettings, parse_ports
from hpk.model.cause import RefusedError
from hpk.model.network import Dns, NetworkPlan
from hpk.model.policy import Party, Policy, Rule

FAST_PATH = "slurm-job.hpk.io/fast-path"


def cluster_plan(info: ClusterInfo, api_ip: str) -> NetworkPlan:
    """What all members of the pod network have in common."""
    settings = info.settings.network
    return NetworkPlan(
        mode=info.network.mode,
        fast_path=parse_switch(settings.fast_path),  # None for auto
        may_fall_back=settings.mode == "auto",
        pod_cidr=settings.pod_cidr,
        service_cidr=settings.service_cidr,
        api_ip=api_ip,
        joined=info.joined,
        interface=settings.interface,
        cni=settings.cni,
        policy=Policy(outside=_egress_rules(settings)),
    )


def fast_path_of(pod: Json, namespace: Json, default: bool | None) -> bool | None:
    """None leaves the choice to the node's kernel. `namespace` is the metadata of the pod's namespace."""
    value = (namespace.get("annotations", {}) | pod["metadata"].get("annotations", {})).get(FAST_PATH)
    if value is None:
        return False if _administers_network(pod["spec"]) else default
    if (choice := parse_switch(value)) is None and value.strip().lower() != "auto":
        raise RefusedError("InvalidAnnotation", f"{FAST_PATH} is {value!r}; it must be on, off or auto")
    return choice


def aliases_of(spec: Json) -> tuple[tuple[str, tuple[str, ...]], ...]:
    return tuple((alias["ip"], tuple(alias.get("hostnames", ()))) for alias in spec.get("hostAliases", ()))


def dns_of(spec: Json) -> Dns:
    policy, config = spec.get("dnsPolicy", "ClusterFirst"), spec.get("dnsConfig", {})
    from_node = policy == "Default" or (policy == "ClusterFirst" and spec.get("hostNetwork"))
    return Dns(
        "none" if policy == "None" else "node" if from_node else "cluster",
        tuple(config.get("nameservers", ())),
        tuple(config.get("searches", ())),
        tuple(":".join(filter(None, (option["name"], option.get("value")))) for option in config.get("options", ())),
    )


def _administers_network(spec: Json) -> bool:
    """Such a pod gets no fast path, whose connections would bypass the pod's own routes and firewall rules."""
    contexts = [entry.get("securityContext", {}) for entry in spec.get("initContainers", []) + spec["containers"]]
    added = {name.upper().removeprefix("CAP_") for c in contexts for name in c.get("capabilities", {}).get("add", ())}
    capable = any(context.get("privileged") for context in contexts) or bool(added & {"NET_ADMIN", "ALL"})
    return capable and not spec.get("hostNetwork")  # No container can change the node's network.


def _egress_rules(settings: NetworkSettings) -> tuple[tuple[bool, Rule], ...]:
    return tuple(
        (rule.action == "allow", Rule((Party(rule.cidr),), tuple(p for text in rule.ports for p in parse_ports(text))))
        for rule in settings.egress
    )
