"""What a newcomer tries first."""

import os
import subprocess

from tests.harness.cluster import Cluster
from tests.harness.lab import CHECKOUT, ROOT
from tests.harness.waiting import eventually


def test_the_demo_runs_a_pod_as_a_slurm_job() -> None:
    env = os.environ | {"HPK_DEMO": "lab"}
    demo = subprocess.run([ROOT / "scripts/demo"], env=env, capture_output=True, text=True, timeout=500)
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert "RUNNING" in demo.stdout.partition("$ squeue")[2]
    assert "Hello from the pod hello" in demo.stdout


def test_the_deployment_and_the_job(cluster: Cluster) -> None:
    for name in ("deployment", "job"):
        cluster.kubectl("apply", "-f", CHECKOUT / f"examples/{name}.yaml")
    cluster.kubectl("wait", "--for=condition=Complete", "job/squares", "--timeout=150s")
    assert "3 squared is 9" in cluster.logs("-l", "job-name=squares")
    cluster.kubectl("wait", "--for=condition=Available", "deployment/web", "--timeout=150s")
    assert eventually(lambda: cluster.exec("deployment/web", "wget -qO- http://web")).startswith("Served by web-")
