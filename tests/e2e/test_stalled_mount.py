"""A part of the shared filesystem stops answering on the login node, and only the pods that need it are delayed."""

import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.harness.cluster import Cluster, pod_manifest
from tests.harness.factory import Factory
from tests.harness.waiting import eventually

LEASE = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/hpk-kubelet"
UNCACHED = "allow_other,attr_timeout=0,entry_timeout=0,negative_timeout=0"
ON_CUE = "echo before; until [ -e /tmp/cue ]; do sleep 0.2; done; echo after"


@pytest.fixture(scope="module")
def site(module_make: Factory) -> Cluster:
    return module_make.cluster()


@contextlib.contextmanager
def stalled(cluster: Cluster, folder: Path) -> Iterator[None]:
    """Every access to `folder` from the login node blocks, as on a hard NFS mount whose server is away."""
    lab = cluster.lab
    with lab.spawn("bindfs", "-f", "-o", UNCACHED, folder, folder, user="root") as entered:
        eventually(lambda: f" {folder} " in lab.out("cat", "/proc/mounts"), what="the mount")
        # nsenter forks to enter the node's PID namespace, so bindfs is its only child.
        bindfs = int(Path(f"/proc/{entered.pid}/task/{entered.pid}/children").read_text())
        os.kill(bindfs, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(bindfs, signal.SIGCONT)
            entered.send_signal(signal.SIGCONT)  # nsenter stops itself when its child stops.
            lab.run("umount", "--lazy", folder, user="root")
        # It serves the calls that were blocked, and ends when the last of its files is closed.
        eventually(lambda: entered.poll() is not None, what="bindfs to end")


def with_config_map(name: str) -> dict:
    """The kubelet must write into this pod's folder whenever the ConfigMap of the same name changes."""
    manifest = pod_manifest(name, ON_CUE, volumes=[{"name": "config", "configMap": {"name": name}}])
    manifest["spec"]["containers"][0]["volumeMounts"] = [{"name": "config", "mountPath": "/config"}]
    return manifest


def set_config_map(cluster: Cluster, name: str, text: str) -> None:
    cluster.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"text": text}})


def start(cluster: Cluster, name: str) -> Path:
    """Returns the folder of the running pod."""
    set_config_map(cluster, name, "first")
    cluster.apply(with_config_map(name))
    return cluster.state / "pods" / cluster.wait_ready(name)["metadata"]["uid"]


def kubelet_pid(cluster: Cluster) -> int:
    return cluster.status()["components"]["kubelet"]["pid"]


def wait_for_renewals(cluster: Cluster, count: int) -> None:
    seen = set()

    def renewed() -> bool:
        seen.add(cluster.api(LEASE)["spec"]["renewTime"])
        return len(seen) > count

    eventually(renewed, what=f"{count} renewals of the Node's lease")


def assert_it_caught_up(cluster: Cluster, name: str, job: str) -> None:
    eventually(lambda: cluster.exec(name, "cat /config/text") == "second", what="the delayed update of the volume")
    cluster.exec(name, "touch /tmp/cue", check=False)
    cluster.wait_phase(name, "Succeeded")
    assert cluster.logs(name) == "before\nafter\n"
    assert cluster.job_id(name) == job


def test_one_stalled_pod_folder_delays_no_other_pod(site: Cluster) -> None:
    site.apply(pod_manifest("bystander"))
    folder = start(site, "stuck")
    site.wait_ready("bystander")
    job, kubelet = site.job_id("stuck"), kubelet_pid(site)
    with stalled(site, folder):
        set_config_map(site, "stuck", "second")
        wait_for_renewals(site, 2)
        site.apply(pod_manifest("other", "echo ran"))
        site.wait_phase("other", "Succeeded")
        assert site.logs("other") == "ran\n"
        assert site.exec("bystander", "echo alive") == "alive"
        site.kubectl("delete", "pod", "other", "bystander", "--wait=false")
        site.wait_gone("other"), site.wait_gone("bystander")
        wait_for_renewals(site, 1)
    assert_it_caught_up(site, "stuck", job)
    assert kubelet_pid(site) == kubelet


def test_the_node_stays_ready_while_all_pod_folders_are_stalled(site: Cluster) -> None:
    folder = start(site, "running")
    job, kubelet = site.job_id("running"), kubelet_pid(site)
    with stalled(site, folder.parent):
        set_config_map(site, "running", "second")
        site.apply(pod_manifest("late", "echo ran"))
        wait_for_renewals(site, 5)  # That is longer than the lease lasts.
    site.wait_phase("late", "Succeeded")
    assert site.logs("late") == "ran\n"
    assert_it_caught_up(site, "running", job)
    assert kubelet_pid(site) == kubelet
