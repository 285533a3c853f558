"""The control plane mends itself when it hangs or loses its sockets, and says why when it cannot start."""

import json

import pytest

from tests.harness.cluster import pod_manifest
from tests.harness.waiting import eventually


@pytest.fixture(scope="module")
def own(module_make):
    cluster = module_make.cluster()
    cluster.apply(pod_manifest("bystander", "echo begun; sleep 3600"))
    cluster.wait_ready("bystander")
    return cluster


def sockets_of(cluster):
    return json.loads(cluster.lab.outside(cluster.state / "cluster.json").read_text())["sockets"]


def assert_works(cluster):
    assert cluster.logs("bystander") == "begun\n"
    assert eventually(lambda: cluster.exec("bystander", "echo alive")) == "alive"


def test_a_cleaned_tmp_is_mended(own):
    own.run("rm", "-rf", sockets_of(own))
    eventually(lambda: own.logs("bystander"))
    assert_works(own)
    assert own.run("stat", "--format=%a", sockets_of(own)).stdout == "700\n"
    own.run("rm", f"{sockets_of(own)}/egress")
    own.up()
    assert_works(own)


def test_a_kubelet_that_loses_its_socket_ends_even_if_the_supervisor_does_not_notice(own):
    components = own.status()["components"]
    kubelet, supervisor = components["kubelet"]["pid"], components["supervisor"]["pid"]
    own.run("kill", "-STOP", supervisor)
    try:
        own.run("rm", f"{sockets_of(own)}/egress")
        eventually(lambda: own.run("ps", "-o", "stat=", kubelet).stdout.startswith("Z"))
    finally:
        own.run("kill", "-CONT", supervisor)
    own.up()
    assert_works(own)


def test_a_hung_kubelet_is_shown_and_restarted(own):
    hung = own.status()["components"]["kubelet"]["pid"]
    own.run("kill", "-STOP", hung)
    eventually(lambda: "kubelet is not responding" in own.hpk("status").stdout)
    own.up()
    components = own.status()["components"]
    assert components["kubelet"]["pid"] != hung and components["apiserver"]["restarts"] == 0
    assert_works(own)


def test_a_folder_of_sockets_that_another_user_has_taken_is_never_used(own):
    taken, supervisor = sockets_of(own), own.status()["components"]["supervisor"]["pid"]
    own.run("kill", "-STOP", supervisor)
    own.lab.sh(f"rm -rf {taken}; install -d -o bob -m 777 {taken}; kill -CONT {supervisor}", user="root")
    assert "someone else has taken" in eventually(lambda: own.status()["stopped_because"])
    own.up()
    assert sockets_of(own) != taken
    assert_works(own)


def test_a_component_that_cannot_start_is_told_by_its_cause(own):
    failed = own.up({"cluster.apiserver_flags": ["--nonsense"]}, check=False)
    assert failed.returncode and "unknown flag: --nonsense\n  Check cluster.apiserver_flags" in failed.stderr
