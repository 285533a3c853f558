"""The charts and frameworks in examples/, run as their READMEs say."""

import json
import shlex

import pytest

from tests.harness.cluster import Cluster
from tests.harness.lab import CHECKOUT, ROOT
from tests.harness.waiting import eventually
from tests.images import spark, workloads

EXAMPLES = CHECKOUT / "examples"
PATIENCE = 400  # seconds; these programs are slow to start on a busy machine
MC = "MC_HOST_store=http://$MINIO_ROOT_USER:$MINIO_ROOT_PASSWORD@minio:9000 mc --config-dir=/tmp/mc --quiet"

# Runs a cell in a new kernel, through the socket that `ssh -L` would lead to.
NOTEBOOK_CLIENT = """
import asyncio, sys, aiohttp

async def main(socket, token, code):
    async with aiohttp.ClientSession("http://localhost", connector=aiohttp.UnixConnector(socket)) as session:
        assert (await session.get("/api/contents")).status == 403
        session.headers["Authorization"] = f"token {token}"
        assert "<title>JupyterLab</title>" in await (await session.get("/lab")).text()
        kernel = await (await session.post("/api/kernels")).json()
        async with session.ws_connect(f"/api/kernels/{kernel['id']}/channels") as channels:
            header = {"msg_id": "1", "msg_type": "execute_request", "version": "5.3", "session": "test"}
            request = {"code": code, "silent": False}
            await channels.send_json(
                {"channel": "shell", "header": header, "parent_header": {}, "metadata": {}, "content": request}
            )
            while (reply := await channels.receive_json())["msg_type"] not in ("execute_result", "error"):
                pass
            print(reply["content"]["data"]["text/plain"])

asyncio.run(main(*sys.argv[1:]))
"""


def helm(cluster: Cluster, *arguments: object) -> str:
    options = [f"--namespace={cluster.namespace}", "--wait", f"--timeout={PATIENCE}s"]
    return cluster.run("helm", *arguments, *options, timeout=2 * PATIENCE).stdout


def roll_out(cluster: Cluster, deployment: str) -> None:
    cluster.kubectl("rollout", "status", f"deploy/{deployment}", timeout=PATIENCE)


def test_minio_chart_installs_upgrades_and_uninstalls(cluster: Cluster) -> None:
    workloads.minio.load(cluster)
    helm(cluster, "install", "minio", EXAMPLES / "minio")
    cluster.exec("deploy/minio", f"echo kept >/tmp/note; {MC} cp /tmp/note store/artifacts/note")
    (first,) = cluster.pods("app=minio")
    first_job = cluster.job_id(first["metadata"]["name"])

    helm(cluster, "upgrade", "minio", EXAMPLES / "minio", "--set=memory=900Mi", "--set=buckets={artifacts,results}")
    (second,) = cluster.pods("app=minio")
    second_job = cluster.job_id(second["metadata"]["name"])
    assert second_job != first_job
    assert cluster.exec("deploy/minio", f"{MC} stat store/results >/dev/null; {MC} cat store/artifacts/note") == "kept"

    volume = cluster.get("pvc", "minio")["spec"]["volumeName"]
    helm(cluster, "uninstall", "minio")
    eventually(lambda: not cluster.pods() and cluster.api(f"/api/v1/persistentvolumes/{volume}") is None)
    eventually(lambda: {first_job, second_job}.isdisjoint(job[0] for job in cluster.lab.jobs()))


def test_dask_scales_up_and_down(cluster: Cluster) -> None:
    def compute(workers: int) -> str:
        script = (ROOT / "examples/dask/compute.py").read_text()
        return cluster.exec("deploy/dask-scheduler", f"python - {workers}", "-i", stdin=script, timeout=PATIENCE)

    workloads.dask.load(cluster)
    cluster.kubectl("apply", "-f", EXAMPLES / "dask/dask.yaml")
    cluster.kubectl("scale", "deploy/dask-worker", "--replicas=3")
    roll_out(cluster, "dask-scheduler")
    assert compute(3) == "workers=3 sum=333333833333500000"
    jobs = {cluster.job_id(pod["metadata"]["name"]) for pod in cluster.pods("app=dask-worker")}

    cluster.kubectl("scale", "deploy/dask-worker", "--replicas=1")
    eventually(lambda: len(jobs & {job[0] for job in cluster.lab.jobs()}) == 1, what="two jobs to end")
    assert compute(1) == "workers=1 sum=333333833333500000"


