"""The environment of the control plane's Go programs."""

import os
import subprocess

import pytest

from hpk.controlplane.components import control_plane
from hpk.controlplane.supervisor import Component
from hpk.state.layout import ClusterFolder
from tests.unit.cluster import cluster_info


def go_programs(root) -> list[Component]:
    return [each for each in control_plane(ClusterFolder(root), cluster_info({})) if not each.inherit]


def test_go_programs_take_few_threads_on_hundreds_of_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(384)))
    go = go_programs(tmp_path)
    assert [(each.env["GOMAXPROCS"], each.env["MALLOC_ARENA_MAX"]) for each in go] == [("4", "1")] * 4


def test_the_library_path_reaches_the_python_that_starts_etcd_but_not_etcd(tmp_path, monkeypatch):
    libraries = os.environ.get("LD_LIBRARY_PATH") or "/modules/python/lib"
    monkeypatch.setenv("LD_LIBRARY_PATH", libraries)
    etcd = go_programs(tmp_path)[0]
    assert etcd.env["LD_LIBRARY_PATH"] == libraries
    guard = etcd.argv[: etcd.argv.index(str(tmp_path)) + 1]
    seen = subprocess.check_output([*guard, "/bin/sh", "-c", "env"], env=etcd.env, text=True, timeout=60)
    assert "GOMAXPROCS" in seen and "LD_LIBRARY_PATH" not in seen


@pytest.mark.parametrize(("machine", "consent"), [("aarch64", "arm64"), ("x86_64", None)])
def test_etcd_is_told_that_it_may_run_on_arm(tmp_path, monkeypatch, machine, consent):
    uname = os.uname_result((*os.uname()[:4], machine))
    monkeypatch.setattr(os, "uname", lambda: uname)
    assert go_programs(tmp_path)[0].env.get("ETCD_UNSUPPORTED_ARCH") == consent
