"""A home is copied, moved and spelled in another way, and nothing in it or in the original is lost."""

from pathlib import Path

from tests.harness.cluster import Cluster, pod_manifest
from tests.harness.factory import Factory
from tests.harness.lab import TOOLS
from tests.harness.waiting import eventually

NEST = """
import os, sys
os.chdir(sys.argv[1])
for _ in range(1200):
    os.mkdir("nested"), os.chdir("nested")
"""


def claim(name: str, storage_class: str = "standard") -> dict:
    spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Mi"}}}
    head = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}}
    return head | {"spec": spec | {"storageClassName": storage_class}}


def append(cluster: Cluster, name: str) -> list[str]:
    """A pod adds its name to a file in the claim `data`, and prints the file."""
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    manifest = pod_manifest(name, f"echo {name} >>/data/file; cat /data/file", volumes=volumes)
    manifest["spec"]["containers"][0]["volumeMounts"] = [{"name": "data", "mountPath": "/data"}]
    cluster.apply(manifest)
    cluster.wait_phase(name, "Succeeded")
    return cluster.logs(name).split()


def volumes(cluster: Cluster) -> dict[str, Path]:
    """By their claims' names."""
    specs = [volume["spec"] for volume in cluster.api("/api/v1/persistentvolumes")["items"]]
    return {spec["claimRef"]["name"]: Path(spec["hostPath"]["path"]) for spec in specs}


def exists(cluster: Cluster, path: Path) -> bool:
    return cluster.lab.outside(path).exists()


def duplicate(make: Factory, cluster: Cluster, *command: str, running: bool = False) -> Cluster:
    other = make.cluster(start=False)
    errors = cluster.run(*command, cluster.home, other.home, check=not running).stderr.splitlines()
    assert all("No such file or directory" in line for line in errors)  # A running cluster's files come and go.
    return other


def refusal(cluster: Cluster, *flags: str) -> str:
    config = cluster.lab.outside(cluster.home / "config.yaml").read_bytes()
    result = cluster.hpk("up", *flags, check=False)
    assert result.returncode == 1
    assert cluster.lab.outside(cluster.home / "config.yaml").read_bytes() == config
    return result.stderr


def test_a_copy_is_a_cluster_of_its_own(make: Factory) -> None:
    old = make.cluster({"pools.idle": "1h"})
    old.hpk("pool", "start", "--name=pool", "--cpus-per-task=1", "--mem=200M")
    own_job, in_pool = {"slurm-job.hpk.io/pool": "none"}, {"slurm-job.hpk.io/pool": "pool"}
    old.apply(claim("data", "retained"), claim("deep"), claim("deeper"))
    old.apply(pod_manifest("job", annotations=own_job), pod_manifest("step", annotations=in_pool))
    assert append(old, "first") == ["first"]
    running = {name: old.wait_ready(name)["status"]["containerStatuses"] for name in ("job", "step")}
    assert "node.name" in refusal(old, "--set=node.name=x")
    assert "network.pod_cidr" in refusal(old, "--set=network.pod_cidr=10.9.0.0/16")

    hasty = duplicate(make, old, "cp", "-a", running=True)
    assert "was running" in refusal(hasty)
    hasty.hpk("delete", "--yes")

    old.down("--keep-running")
    new = duplicate(make, old, "cp", "-a")
    assert "is a copy of" in new.hpk("up").stderr
    assert "Adopting the jobs of 2 pod(s)" in old.hpk("up").stdout
    assert all(path.is_relative_to(new.home) for path in volumes(new).values())
    assert append(new, "second") == ["first", "second"]
    assert new.logs("first") == "first\n"
    for name in running:
        assert new.wait_phase(name, "Failed")["status"]["reason"] == "StateLost"
    new.kubectl("delete", "pod", *running)
    server = new.kubectl("config", "view", "-o", "jsonpath={.clusters[0].cluster.server}").stdout
    assert old.kubectl(f"--server={server}", "--insecure-skip-tls-verify", "get", "pods", check=False).returncode

    paths = volumes(new)
    for name in ("deep", "deeper"):
        new.python(NEST, paths[name])
    new.kubectl("delete", "pvc", "deep")
    eventually(lambda: not exists(new, paths["deep"]), what="the volume to be removed")
    new.hpk("delete", "--yes")
    assert not exists(new, new.state)

    assert [exists(old, path) for path in volumes(old).values()] == [True] * 3
    assert append(old, "third") == ["first", "third"]
    for name, before in running.items():
        assert old.exec(name, "echo alive") == "alive"
        assert old.pod(name)["status"]["containerStatuses"] == before


def test_a_home_moves_with_its_volumes_images_and_tools(make: Factory) -> None:
    old = make.cluster(start=False)
    old.env["HPK_TOOLS"] = ""
    old.run("mkdir", old.home)
    old.run("cp", "-a", f"{TOOLS}/.", old.home / "tools")
    old.up({"volumes.folder": str(old.home / "data")})
    old.hpk("up", "--set=node.name=renamed")  # It has no pods yet.
    old.apply(claim("data"))
    assert append(old, "first") == ["first"]

    alias = duplicate(make, old, "ln", "-s")
    alias.env["HPK_TOOLS"] = ""
    assert "The cluster is running" in alias.hpk("up").stdout
    alias.down()

    new = duplicate(make, old, "mv")
    new.env["HPK_TOOLS"] = ""
    assert "was moved from" in new.hpk("up", "--set=images.mirrors={docker.io: 'http://127.0.0.1:1'}").stderr
    new.apply(claim("later"))
    assert append(new, "second") == ["first", "second"]
    assert new.logs("first") == "first\n"
    assert {name: path.parent for name, path in volumes(new).items()} == dict.fromkeys(
        ("data", "later"), new.home / "data"
    )
    assert not exists(old, old.home)
    new.hpk("delete", "--yes")
    assert not any(new.lab.outside(new.home / "data").iterdir())
