"""How the kubelet's cost grows with the number of pods."""

from benchmarks import processes
from benchmarks.cluster import PODS, Cluster, pod_manifest, wait_until
from benchmarks.measure import Row, Sample

UNPACED = "slurm.submits_per_minute=6000"


def finishing(quick: bool) -> list[Row]:
    """100 and then 1,000 `true` pods to the end, each as its own job."""
    few, many = (4, 12) if quick else (100, 1000)
    costs, rows = {}, []
    with Cluster(UNPACED) as cluster:
        kubelet = [cluster.pids()["kubelet"]]
        cluster.run_pods([pod_manifest("first", "true")])  # pulls the image
        for count in few, many:
            cluster.settle()
            before = processes.cpu_seconds(kubelet, children=False)
            taken, _ = cluster.run_pods([pod_manifest(f"p{count}-{number}", "true") for number in range(count)])
            cluster.settle()
            costs[count] = Sample([(processes.cpu_seconds(kubelet, children=False) - before) / count * 1000])
            rows.append(Row(f"{count:,} pods to the end, each as its own job", "s", Sample([taken])))
    name, met = f"the kubelet's CPU time for each of {many:,} pods", costs[many].median <= 1.5 * costs[few].median
    return [*rows, Row(name, "ms", costs[many], costs[few], f"at most 1.5 times that at {few}", met)]


def waiting(quick: bool) -> list[Row]:
    """5,000 pods that wait: as many in Slurm's queue as `slurm.max_jobs` allows, and the rest inside hpk."""
    count = 50 if quick else 5000
    tomorrow = {"slurm-job.hpk.io/flags": "--begin=now+1day"}
    with Cluster(UNPACED) as cluster:
        kubelet = [cluster.pids()["kubelet"]]
        for number in range(count):
            cluster.api(PODS, "POST", pod_manifest(f"p{number}", "true", annotations=tomorrow))
        wait_until(lambda: processes.core_percent(kubelet, 2) < 10 and _all_explained(cluster), "the pods' statuses")
        peak = processes.megabytes(kubelet, "VmHWM")
    name = f"the kubelet's peak memory with {count:,} pods waiting"
    return [Row(name, "MB", Sample([peak]), target="under 300", met=peak < 300)]


def _all_explained(cluster: Cluster) -> bool:
    return all(pod["status"].get("containerStatuses") for pod in cluster.api(PODS)["items"])
