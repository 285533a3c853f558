"""What running under hpk costs: throughput inside a pod, idle memory and CPU, and memory while streaming."""

import itertools
import json
import re
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import processes
from benchmarks.cluster import JOB_ID, Cluster, pod_manifest
from benchmarks.measure import Row, Sample, seconds
from hpk.base.errors import HpkError
from hpk.base.records import Json

# The pod borrows the node's programs and libraries, so both sides run the same code.
_BORROWED = {"/usr": "/usr", "/lib": "/usr/lib", "/lib64": "/usr/lib64", "/etc/alternatives": "/etc/alternatives"}
_WORK = """
sysbench cpu --time=$1 run
sysbench memory --time=$1 --memory-block-size=64M --memory-total-size=0 run
fio --name=read --filename="$0/data" --size=256M --rw=read --bs=1M --direct=1 --time_based --runtime=$1 --minimal
"""
_FIGURES = {
    ("sysbench CPU", "events/s"): (r"events per second: +([\d.]+)", 1),
    ("sysbench memory bandwidth", "MiB/s"): (r"\(([\d.]+) MiB/sec\)", 1),
    ("fio sequential read on a PVC", "MiB/s"): (r"(?m)^3;(?:[^;]*;){5}(\d+);", 1 / 1024),
}


def throughput(quick: bool) -> list[Row]:
    """sysbench and fio in a pod, beside the same in a bare job."""
    if not (shutil.which("sysbench") and shutil.which("fio")):
        raise HpkError("this benchmark needs sysbench and fio")
    duration, rounds, numbers = "1", 1 if quick else 13, itertools.count()
    with Cluster() as cluster:
        claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
        claims = "/api/v1/namespaces/default/persistentvolumeclaims"
        cluster.api(claims, "POST", {"metadata": {"name": "data"}, "spec": claim})

        def in_pod() -> str:
            name = f"work-{next(numbers)}"
            cluster.run_pods([_work_pod(name, duration)])
            return cluster.kubectl("logs", name)

        def bare() -> str:
            folder = cluster.api("/api/v1/persistentvolumes")["items"][0]["spec"]["hostPath"]["path"]
            return cluster.run("srun", "--mem=512M", "sh", "-ec", _WORK, folder, duration)

        in_pod()  # makes the volume and fio's file
        outputs: dict[object, list[str]] = {in_pod: [], bare: []}
        for number in range(rounds):
            for side in (in_pod, bare) if number % 2 else (bare, in_pod):
                cluster.settle()
                outputs[side].append(side())
    rows = []
    for (name, unit), (pattern, scale) in _FIGURES.items():
        pod, job = (
            Sample([float(re.findall(pattern, text)[0]) * scale for text in texts]) for texts in outputs.values()
        )
        met = pod.median >= 0.98 * job.median or pod.overlaps(job)
        rows.append(Row(name, unit, pod, job, "within 2% of a bare job, or the noise", met))
    return rows


def idle(quick: bool) -> list[Row]:
    """The control plane, and hpk's processes for one pod, while that pod sleeps."""
    window = 3 if quick else 30
    with Cluster() as cluster, ThreadPoolExecutor(1) as thread:
        job, pids = _sleeper(cluster), list(cluster.pids().values())
        time.sleep(window / 3)  # for the last of the start-up work
        on_node = thread.submit(_job_costs, cluster, job, window)
        cpu, memory, pod = processes.core_percent(pids, window), processes.megabytes(pids, "VmRSS"), on_node.result()
    return [
        _limited("an idle pod's hpk processes, anonymous memory", "MB", pod["anonymous"], 40),
        _limited("an idle pod's hpk processes, CPU", "% of a core", pod["cpu"], 0.2),
        _limited("the idle control plane, resident memory", "MB", memory, 600),
        _limited("the idle control plane, CPU", "% of a core", cpu, 3),
    ]


def streams(quick: bool) -> list[Row]:
    """1 GB each way through `kubectl exec`, to a reader that begins late."""
    size, late = 50 * 10**6 if quick else 10**9, 3
    with Cluster() as cluster:
        job, kubelet = _sleeper(cluster), [cluster.pids()["kubelet"]]
        cluster.kubectl("exec", "sleeper", "--", "true")

        def peaks() -> tuple[float, float]:
            return processes.megabytes(kubelet, "VmHWM"), _job_costs(cluster, job, 0.01)["peak"]

        def speed(pipeline: str) -> Sample:
            check = f'[ "$({pipeline})" = {size} ]'
            return Sample([size / 1e6 / (seconds(lambda: cluster.run("sh", "-ec", check)) - late)])

        produce, consume = f"dd if=/dev/zero bs=1000000 count={size // 10**6} 2>/dev/null", f"sleep {late}; wc -c"
        before = peaks()
        outward = speed(f"kubectl exec sleeper -- sh -c '{produce}' | ({consume})")
        inward = speed(f"{produce} | kubectl exec -i sleeper -- sh -c '{consume}'")
        after = peaks()
    volume = f"{size / 1e9:g} GB each way through exec"
    return [
        Row("exec, out of a pod", "MB/s", outward),
        Row("exec, into a pod", "MB/s", inward),
        _limited(f"{volume}, rise of the kubelet's peak memory", "MB", after[0] - before[0], 20),
        _limited(f"{volume}, rise of the agent's peak memory", "MB", after[1] - before[1], 20),
    ]


def _limited(name: str, unit: str, value: float, limit: float) -> Row:
    return Row(name, unit, Sample([value]), target=f"{limit} or less", met=value <= limit)


def _work_pod(name: str, duration: str) -> Json:
    volumes: Json = {path: {"hostPath": {"path": source}} for path, source in _BORROWED.items()}
    volumes["/data"] = {"persistentVolumeClaim": {"claimName": "data"}}
    mounts = [{"name": f"v{number}", "mountPath": path} for number, path in enumerate(volumes)]
    pod = pod_manifest(name, "sh", "-ec", _WORK, "/data", duration, volumeMounts=mounts)
    pod["spec"]["volumes"] = [{"name": f"v{number}", **source} for number, source in enumerate(volumes.values())]
    return pod


def _sleeper(cluster: Cluster) -> str:
    """Start the pod "sleeper", and return its job's id."""
    _, (pod,) = cluster.run_pods([pod_manifest("sleeper", "sleep", "infinity")], "Running")
    return str(pod["metadata"]["annotations"][JOB_ID])


def _job_costs(cluster: Cluster, job: str, window: float) -> Json:
    node = cluster.run("squeue", "-h", "-j", job, "-o", "%N").strip()
    return dict(json.loads(cluster.run("srun", "-w", node, sys.executable, processes.__file__, job, window)))
