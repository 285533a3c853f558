"""The workflows in examples/argo and in the folder `workflows`, on Argo itself.

$ARGO_DIR names a folder with static builds of `workflow-controller` and `argoexec`, and with the CRDs
(argoproj.io_*.yaml) somewhere below it.
"""

import json
import os
from pathlib import Path
from typing import Any

import pytest

from tests.harness.cluster import Cluster
from tests.harness.factory import Factory
from tests.harness.lab import CHECKOUT
from tests.harness.waiting import eventually
from tests.images import mpi, workloads
from tests.images.argo import argo_image

ARGO_DIR = os.environ.get("ARGO_DIR", "").strip()
EXAMPLES = CHECKOUT / "examples"
CORNERS = Path(__file__).with_name("workflows")
PATIENCE = 600

pytestmark = [pytest.mark.skipif(not ARGO_DIR, reason="ARGO_DIR is not set"), pytest.mark.timeout(1500)]


@pytest.fixture(scope="module")
def argo(module_make: Factory) -> Cluster:
    folder, cluster = Path(ARGO_DIR), module_make.cluster()
    images = argo_image(folder, "workflow-controller", user="8737"), argo_image(folder, "argoexec")
    for image in (*images, workloads.minio, mpi.openmpi):
        image.load(cluster)
    # A source tree has each CRD twice, in full/ and in minimal/.
    crds = {path.name: path for path in sorted(folder.rglob("argoproj.io_*.yaml"))}
    assert crds, f"{folder} holds no CRDs"
    documents = "\n---\n".join(path.read_text() for path in crds.values())
    cluster.kubectl("apply", "--server-side", "-f", "-", stdin=documents)
    cluster.kubectl("apply", "-f", EXAMPLES / "argo/controller.yaml")
    cluster.run("helm", "install", "--wait", "--timeout=10m", "minio", EXAMPLES / "minio", timeout=PATIENCE)
    cluster.kubectl("rollout", "status", "deploy/workflow-controller", timeout=PATIENCE)
    return cluster


def path_of(name: str) -> str:
    return f"/apis/argoproj.io/v1alpha1/namespaces/default/workflows/{name}"


def submit(cluster: Cluster, name: str) -> None:
    cluster.kubectl("create", "-f", EXAMPLES / f"argo/{name}.yaml")


def finish(cluster: Cluster, name: str, phase: str = "Succeeded") -> Any:
    eventually(lambda: cluster.api(path_of(name))["status"]["finishedAt"], PATIENCE, f"the workflow {name}")
    status = cluster.api(path_of(name))["status"]
    assert status["phase"] == phase, [(node["name"], node.get("message")) for node in status["nodes"].values()]
    return status


def steps(status: Any) -> dict[str, Any]:
    return {node["displayName"]: node for node in status["nodes"].values() if node["type"] == "Pod"}


def pods_of(cluster: Cluster, workflow: str, template: str) -> list[str]:
    names = (pod["metadata"]["name"] for pod in cluster.pods(f"workflows.argoproj.io/workflow={workflow}"))
    return [name for name in names if name.startswith(f"{workflow}-{template}-")]


def test_sweep_gives_one_result_for_each_mpi_step(argo: Cluster) -> None:
    submit(argo, "sweep")
    done = steps(finish(argo, "sweep"))
    expected = [f"ranks={ranks} sum=500500" for ranks in (1, 2, 4)]
    outputs = [done[name]["outputs"] for name in ("sum(0:1)", "sum(1:2)", "sum(2:4)")]
    assert [json.loads(output["result"]) for output in outputs] == expected
    assert all(output["artifacts"][0]["s3"]["key"] for output in outputs)
    (report,) = pods_of(argo, "sweep", "report")
    (line,) = (line for line in argo.logs(report, "-c", "main").splitlines() if line.startswith("["))
    print(line)
    assert json.loads(line) == expected


def test_dag_passes_parameters_and_artifacts(argo: Cluster) -> None:
    submit(argo, "dag")
    status = finish(argo, "dag")
    assert [steps(status)[name]["outputs"]["parameters"][0]["value"] for name in ("odd", "even")] == ["2500", "2550"]
    assert status["outputs"]["parameters"] == [{"name": "total", "value": "5050"}]


def test_steps_share_a_volume(argo: Cluster) -> None:
    submit(argo, "shared-volume")
    finish(argo, "shared-volume")
    assert any("left\nright\n" in argo.logs(pod, "-c", "main") for pod in pods_of(argo, "shared-volume", "shell"))


def test_outputs_are_collected_after_the_last_rank(argo: Cluster) -> None:
    argo.kubectl("create", "-f", CORNERS / "late-rank.yaml")
    (parameter,) = steps(finish(argo, "late-rank"))["late-rank"]["outputs"]["parameters"]
    assert parameter["value"].splitlines() == ["rank 0", "rank 1"]


def test_all_ranks_wait_for_their_containers_dependency(argo: Cluster) -> None:
    argo.kubectl("create", "-f", CORNERS / "ranks-in-container-set.yaml")
    finish(argo, "ranks-in-container-set")
    assert argo.logs("ranks-in-container-set", "-c", "main").splitlines().count("ready") == 2


def test_argoexec_itself_does_not_count_against_a_small_limit(argo: Cluster) -> None:
    argo.kubectl("create", "-f", CORNERS / "small-limit.yaml")
    finish(argo, "small-limit")


def test_a_failed_step_is_retried(argo: Cluster) -> None:
    submit(argo, "retry")
    attempts = steps(finish(argo, "retry"))
    assert [attempts[f"retry({n})"]["outputs"]["exitCode"] for n in range(3)] == ["7", "7", "0"]
    assert "exit code 7" in attempts["retry(0)"]["message"]


def test_stopping_ends_the_jobs_and_runs_the_exit_handler(argo: Cluster) -> None:
    submit(argo, "stop")
    eventually(lambda: len(pods_of(argo, "stop", "work")) == 2)
    pods = pods_of(argo, "stop", "work")
    eventually(lambda: sum(argo.logs(pod, "-c", "main").count("working") for pod in pods) == 3, PATIENCE)
    jobs = {argo.job_id(pod) for pod in pods}
    argo.api(path_of("stop"), "PATCH", {"spec": {"shutdown": "Stop"}})
    assert steps(finish(argo, "stop", "Failed"))["stop.onExit"]["phase"] == "Succeeded"
    for pod in pods:
        argo.wait_phase(pod, "Failed")
        assert "stopping" in argo.logs(pod, "-c", "main")
    eventually(lambda: jobs.isdisjoint(job[0] for job in argo.lab.jobs()), what="the jobs to end")
