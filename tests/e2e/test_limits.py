"""What containers see of their limits, resizing in place, files in memory, image volumes, and the kubelet's metrics."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import pytest
from prometheus_client.parser import text_string_to_metric_families

from hpk.base.records import Json
from tests.harness.cluster import BUSYBOX, Cluster, pod_manifest
from tests.harness.factory import Factory
from tests.harness.waiting import eventually

MIB = 1 << 20
SOURCES = Path(__file__).with_name("limits")
NODE = "/api/v1/nodes/hpk-kubelet/proxy"
OWN_JOB = {"slurm-job.hpk.io/pool": "none"}
# These print the same on both versions of cgroups.
MEMORY_LIMIT = "cd /sys/fs/cgroup; cat memory.max 2>/dev/null || cat memory/memory.limit_in_bytes"
MEMORY_USE = "cd /sys/fs/cgroup; cat memory.current 2>/dev/null || cat memory/memory.usage_in_bytes"
CPU_QUOTA = "cd /sys/fs/cgroup; { cat cpu.max 2>/dev/null || cat cpu/cpu.cfs_quota_us; } | cut -d' ' -f1"


def container(name: str, script: str = "exec sleep 3600", limits: Json | None = None, **fields: Any) -> Json:
    resources = {"limits": limits, "requests": {"cpu": "10m"}} if limits else {}
    return {"name": name, "image": BUSYBOX, "command": ["sh", "-ec", script], "resources": resources} | fields


def status_of(pod: Json, name: str) -> Json:
    return next(each for each in pod["status"]["containerStatuses"] if each["name"] == name)


def condition(pod: Json, kind: str) -> Json:
    return next((each for each in pod["status"]["conditions"] if each["type"] == kind), {})


def with_programs(name: str, built: Path, commands: dict[str, list[str]], **spec: Any) -> Json:
    """A pod that runs this machine's own programs, each with 400Mi and one CPU. `built` is at /built."""
    folders = [Path("/usr"), Path("/lib"), *Path("/").glob("lib64"), *Path("/etc").glob("java*")]
    paths = {str(folder): str(folder) for folder in folders} | {"/built": str(built)}
    volumes = [{"name": f"v{place}", "hostPath": {"path": path}} for place, path in enumerate(paths.values())]
    mounts = [{"name": f"v{place}", "mountPath": path, "readOnly": True} for place, path in enumerate(paths)]
    limits = {"memory": "400Mi", "cpu": "1"}
    containers = [container(each, "", limits, command=argv, volumeMounts=mounts) for each, argv in commands.items()]
    return pod_manifest(name, containers=containers, volumes=volumes, **spec)


def program(name: str) -> str:
    found = shutil.which(name)
    assert found, f"{name} is not installed; run lab/packages test"
    return os.path.realpath(found)


