"""etcd is lost, damaged and overfilled, in one cluster."""

import json
import shutil
from pathlib import Path

import pytest

from tests.harness.cluster import MIRROR, Cluster, pod_manifest, set_flags
from tests.harness.factory import Factory
from tests.harness.waiting import eventually

CONFIG_MAPS = "/api/v1/namespaces/default/configmaps"
# What a strict login node allows.
LIMITED = ("prlimit", f"--as={8 << 30}")
RAISE_ALARM = """
import sys, pathlib
from hpk.etcd.client import Etcd
etcd = Etcd(pathlib.Path(sys.argv[1]))
member = etcd._call("maintenance/status")["header"]["member_id"]
etcd._call("maintenance/alarm", {"action": "ACTIVATE", "memberID": member, "alarm": "NOSPACE"})
"""


@pytest.fixture(scope="module")
def site(module_make: Factory) -> Cluster:
    cluster = module_make.cluster(start=False)
    cluster.run(*LIMITED, "hpk", "up", *set_flags({**MIRROR, "cluster.backups": 2}))
    cluster.apply(claim("shared"), writer("steady", "shared"))
    cluster.wait_ready("steady")
    return cluster


def outside(cluster: Cluster, name: str) -> Path:
    return cluster.lab.outside(cluster.state / name)


def taken(folder: Path) -> int:
    return sum(max(path.stat().st_blocks * 512, path.stat().st_size) for path in folder.rglob("*"))


def files_of(folder: Path) -> dict[Path, tuple[int, int]]:
    """All but what running jobs write."""
    paths = (path for path in folder.rglob("*") if path.is_file() and "pods" not in path.parts)
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in paths}


def claim(name: str) -> dict:
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}


def writer(name: str, volume: str, then: str = "sleep 3600", **spec: object) -> dict:
    """Notes each of its runs in the claim."""
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": volume}}]
    pod = pod_manifest(name, f"echo ran >> /data/{name}; echo hello; {then}", volumes=volumes, **spec)
    pod["spec"]["containers"][0]["volumeMounts"] = [{"name": "data", "mountPath": "/data"}]
    return pod


def runs(cluster: Cluster, name: str) -> str:
    return "".join(path.read_text() for path in outside(cluster, "volumes").glob(f"*/{name}"))


def version(cluster: Cluster) -> int:
    return int(cluster.api(CONFIG_MAPS)["metadata"]["resourceVersion"])


def test_an_empty_cluster_is_small(site: Cluster) -> None:
    assert taken(outside(site, "etcd")) < 25 << 20


def test_lost_or_damaged_files_are_refused_and_the_backup_of_down_brings_all_back(site: Cluster) -> None:
    job = site.job_id("steady")
    site.api(CONFIG_MAPS, "POST", {"metadata": {"name": "last"}, "data": {"text": "x" * 900_000}})
    seen = version(site)
    site.down("--keep-running")
    assert {path.stat().st_mode & 0o777 for path in outside(site, "backups").iterdir()} == {0o600}
    etcd = outside(site, "etcd")
    away = etcd.rename(etcd.with_name("away"))
    for damage in ("removed", "cut short"):
        if damage == "cut short":
            away.rename(etcd)
            site.run("truncate", "--size=20000", site.state / "etcd/member/snap/db")
        before = files_of(site.lab.outside(site.home))
        refused = site.hpk("up", check=False)
        assert refused.returncode == 1 and "`hpk restore`" in refused.stderr, damage
        assert files_of(site.lab.outside(site.home)) == before
    assert "nothing was changed" in site.hpk("restore", stdin="n\n", check=False).stderr
    site.hpk("restore", "--yes")
    (aside,) = etcd.parent.glob("etcd.damaged-*")
    assert (aside / "member/snap/db").stat().st_size == 20000
    assert int(site.api(f"{CONFIG_MAPS}/last")["metadata"]["resourceVersion"]) > seen
    assert "Expired" in str(site.kubectl("get", f"--raw={CONFIG_MAPS}?watch=1&resourceVersion={seen}").stdout)
    eventually(lambda: site.exec("steady", "cat /data/steady") == "ran")
    assert (site.job_id("steady"), site.logs("steady")) == (job, "hello\n")


