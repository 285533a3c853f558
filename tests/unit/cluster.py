"""A cluster's description, for tests that start none."""

from hpk.base.records import Json
from hpk.config.cluster import ClusterInfo


def cluster_info(settings: Json) -> ClusterInfo:
    return ClusterInfo.model_validate(
        {
            "id": "c1",
            "host": "login",
            "address": "login",
            "ports": dict.fromkeys(("apiserver", "kubelet", "link", "dns", "webhook"), 1),
            "backend": "slurm",
            "network": {"mode": "overlay", "reason": "", "headless": False},
            "settings": settings,
        }
        | dict.fromkeys(("tools", "images", "volumes", "sockets"), "/nowhere")
    )