@pytest.fixture(scope="module")
def pods(module_cluster: Cluster) -> Cluster:
    """Starts the pods of most tests at once."""
    cluster = module_cluster
    built = cluster.lab.shared_folder("limits")
    subprocess.run(["javac", "-d", cluster.lab.outside(built), SOURCES / "Limits.java"], check=True, umask=0o022)
    heap = "console.log(process.constrainedMemory(), v8.getHeapStatistics().heap_size_limit)"
    commands = {"java": [program("java"), "-cp", "/built", "Limits"], "node": [program("node"), "-e", heap]}
    # What is written while the other container starts is charged to neither, so the writer tries again.
    fill = "while dd if=/dev/zero of=/dev/shm/fill bs=1M count=40; do sleep 10; rm /dev/shm/fill; sleep 5; done"
    tools = [
        {"name": "tools", "mountPath": "/tools"},
        {"name": "tools", "mountPath": "/kept", "subPath": "data/absolute"},
    ]
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}}

    def with_image(name: str, reference: str, script: str, mounts: list[Json], policy: str = "IfNotPresent") -> Json:
        volume = {"name": "tools", "image": {"reference": reference, "pullPolicy": policy}}
        return pod_manifest(name, containers=[container("main", script, volumeMounts=mounts)], volumes=[volume])

    cluster.apply(
        with_programs("runtimes", built, commands),
        with_programs("on-host", built, {"java": commands["java"]}, hostNetwork=True, securityContext={"runAsUser": 7}),
        pod_manifest(
            "shm",
            containers=[
                container("writer", fill, {"memory": "24Mi"}),
                container("idle", limits={"memory": "24Mi"}),
            ],
        ),
        with_image(
            "tools",
            "parity/layers:1",
            "/tools/bin/busybox cat /tools/data/kept /kept; touch /tools/new 2>&1 || true",
            tools,
        ),
        with_image("absent", "parity/absent:1", "true", tools[:1]),
        with_image("never", "parity/absent:2", "true", tools[:1], "Never"),
        with_image("no-path", "parity/layers:1", "true", [tools[1] | {"subPath": "absent"}]),
        pod_manifest(
            "watched",
            containers=[
                container(
                    "main",
                    "dd if=/dev/zero bs=1M count=3 | tee /file >/scratch/file; exec sleep 3600",
                    readinessProbe={
                        "exec": {"command": ["test", "-s", "/file"]},
                        "periodSeconds": 2,
                        "timeoutSeconds": 30,
                    },
                    volumeMounts=[{"name": name, "mountPath": f"/{name}"} for name in ("scratch", "data")],
                )
            ],
            volumes=[
                {"name": "scratch", "emptyDir": {}},
                {"name": "data", "ephemeral": {"volumeClaimTemplate": {"spec": claim}}},
            ],
        ),
    )
    return cluster


@pytest.mark.parametrize("name", ["runtimes", "on-host"])
def test_a_jvm_keeps_to_its_limits(pods: Cluster, name: str) -> None:
    pods.wait_phase(name, "Succeeded")
    memory, heap, processors = map(int, pods.logs(name, "-c", "java").split())
    assert (memory, processors) == (400 * MIB, 1)
    assert 100 * MIB <= heap <= 200 * MIB


def test_node_sizes_its_heap_by_its_limit(pods: Cluster) -> None:
    pods.wait_phase("runtimes", "Succeeded")
    memory, heap = map(int, pods.logs("runtimes", "-c", "node").split())
    assert memory == 400 * MIB
    assert heap < 500 * MIB


@pytest.mark.slow
def test_go_sees_its_limits(cluster: Cluster) -> None:
    """The libraries need Go 1.22, and a way to download modules."""
    built = cluster.lab.shared_folder("limits-go")
    command = ["go", "build", "-buildvcs=false", "-o", cluster.lab.outside(built) / "limits"]
    subprocess.run(command, cwd=SOURCES, env=os.environ | {"CGO_ENABLED": "0"}, check=True, umask=0o022)
    cluster.apply(with_programs("go", built, {"go": ["/built/limits"]}))
    cluster.wait_phase("go", "Succeeded")
    assert f"{400 * MIB} 1" in cluster.logs("go").splitlines()


def test_a_container_without_limits_sees_its_share_and_its_use(pods: Cluster) -> None:
    pods.wait_ready("watched")
    assert pods.exec("watched", f"{MEMORY_LIMIT}; {CPU_QUOTA}").split() == [str((512 + 64) * MIB), "100000"]
    pods.exec("watched", "dd if=/dev/zero of=/dev/shm/fill bs=1M count=30")
    eventually(lambda: 30 * MIB < int(pods.exec("watched", MEMORY_USE)) < 40 * MIB, what="the use to rise")
    pods.exec("watched", "rm /dev/shm/fill")
    eventually(lambda: 0 < int(pods.exec("watched", MEMORY_USE)) < 10 * MIB, what="the use to fall")


