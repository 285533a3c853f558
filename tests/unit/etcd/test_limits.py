"""The control plane's share of a large login node."""

import os

from hpk.config.cluster import ClusterInfo
from hpk.controlplane.components import control_plane
from hpk.state.layout import ClusterFolder


def test_go_programs_take_few_threads_on_hundreds_of_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(384)))
    info = ClusterInfo.model_validate(
        {
            "id": "c1",
            "host": "login",
            "address": "login",
            "ports": dict.fromkeys(("apiserver", "kubelet", "link", "dns", "webhook"), 1),
            "backend": "slurm",
            "network": {"mode": "overlay", "reason": "", "headless": False},
            "settings": {},
        }
        | dict.fromkeys(("tools", "images", "volumes", "sockets"), "/nowhere")
    )
    go = [each for each in control_plane(ClusterFolder(tmp_path), info) if not each.inherit]
    assert [(each.env["GOMAXPROCS"], each.env["MALLOC_ARENA_MAX"]) for each in go] == [("4", "1")] * 4