def test_an_old_backup_ends_nothing_and_runs_nothing_twice(site: Cluster) -> None:
    gate = [{"name": "wait"}]
    site.apply(*(writer(name, "shared", "true", schedulingGates=gate) for name in ("finished", "deleted")))
    file = site.home / "my backup"
    site.hpk("backup", file)
    for name in ("finished", "deleted"):
        site.api(f"/api/v1/namespaces/default/pods/{name}", "PATCH", {"spec": {"schedulingGates": None}})
    site.apply(claim("newer"), writer("unknown", "newer"))
    for name in ("finished", "deleted"):
        site.wait_phase(name, "Succeeded")
    gone = site.pod("deleted")["metadata"]["uid"]
    site.kubectl("delete", "pod", "deleted")
    uid, job = site.wait_ready("unknown")["metadata"]["uid"], site.job_id("unknown")
    eventually(lambda: site.run("grep", gone, site.state / "removed"))
    seen = version(site)

    shutil.rmtree(outside(site, "etcd"))
    site.run("kill", "-9", site.status()["components"]["etcd"]["pid"])
    eventually(lambda: "hpk restore" in " ".join(site.status()["notices"]))
    assert "`hpk restore`" in site.hpk("up", check=False).stderr
    assert not outside(site, "etcd").exists()

    assert f"default/unknown, job {job} (running)" in site.hpk("restore", "--yes", file).stdout
    assert version(site) > seen
    for name in ("finished", "deleted"):
        site.api(f"/api/v1/namespaces/default/pods/{name}", "PATCH", {"spec": {"schedulingGates": None}})
    site.wait_phase("finished", "Succeeded")
    assert site.wait_phase("deleted", "Failed")["status"]["reason"] == "StateLost"
    site.down("--keep-running")
    site.up()
    eventually(lambda: f"left alone: {job}." in " ".join(site.status()["notices"]))
    site.apply(pod_manifest("later", "true"))
    site.wait_phase("later", "Succeeded")
    assert [row[2] for row in site.lab.jobs() if row[0] == job] == ["RUNNING"]
    assert [runs(site, name) for name in ("steady", "finished", "deleted", "unknown")] == ["ran\n"] * 4
    site.run("scancel", job)
    eventually(lambda: not outside(site, f"pods/{uid}/plan.json").exists())
    assert "hello" in "".join(path.read_text() for path in outside(site, f"pods/{uid}/logs").glob("*.log"))
    assert len(list(outside(site, "backups").iterdir())) == 2


def test_the_alarm_is_cleared_and_the_room_given_back(site: Cluster) -> None:
    site.api(CONFIG_MAPS, "POST", {"metadata": {"name": "large"}})
    for number in range(30):
        site.api(f"{CONFIG_MAPS}/large", "PATCH", {"data": {"text": str(number).ljust(1_000_000)}})
    site.python(RAISE_ALARM, json.loads(outside(site, "cluster.json").read_text())["sockets"])
    eventually(lambda: "cleared its alarm" in " ".join(site.status()["notices"]))
    site.api(f"{CONFIG_MAPS}/large", "DELETE")
    assert outside(site, "etcd/member/snap/db").stat().st_blocks * 512 < 10 << 20


@pytest.mark.slow
def test_large_updates_leave_nothing_behind(site: Cluster) -> None:
    def memory() -> int:
        pid = site.status()["components"]["etcd"]["pid"]
        return int(site.run("ps", "-o", "rss=", "-p", pid).stdout) << 10

    site.api(CONFIG_MAPS, "POST", {"metadata": {"name": "churn"}})
    for number in range(200):
        site.api(f"{CONFIG_MAPS}/churn", "PATCH", {"data": {"text": str(number).ljust(1_000_000)}})
    site.api(f"{CONFIG_MAPS}/churn", "DELETE")
    eventually(lambda: taken(outside(site, "etcd")) < 110 << 20, 300)
    eventually(lambda: memory() < 150 << 20, 600)


@pytest.mark.slow
def test_a_cluster_without_backups_can_go_on_empty(make: Factory) -> None:
    cluster = make.cluster({"cluster.backups": 0})
    cluster.apply(pod_manifest("steady"))
    cluster.wait_ready("steady")
    job = cluster.job_id("steady")
    cluster.down("--keep-running")
    shutil.rmtree(outside(cluster, "etcd"))
    for command in (["up"], ["restore", "--yes"]):
        assert "hpk restore --empty" in cluster.hpk(*command, check=False).stderr
    assert f"job {job} (running)" in cluster.hpk("restore", "--yes", "--empty").stdout
    assert not cluster.pods() and job in [row[0] for row in cluster.lab.jobs()]
    cluster.down()
    assert job not in [row[0] for row in cluster.lab.jobs()]


@pytest.mark.slow
def test_backup_and_restore_work_from_another_login_node(make: Factory) -> None:
    cluster = make.cluster(lab=make.lab(nodes=1, logins=2))
    cluster.api(CONFIG_MAPS, "POST", {"metadata": {"name": "kept"}})
    cluster.hpk("backup", cluster.home / "file", node="login2")
    cluster.api(f"{CONFIG_MAPS}/kept", "DELETE")
    cluster.node = "login2"
    cluster.hpk("restore", "--yes", cluster.home / "file")
    assert cluster.api(f"{CONFIG_MAPS}/kept")