def test_files_in_memory_are_charged_to_their_writer(pods: Cluster) -> None:
    pod = pods.wait_for("shm", lambda pod: "terminated" in status_of(pod, "writer")["state"])
    assert status_of(pod, "writer")["state"]["terminated"]["reason"] == "OOMKilled"
    pods.wait_for("shm", lambda pod: "running" in status_of(pod, "idle")["state"])
    assert int(pods.exec("shm", MEMORY_USE, "-c", "idle")) < 10 * MIB


def test_an_image_volume_is_read_only_and_holds_programs(pods: Cluster) -> None:
    pods.wait_phase("tools", "Succeeded")
    assert pods.logs("tools") == "first\nsecond\ntouch: /tools/new: Read-only file system\n"


@pytest.mark.parametrize(
    ("name", "reason", "text"),
    [
        ("absent", "ImagePullBackOff", "parity/absent:1"),
        ("never", "ErrImageNeverPull", "parity/absent:2"),
        ("no-path", "CreateContainerConfigError", 'subPath "absent" of volume "tools"'),
    ],
)
def test_a_bad_image_volume_holds_up_its_container(pods: Cluster, name: str, reason: str, text: str) -> None:
    pod = pods.wait_for(name, lambda pod: status_of(pod, "main")["state"]["waiting"]["reason"] == reason)
    assert text in status_of(pod, "main")["state"]["waiting"]["message"]


def test_prometheus_and_the_summary_see_a_pod(pods: Cluster) -> None:
    pods.wait_ready("watched")

    def series(page: str, name: str, **labels: str) -> float:
        families = text_string_to_metric_families(pods.api(f"{NODE}/metrics{page}"))
        wanted = (labels | {"namespace": pods.namespace}).items()
        found = [
            each
            for family in families
            for each in family.samples
            if each.name == name and wanted <= each.labels.items()
        ]
        assert len(found) == 1
        return found[0].value

    main = {"pod": "watched", "container": "main"}
    eventually(lambda: series("/cadvisor", "container_fs_usage_bytes", **main, image=BUSYBOX) >= 3 * MIB)
    eventually(
        lambda: series("/probes", "prober_probe_total", **main, probe_type="Readiness", result="successful") >= 1
    )
    eventually(lambda: series("", "kubelet_volume_stats_capacity_bytes", persistentvolumeclaim="watched-data") > 0)

    def check_summary() -> bool:
        listed = pods.api(f"{NODE}/stats/summary")["pods"]
        found = [
            each
            for each in listed
            if (each["podRef"]["namespace"], each["podRef"]["name"]) == (pods.namespace, "watched")
        ]
        assert found
        volumes = {each["name"]: each for each in found[0]["volume"]}
        assert volumes["data"]["pvcRef"]["name"] == "watched-data"
        assert 3 * MIB <= volumes["scratch"]["usedBytes"] < 4 * MIB
        return 6 * MIB <= found[0]["ephemeral-storage"]["usedBytes"] < 7 * MIB

    eventually(check_summary)


def resize(cluster: Cluster, name: str, **resources: Json) -> None:
    containers = cluster.pod(name)["spec"]["containers"]
    for kind, amounts in resources.items():
        containers[0]["resources"][kind] |= amounts
    path = f"/api/v1/namespaces/{cluster.namespace}/pods/{name}/resize"
    cluster.api(path, "PATCH", {"spec": {"containers": containers}})


def wait_resized(cluster: Cluster, name: str) -> Json:
    def is_done(pod: Json) -> bool:
        settled = not (condition(pod, "PodResizePending") or condition(pod, "PodResizeInProgress"))
        status = status_of(pod, "main")
        return settled and status["ready"] and status["resources"] == pod["spec"]["containers"][0]["resources"]

    return status_of(cluster.wait_for(name, is_done), "main")


def wait_pending(cluster: Cluster, name: str, reason: str) -> Json:
    return cluster.wait_for(name, lambda pod: condition(pod, "PodResizePending").get("reason") == reason)


