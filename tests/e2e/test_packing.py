"""Packed pools on a real Slurm."""

from collections.abc import Iterable

import pytest

from hpk.base.records import Json
from tests.harness.cluster import Cluster, pod_manifest
from tests.harness.factory import Factory
from tests.harness.waiting import eventually

ID = "slurm-job.hpk.io/id"


def requesting(name: str, cpu: str, script: str = "sleep 3600", annotations=None, **spec) -> Json:
    pod = pod_manifest(name, script, annotations or {}, **spec)
    pod["spec"]["containers"][0]["resources"] = {"requests": {"cpu": cpu}} if cpu else {}
    return pod


def workload(name: str, replicas: int, cpu: str = "50m", kind: str = "Deployment", **fields) -> Json:
    pod = requesting(name, cpu, restartPolicy="Always", **fields)
    template = {"metadata": {key: pod["metadata"][key] for key in ("labels", "annotations")}, "spec": pod["spec"]}
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
    spec |= {} if kind == "DaemonSet" else {"replicas": replicas}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def running(cluster: Cluster, count: int, selector: str = "") -> list[Json]:
    def check() -> list[Json]:
        pods = cluster.pods(selector)
        assert [pod["status"]["phase"] for pod in pods] == count * ["Running"]
        assert all(ID in pod["metadata"]["annotations"] for pod in pods)
        return pods

    return eventually(check, 300, f"{count} pods to run")


def jobs_of(pods: Iterable[Json]) -> set[str]:
    return {pod["metadata"]["annotations"][ID].partition(".")[0] for pod in pods}


def shown(cluster: Cluster, jobs: set[str], field: str) -> list[str]:
    """What squeue says of those of the jobs that have not ended."""
    lines = cluster.lab.out("squeue", "--noheader", f"--format=%i {field}").splitlines()
    return [value for job, value in map(str.split, lines) if job in jobs]


def test_small_pods_share_jobs_that_keep_their_flags(cluster: Cluster) -> None:
    namespace = f"/api/v1/namespaces/{cluster.namespace}"
    cluster.api(namespace, "PATCH", {"metadata": {"annotations": {"slurm-job.hpk.io/flags": "--nice=7"}}})
    cluster.apply(
        workload("web", 3),
        workload("store", 1, "", "StatefulSet"),
        workload("far", 1, nodeSelector={"kubernetes.io/hostname": "n2"}),
        workload("large", 1, "1"),
        requesting("bare", "50m"),
    )
    pods = running(cluster, 7)
    packed = [pod for pod in pods if "." in pod["metadata"]["annotations"][ID]]
    assert sorted(pod["metadata"]["labels"]["app"] for pod in packed) == ["far", "store", "web", "web", "web"]
    pools = jobs_of(packed)
    assert shown(cluster, pools, "%C") == ["1", "1"] and shown(cluster, pools, "%y") == ["7", "7"]
    assert shown(cluster, jobs_of(cluster.pods("app=far")), "%N") == ["n2"]
    assert cluster.exec("deployment/web", "echo here") == "here"


@pytest.mark.slow
def test_twelve_small_pods_hold_few_cpus_and_give_them_back(make: Factory) -> None:
    cluster = make.cluster()
    cluster.apply(workload("web", 12))
    pools = jobs_of(running(cluster, 12))
    assert sum(map(int, shown(cluster, pools, "%C"))) <= 3
    cluster.kubectl("delete", "deployment", "web")
    eventually(lambda: not shown(cluster, pools, "%C"))


@pytest.mark.slow
def test_an_idle_hub_holds_two_cpus_at_most_even_if_its_pods_come_one_by_one(make: Factory) -> None:
    cluster = make.cluster()
    parts = ("hub", 1, "Deployment"), ("proxy", 1, "Deployment"), ("scheduler", 2, "Deployment")
    for name, replicas, kind in (*parts, ("puller", 1, "DaemonSet")):
        cluster.apply(workload(name, replicas, "", kind))
        running(cluster, replicas, f"app={name}")
    pools = jobs_of(cluster.pods())
    assert sum(map(int, shown(cluster, pools, "%C"))) <= 2


@pytest.mark.slow
def test_replicas_that_repel_each_other_get_two_nodes_and_a_friend_joins_one(make: Factory) -> None:
    cluster = make.cluster()
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "apart"}}}
    rule = {"requiredDuringSchedulingIgnoredDuringExecution": [term]}
    cluster.apply(workload("apart", 2, affinity={"podAntiAffinity": rule}))
    apart = running(cluster, 2)
    assert sorted(shown(cluster, jobs_of(apart), "%N")) == ["n1", "n2"]
    cluster.apply(workload("friend", 1, affinity={"podAffinity": rule}))
    assert jobs_of(running(cluster, 3)) == jobs_of(apart)


