"""A pod's job and plan follow its Namespace and the settings, and what it held is freed."""

import json

import pytest

from tests.harness.cluster import pod_manifest
from tests.harness.waiting import eventually

PARTITION = "slurm-job.hpk.io/partition"


@pytest.fixture(scope="module")
def own(module_make):

    return module_make.cluster({"slurm.flags": "--mem=4G"})


def test_a_refused_pod_starts_when_its_namespace_is_mended(own):
    cluster = own.in_new_namespace()
    cluster.kubectl("annotate", "namespace", cluster.namespace, f"{PARTITION}=mian")
    cluster.apply(pod_manifest("server", restartPolicy="Always"))
    cluster.wait_for("server", lambda pod: pod["status"]["reason"] == "SlurmRefused")
    cluster.kubectl("annotate", "--overwrite", "namespace", cluster.namespace, f"{PARTITION}=debug")
    cluster.wait_ready("server")
    assert [cluster.job_id("server"), "debug"] in cluster.lab.jobs(columns="%i %P")
    cluster.delete_namespace()


def test_a_container_without_a_limit_is_told_the_memory_of_its_job(own):
    manifest = pod_manifest("limit", "echo $LIMIT")
    reference = {"resourceFieldRef": {"resource": "limits.memory", "divisor": "1Mi"}}
    manifest["spec"]["containers"][0]["env"] = [{"name": "LIMIT", "valueFrom": reference}]
    own.apply(manifest)
    own.wait_phase("limit", "Succeeded")
    assert own.logs("limit") == "4096\n"


def test_a_pod_that_is_deleted_while_the_kubelet_is_away_frees_its_address(own):
    own.apply(pod_manifest("leaver"))
    entry = own.lab.outside(own.state / "network" / own.wait_ready("leaver")["status"]["podIP"])
    eventually(entry.exists)
    kubelet = json.loads(max(own.lab.outside(own.state).glob("owners/*/owner.json")).read_text())["components"][
        "kubelet"
    ]
    own.run("kill", "-STOP", kubelet["pid"])
    own.kubectl("delete", "pod", "leaver", "--force")
    own.run("kill", "-KILL", kubelet["pid"])
    # The entries of an earlier kubelet expire after two minutes, which must not be what frees this one.
    eventually(lambda: not entry.exists(), timeout=110)
