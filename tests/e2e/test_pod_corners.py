"""Corners of a pod's life that only the real API server and the real runtime can show."""

import pytest

from tests.harness.cluster import BUSYBOX, pod_manifest

POLITE = "trap 'exit 0' TERM; touch /tmp/up; while :; do sleep 0.2; done"


def busybox(name, script, **fields):
    return {"name": name, "image": BUSYBOX, "command": ["sh", "-ec", script], **fields}


def entry(pod, name):
    return next(each for each in pod["status"]["containerStatuses"] if each["name"] == name)


@pytest.fixture(scope="module")
def corners(module_cluster):
    liveness = {"exec": {"command": ["test", "!", "-e", "/tmp/sick"]}, "periodSeconds": 1, "timeoutSeconds": 60}
    containers = [
        busybox("probed", POLITE, livenessProbe=liveness | {"failureThreshold": 1}),
        busybox("replaced", POLITE, readinessProbe={"exec": {"command": ["cat", "/tmp/up"]}, "periodSeconds": 1}),
        busybox("user", "sleep 3600", securityContext={"runAsUser": 1000}),
    ]
    module_cluster.apply(
        pod_manifest("p", containers=containers, restartPolicy="OnFailure", terminationGracePeriodSeconds=60),
        pod_manifest("on-node", "hostname; hostname -i", hostNetwork=True),
    )
    module_cluster.wait_ready("p")
    return module_cluster


def test_a_container_that_the_agent_stops_restarts_though_it_exits_with_zero(corners):
    """The API server refuses every later status once it has seen such a container as terminated."""
    corners.exec("p", "until [ -e /tmp/up ]; do sleep 0.1; done; touch /tmp/sick", "-c", "probed", check=False)
    corners.kubectl("set", "image", "pod/p", "replaced=parity/layers:1")
    for name in ("probed", "replaced"):
        pod = corners.wait_for(
            "p", lambda pod, name=name: entry(pod, name)["restartCount"] and entry(pod, name)["ready"]
        )
        assert entry(pod, name)["lastState"]["terminated"]["exitCode"] == 0


def test_a_user_other_than_root_sees_the_pods_interface_in_sys(corners):
    address, link = corners.exec("p", "cat /sys/class/net/eth0/address; ip -o link show eth0", "-c", "user").split("\n")
    assert address in link


def test_no_signal_is_ignored_or_blocked_in_a_container_or_an_exec(corners):
    corners.apply(pod_manifest("signals", containers=[busybox("main", "", command=["sleep", "3600"])]))
    corners.wait_ready("signals")
    masks = corners.kubectl("exec", "signals", "--", "grep", "-h", "^Sig[IB]", "/proc/1/status", "/proc/self/status")
    assert masks.stdout.split()[1::2] == ["0" * 16] * 4


def test_a_pod_on_the_nodes_network_has_a_name_that_resolves(corners):
    pod = corners.wait_phase("on-node", "Succeeded")
    name, address = corners.logs("on-node").split()
    assert (name in ("n1", "n2"), address) == (True, pod["status"]["hostIP"])