@pytest.mark.slow
def test_jupyterlab_runs_a_cell_through_expose(cluster: Cluster) -> None:
    workloads.jupyter.load(cluster)
    cluster.kubectl("create", "secret", "generic", "jupyter", "--from-literal=token=sesame")
    cluster.kubectl("apply", "-f", EXAMPLES / "jupyter/jupyter.yaml")
    roll_out(cluster, "jupyter")
    ssh = shlex.split(cluster.hpk("expose", "-n", cluster.namespace, "jupyter").stdout)
    socket = ssh[ssh.index("-L") + 1].partition(":")[2]
    cell = "import os; open('answer', 'w').write('42'), os.getuid(), os.getcwd()"
    answer = eventually(lambda: cluster.python(NOTEBOOK_CLIENT, socket, "sesame", cell).stdout, PATIENCE)
    assert answer.strip() == "(2, 1000, '/home/jovyan/work')"
    cluster.hpk("expose", "-n", cluster.namespace, "--remove", "jupyter")


@pytest.mark.slow
def test_operator_admits_and_reconciles(cluster: Cluster) -> None:
    factorings = f"/apis/example.hpk.io/v1/namespaces/{cluster.namespace}/factorings"

    def create(name: str, number: int) -> object:
        kind = {"apiVersion": "example.hpk.io/v1", "kind": "Factoring"}
        return cluster.api(factorings, "POST", kind | {"metadata": {"name": name}, "spec": {"number": number}})

    workloads.kopf.load(cluster)
    helm(cluster, "install", "factoring", EXAMPLES / "operator")
    eventually(lambda: create("big", 600851475143))
    with pytest.raises(AssertionError, match="denied the request: 1 has no prime factors"):
        create("one", 1)
    assert eventually(lambda: cluster.api(f"{factorings}/big")["status"]["factors"], PATIENCE) == "71 839 1471 6857"
    helm(cluster, "uninstall", "factoring")


@pytest.mark.slow
def test_model_server_answers_through_its_service(cluster: Cluster) -> None:
    workloads.scikit_learn.load(cluster)
    cluster.kubectl("apply", "-k", EXAMPLES / "model-server")
    roll_out(cluster, "model-server")
    flowers = json.dumps([[5.1, 3.5, 1.4, 0.2], [6.7, 3.0, 5.2, 2.3]])
    ask = f"wget -qO- --header 'Content-Type: application/json' --post-data '{flowers}' http://model-server/predict"
    client = ("client", "--image=busybox:1.36", "--restart=OnFailure", "--", "sh", "-c", ask)
    cluster.kubectl("run", *client)
    cluster.wait_phase("client", "Succeeded")
    assert json.loads(cluster.logs("client")) == ["setosa", "virginica"]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_spark_counts_primes_in_cluster_mode(cluster: Cluster) -> None:
    name = spark.spark.load(cluster)
    (sif,) = (
        image["path"] for image in json.loads(cluster.hpk("image", "list", "--json").stdout) if name in image["name"]
    )
    # The login node has no Java, so its spark-submit is the image's.
    wrapper = f"""#!/bin/sh
    PATH=$(echo "$HPK_TOOLS"/$(uname -m)-*/bin):$PATH
    exec apptainer --quiet exec --env SPARK_HOME=/opt/spark {sif} spark-submit "$@"
    """
    folder = cluster.put("spark/spark-submit", wrapper, 0o755).parent
    cluster.kubectl("apply", "-f", EXAMPLES / "spark/rbac.yaml")
    namespace = f"--conf spark.kubernetes.namespace={cluster.namespace}"
    cluster.run("sh", "-c", f"PATH={folder}:$PATH {EXAMPLES}/spark/submit {namespace}", timeout=1200)
    (driver,) = cluster.pods("spark-role=driver")
    log = cluster.logs(driver["metadata"]["name"])
    assert driver["status"]["phase"] == "Succeeded", log
    (result,) = (line for line in log.splitlines() if line.startswith("primes below"))
    print(result)
    assert result == "primes below 1000000: 78498, counted on 2 executors"
    eventually(lambda: not cluster.pods("spark-role=executor"), what="the executors to go")