def resizable(name: str, annotations: Json, memory: str = "64Mi", **fields: Any) -> Json:
    resources = {"requests": {"cpu": "100m", "memory": "16Mi"}, "limits": {"cpu": "200m", "memory": memory}}
    main = container("main", resources=resources, **fields)
    return pod_manifest(name, "", annotations, containers=[main], restartPolicy="Always")


def test_a_pod_is_resized_within_its_job(cluster: Cluster) -> None:
    policy = [{"resourceName": "memory", "restartPolicy": "RestartContainer"}]
    roomy = OWN_JOB | {"slurm-job.hpk.io/flags": "--mem=400M"}
    cluster.apply(resizable("p", roomy), resizable("restarting", roomy, resizePolicy=policy))
    for name in ("restarting", "p"):
        cluster.wait_ready(name)
        resize(cluster, name, limits={"memory": "256Mi", "cpu": "1500m"}, requests={"cpu": "900m"})
    for name, restarts in ("p", 0), ("restarting", 1):
        status = wait_resized(cluster, name)
        assert (status["restartCount"], status["allocatedResources"]["cpu"]) == (restarts, "900m")
        assert cluster.exec(name, f"{MEMORY_LIMIT}; {CPU_QUOTA}").split() == [str(256 * MIB), "150000"]

    resize(cluster, "p", limits={"memory": "1Gi"})
    pod = wait_pending(cluster, "p", "Infeasible")
    assert "memory, requested: 1088Mi, capacity: 400Mi" in condition(pod, "PodResizePending")["message"]
    assert status_of(pod, "main")["resources"]["limits"]["memory"] == "256Mi"

    # A limit below the container's use waits for the use to fall, and then holds.
    cluster.exec("p", "dd if=/dev/zero of=/dev/shm/fill bs=1M count=50")
    eventually(lambda: int(cluster.exec("p", MEMORY_USE)) > 50 * MIB)
    resize(cluster, "p", limits={"memory": "32Mi"})
    cluster.wait_for("p", lambda pod: "below current usage" in condition(pod, "PodResizeInProgress").get("message", ""))
    cluster.exec("p", "rm /dev/shm/fill")
    assert wait_resized(cluster, "p")["restartCount"] == 0
    cluster.exec("p", "dd if=/dev/zero of=/dev/shm/fill bs=1M count=50", check=False)
    cluster.wait_for("p", lambda pod: status_of(pod, "main")["lastState"]["terminated"]["reason"] == "OOMKilled")
    assert cluster.wait_event("p", "ResizeCompleted") and cluster.wait_event("p", "ResizeInfeasible")


@pytest.mark.slow
def test_a_booking_grows_while_its_pool_has_room(make: Factory) -> None:
    cluster, in_pool = make.cluster({"pools.idle": "1h", "pools.wait": "1h"}), {"slurm-job.hpk.io/pool": "small"}
    cluster.hpk("pool", "start", "--name=small", "--cpus-per-task=2", "--mem=1G")
    cluster.apply(resizable("p", in_pool), resizable("neighbour", in_pool, "400Mi"))
    cluster.wait_ready("neighbour")
    cluster.wait_ready("p")
    resize(cluster, "p", limits={"memory": "256Mi"})
    wait_resized(cluster, "p")
    resize(cluster, "p", limits={"memory": "2Gi"})
    wait_pending(cluster, "p", "Infeasible")
    resize(cluster, "p", limits={"memory": "800Mi"})
    wait_pending(cluster, "p", "Deferred")
    cluster.kubectl("delete", "pod", "neighbour")
    assert wait_resized(cluster, "p")["restartCount"] == 0
    assert int(cluster.exec("p", MEMORY_LIMIT)) == 800 * MIB
    cluster.apply(resizable("late", in_pool, "400Mi"))
    cluster.wait_event("late", "PoolFull")
