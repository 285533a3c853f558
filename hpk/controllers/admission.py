"""What the webhook changes. Each function returns a merge patch, and warnings for whoever made the request."""

from hpk.base.records import Json

PROVISIONED_BY = "pv.kubernetes.io/provisioned-by"
STATIC = "hpk.io/static"
_ONLY_WITH_AN_ADDRESS = (
    "allocateLoadBalancerNodePorts",
    "externalTrafficPolicy",
    "healthCheckNodePort",
    "loadBalancerClass",
    "loadBalancerSourceRanges",
)


def make_headless(service: Json, old: Json | None) -> tuple[Json, list[str]]:
    spec, warnings = service["spec"], []
    kind, ports = spec.get("type", "ClusterIP"), spec.get("ports", [])
    if kind == "ExternalName" or (old and old["spec"].get("clusterIP", "None") != "None"):
        return {}, []  # an address cannot be taken from a Service that got one in another network mode
    patch: Json = {"clusterIP": "None", "clusterIPs": ["None"]}
    if kind != "ClusterIP":
        warnings.append(f"this network has no {kind} Services, so it becomes a headless ClusterIP Service")
        patch |= {key: None for key in _ONLY_WITH_AN_ADDRESS if key in spec} | {"type": "ClusterIP"}
        patch["ports"] = [{key: value for key, value in port.items() if key != "nodePort"} for port in ports]
    if spec.get("clusterIP") != "None":
        warnings += [
            f"this Service is made headless, so port {port['port']} does not lead to targetPort "
            f"{port['targetPort']}: clients must connect to the targetPort"
            for port in ports
            if "port" in port and port.get("targetPort") not in (port["port"], None, 0, "")
        ]
    return {"spec": patch}, warnings


def protect_volume(volume: Json) -> tuple[Json, list[str]]:
    """The controller manager would empty a static hostPath volume by itself, wherever its path leads."""
    policy = volume["spec"].get("persistentVolumeReclaimPolicy")
    patch: Json = {"metadata": {"annotations": {PROVISIONED_BY: STATIC}}}
    if policy == "Recycle":
        patch = {"spec": {"persistentVolumeReclaimPolicy": "Retain"}}
    return patch, [f"hpk removes only folders that it made, so the reclaim policy {policy} keeps this volume's files"]
