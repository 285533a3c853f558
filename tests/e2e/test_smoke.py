"""One short pass through everyday use, which `make test` runs before the other end-to-end tests."""

import pytest

from tests.harness.cluster import pod_manifest
from tests.harness.waiting import eventually

CLAIM = """
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data}
spec: {accessModes: [ReadWriteMany], resources: {requests: {storage: 1Mi}}}
"""


def with_claim(name, script):
    manifest = pod_manifest(name, script, volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}])
    manifest["spec"]["containers"][0]["volumeMounts"] = [{"name": "data", "mountPath": "/data"}]
    return manifest


@pytest.fixture(scope="module")
def smoke(module_make):
    cluster = module_make.cluster()
    cluster.apply(CLAIM, with_claim("web", "echo hello | tee /data/index.html; exec httpd -f -p 8080 -h /data"))
    cluster.wait_ready("web")
    return cluster


def test_logs(smoke):
    eventually(lambda: smoke.logs("web") == "hello\n")


def test_exec(smoke):
    assert smoke.exec("web", "hostname") == "web"


def test_a_service_answers_by_name(smoke):
    smoke.kubectl("expose", "pod", "web", "--port=80", "--target-port=8080")
    smoke.apply(pod_manifest("client", "until timeout 10 wget -qO- http://web 2>/dev/null; do sleep 0.5; done"))
    smoke.wait_phase("client", "Succeeded")
    assert smoke.logs("client") == "hello\n"


def test_another_pod_reads_the_claim(smoke):
    smoke.apply(with_claim("reader", "until [ -s /data/index.html ]; do sleep 0.2; done; cat /data/index.html"))
    smoke.wait_phase("reader", "Succeeded")
    assert smoke.logs("reader") == "hello\n"


def test_a_pod_runs_in_a_pool(smoke):
    smoke.hpk("pool", "start", "--name=small", "--cpus-per-task=1", "--mem=1G")
    smoke.apply(pod_manifest("pooled", "echo pooled", {"slurm-job.hpk.io/pool": "small"}))
    smoke.wait_phase("pooled", "Succeeded")
    assert smoke.logs("pooled") == "pooled\n"


def test_down_ends_every_job(smoke):
    pods = [pod["metadata"]["name"] for pod in smoke.pods()]
    jobs = {smoke.job_id(pod).split(".")[0] for pod in pods}
    smoke.down()
    eventually(lambda: not jobs & {job[0] for job in smoke.lab.jobs()}, what="the jobs to end")
