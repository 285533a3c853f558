"""The examples of distributed training, with the real programs. docs/workloads.md says what the two folders hold."""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.e2e.test_gangs import slurm_jobs, wait_ended, wait_pods
from tests.harness.cluster import Cluster
from tests.harness.factory import Factory
from tests.harness.lab import CHECKOUT
from tests.harness.waiting import eventually
from tests.images import operators, spark

OPERATORS, PYTORCH = (os.environ.get(name, "").strip() for name in ("OPERATORS_DIR", "PYTORCH_DIR"))
EXAMPLES = CHECKOUT / "examples"
PATIENCE = 900

pytestmark = pytest.mark.timeout(2400)
needs_operators = pytest.mark.skipif(not OPERATORS, reason="OPERATORS_DIR is not set")


@pytest.fixture(scope="module")
def site(module_make: Factory) -> Cluster:
    return module_make.cluster()


def install_chart(cluster: Cluster, name: str, chart: str, *flags: str) -> None:
    shutil.copytree(Path(OPERATORS, chart), cluster.lab.outside(cluster.home / name), dirs_exist_ok=True)
    where = (name, cluster.home / name, f"--namespace={name}", "--create-namespace")
    cluster.run("helm", "install", *where, "--wait", "--timeout=10m", *flags, timeout=PATIENCE)


def wait_condition(cluster: Cluster, what: str, condition: str) -> None:
    cluster.kubectl("wait", what, f"--for={condition}", f"--timeout={PATIENCE}s", timeout=PATIENCE + 10)


@pytest.mark.skipif(not PYTORCH, reason="PYTORCH_DIR is not set")
def test_ddp_passes_two_time_limits_and_ends_with_the_weights_of_an_unbroken_run(site: Cluster) -> None:
    operators.pytorch(Path(PYTORCH)).load(site)
    manifest = site.kubectl("kustomize", EXAMPLES / "pytorch").stdout
    unbroken = manifest.replace('"0.3"', '"0"').replace('time: "3"', 'time: "30"')
    results, clusters = [], [site.in_new_namespace(), site.in_new_namespace()]
    for cluster, text in zip(clusters, (unbroken, manifest), strict=True):
        cluster.apply(text)
    for cluster in clusters:
        eventually(lambda cluster=cluster: cluster.get("job/ddp")["status"]["conditions"], PATIENCE)
        assert not cluster.get("job/ddp")["status"].get("failed"), cluster.logs("-l", "job-name=ddp", "--tail=40")
        pods = wait_pods(cluster, "job-name=ddp", 2, "Succeeded")
        assert len({pod["status"]["hostIP"] for pod in pods}) == 2 and len(slurm_jobs(pods)) == 1
        log, restarts = (
            cluster.logs(pods[0]["metadata"]["name"]),
            pods[0]["status"]["containerStatuses"][0]["restartCount"],
        )
        print(f"after {restarts} time limits:\n{log}")
        results.append((re.findall(r"weights after 800 steps: (\w+)", log)[0], restarts))
    assert results[0] == (results[1][0], 0) and results[1][1] >= 2
    stopped = re.findall(r"stops at step (\d+)", cluster.logs(pods[0]["metadata"]["name"], "--previous"))
    assert stopped == re.findall(r"begins at step (\d+)", log)


@needs_operators
def test_mpi_operator_runs_its_own_example(site: Cluster) -> None:
    source = Path(OPERATORS, "mpi-operator")
    program = Path(OPERATORS, "bin/mpi-operator")
    operators.static_program("mpioperator/mpi-operator:0.8.0", program, "/opt/mpi-operator").load(site)
    operators.mpi_pi(source).load(site)
    site.run(
        "kubectl", "apply", "--server-side", "-f-", stdin=(source / "deploy/v2beta1/mpi-operator.yaml").read_text()
    )
    eventually(lambda: site.kubectl("apply", "-f-", stdin=(source / "examples/v2beta1/pi/pi.yaml").read_text()))
    workers = wait_pods(site, "training.kubeflow.org/job-role=worker", 2, "Running")
    wait_condition(site, "mpijob/pi", "condition=Succeeded")
    (launcher,) = site.pods("training.kubeflow.org/job-role=launcher")
    log = site.logs(launcher["metadata"]["name"])
    print(log, launcher["status"]["containerStatuses"][0]["restartCount"], "restarts")
    assert "pi is approximately 3.14" in log
    (job,) = slurm_jobs([launcher, *workers])
    wait_ended(site, job)


@needs_operators
def test_jobset(site: Cluster) -> None:
    name = "registry.k8s.io/jobset/jobset"
    operators.static_program(f"{name}:v0.11.1", Path(OPERATORS, "bin/jobset"), "/manager", "65532:65532").load(site)
    values = f"--set=image.repository={name},image.tag=v0.11.1,image.pullPolicy=IfNotPresent"
    install_chart(site, "jobset", "jobset/charts/jobset", values)
    eventually(lambda: site.kubectl("apply", "-f", EXAMPLES / "jobset/jobset.yaml"))
    jobs = eventually(
        lambda: slurm_jobs(pods) if len(pods := site.pods("jobset.sigs.k8s.io/jobset-name")) == 5 else None
    )
    wait_condition(site, "jobset/squares", "condition=Completed")
    assert "the sum of the squares is 30" in site.logs("job/squares-driver-0")
    (job,) = jobs
    wait_ended(site, job)


@needs_operators
def test_spark_operator(site: Cluster) -> None:
    name = "ghcr.io/kubeflow/spark-operator/controller:2.5"
    operators.spark_operator(name, Path(OPERATORS, "bin/spark-operator")).load(site)
    spark.spark.load(site)
    install_chart(site, "spark-operator", "spark-operator/charts/spark-operator-chart", "--set-string=image.tag=2.5")
    site.kubectl("create", "configmap", "primes", f"--from-file={EXAMPLES}/spark/primes.py")
    eventually(lambda: site.kubectl("apply", "-f", EXAMPLES / "spark-operator/primes.yaml"))

    def ending() -> object:
        state = site.get("sparkapplication/primes")["status"]["applicationState"]
        return state if "COMPLETED" in state["state"] or "FAILED" in state["state"] else None

    assert eventually(ending, PATIENCE) == {"state": "COMPLETED"}
    assert "primes below 1000000: 78498, counted on 2 executors" in site.logs("primes-driver")
    eventually(lambda: not site.pods("spark-role=executor"), what="the executors to go")