@pytest.mark.slow
def test_on_whole_nodes_all_pods_share_one(make: Factory) -> None:
    cluster = make.cluster(lab=make.lab(rules="whole-nodes"))
    cluster.apply(*(requesting(f"p{number}", "1") for number in range(8)))
    pools = jobs_of(running(cluster, 8))
    assert len(cluster.lab.jobs()) == len(pools) == 1
    gpu_pods = [requesting(f"g{number}", "1", "echo $CUDA_VISIBLE_DEVICES; sleep 3600") for number in range(2)]
    for pod in gpu_pods:
        pod["spec"]["containers"][0]["resources"]["limits"] = {"nvidia.com/gpu": 1}
    cluster.apply(*gpu_pods)
    assert len(jobs_of(running(cluster, 10))) == 2
    assert {eventually(lambda name=name: cluster.logs(name)) for name in ("g0", "g1")} == {"0\n", "1\n"}
    cluster.kubectl("delete", "pods", "--all")
    eventually(lambda: not cluster.lab.jobs())


@pytest.mark.slow
def test_pods_are_packed_where_slurm_knows_no_memory_and_refuses_steps_from_outside(make: Factory) -> None:
    cluster = make.cluster({"slurm.memory_form": "none"}, lab=make.lab(rules="real-memory-1 no-srun-jobid"))
    cluster.apply(workload("web", 4))
    assert shown(cluster, jobs_of(running(cluster, 4)), "%C") == ["1"]


def is_ready(pod: Json) -> bool:
    return any(each["type"] == "Ready" and each["status"] == "True" for each in pod["status"]["conditions"])


def moved(cluster: Cluster, count: int, old: set[str], timeout: float = 300) -> list[Json]:
    """Waits until all pods are ready in other jobs. Meanwhile at most one may be unready."""
    most_unready = 0

    def check() -> list[Json]:
        nonlocal most_unready
        pods = cluster.pods()
        most_unready = max(most_unready, sum(not is_ready(pod) for pod in pods))
        assert len(pods) == count and all(map(is_ready, pods)) and old.isdisjoint(jobs_of(pods))
        return pods

    pods = eventually(check, timeout, "the pods to move")
    assert most_unready <= 1
    return pods


@pytest.mark.slow
def test_a_pool_is_renewed_ahead_of_its_limit_and_its_replicas_take_turns(make: Factory) -> None:
    cluster = make.cluster({"slurm.time": "4m"})
    cluster.apply(workload("web", 3, script="trap exit TERM; sleep 3600 & wait"))
    before = running(cluster, 3)
    after = moved(cluster, 3, jobs_of(before))
    assert [pod["metadata"]["uid"] for pod in after] == [pod["metadata"]["uid"] for pod in before]
    assert len(jobs_of(after)) == 1 and all("." in pod["metadata"]["annotations"][ID] for pod in after)
    eventually(lambda: not shown(cluster, jobs_of(before), "%T"))
    (old,) = jobs_of(before)
    assert cluster.lab.out("squeue", "--states=all", "--noheader", "--format=%T", f"--jobs={old}") != "TIMEOUT"


@pytest.mark.slow
def test_a_mostly_empty_pool_gives_way_to_a_smaller_one_and_a_busy_one_names_the_pod(make: Factory) -> None:
    """The machine must have most of a core free, or the pod cannot keep its pool busy."""
    cluster = make.cluster({"pools.idle": 10})
    cluster.apply(workload("large", 1, "900m"), workload("spins", 1, "200m", script="while :; do :; done"))
    pools = jobs_of(running(cluster, 2))
    cluster.kubectl("delete", "deployment", "large")
    eventually(lambda: len(cluster.pods()) == 1)
    eventually(lambda: shown(cluster, pools | jobs_of(cluster.pods()), "%C") == ["1"], 200)
    (name,) = (pod["metadata"]["name"] for pod in cluster.pods())
    eventually(lambda: any(event["reason"] == "PoolBusy" for event in cluster.events(name)), 200)
    eventually(lambda: f"{name} uses" in cluster.hpk("status").stdout)


@pytest.mark.slow
def test_pods_use_the_room_of_a_large_control_job_and_follow_it_at_a_hand_over(make: Factory) -> None:
    cluster = make.cluster({}, "--as-job", "--cpus-per-task=3", "--mem=6G")

    def control_jobs() -> set[str]:
        mine = f"hpk-control-{cluster.lab.outside(cluster.state / 'id').read_text().strip()}"
        return {job for job, name, state, _ in cluster.lab.jobs() if name == mine and state == "RUNNING"}

    cluster.apply(workload("web", 2, script="trap exit TERM; sleep 3600 & wait"))
    first = jobs_of(running(cluster, 2))
    assert first == control_jobs()
    cluster.down("--keep-running")
    assert first == control_jobs()
    cluster.up({}, "--as-job", "--cpus-per-task=3", "--mem=6G")
    second = jobs_of(moved(cluster, 2, first))
    eventually(lambda: control_jobs() == second)
    cluster.down()
    eventually(lambda: not control_jobs())
