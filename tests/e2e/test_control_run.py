"""`hpk run`, and a second user's cluster beside the first."""

import json

from tests.harness.cluster import MIRROR, Cluster, pod_manifest
from tests.harness.factory import Factory
from tests.harness.lab import CHECKOUT
from tests.harness.waiting import eventually


def nothing_left(cluster: Cluster, job: str) -> bool:
    """Of a temporary cluster: its folder, and its processes."""
    found = [path.name for path in cluster.lab.outside(cluster.home).glob(f"runs/{job}-*")]
    for node in ("login", "n1", "n2"):
        listing = cluster.lab.out("ps", "-eww", "-o", "args=", node=node, user="root")
        found += [line for line in listing.splitlines() if f"{cluster.home}/runs/{job}-" in line]
    assert found == []
    return True


def test_two_runs_at_once_return_their_status_and_leave_nothing(make: Factory) -> None:
    cluster = make.cluster(start=False)
    cluster.put("config.yaml", json.dumps(MIRROR))
    failing = pod_manifest("failing", "echo from-the-pod; exit 7")
    template = {"spec": pod_manifest("", "echo from-the-job")["spec"]}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "fine"}, "spec": {"template": template}}
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "new"}}
    failing["metadata"]["namespace"] = "new"
    manifest = cluster.put("my work, 1.yaml", "\n---\n".join(["", *map(json.dumps, (namespace, job, failing))]))
    output, marker = cluster.home / "run.out", cluster.home / "marker"
    sbatch = ("sbatch", "--parsable", "--cpus-per-task=4", "--mem=4G")
    first = cluster.run(*sbatch, f"--output={output}", CHECKOUT / "examples/hpk-run.sbatch", manifest).stdout.strip()

    script = "kubectl run endless --image=busybox:1.36 -- sleep 600"
    script += "; kubectl wait --for=condition=Ready --timeout=3m pod/endless"
    wrapped = f"hpk run -- sh -ec '{script}; touch {marker}; sleep 600'; echo more"  # the shell dies first
    second = cluster.run(*sbatch, "--output=/dev/null", f"--wrap={wrapped}").stdout.strip()
    eventually(cluster.lab.outside(marker).exists, timeout=240)
    assert list(cluster.lab.outside(cluster.home).glob(f"runs/{second}-*"))
    cluster.run("scancel", second)

    eventually(lambda: not {first, second} & {row[0] for row in cluster.lab.jobs()}, timeout=240)
    text = cluster.lab.outside(output).read_text()
    assert "from-the-pod" in text
    assert "from-the-job" in text
    assert "ExitCode=7:0" in cluster.run("scontrol", "show", "job", first).stdout
    eventually(lambda: nothing_left(cluster, first) and nothing_left(cluster, second), timeout=60)


def test_under_salloc_pods_use_both_nodes_and_the_run_ends_with_the_job(make: Factory) -> None:
    cluster = make.cluster(start=False)
    cluster.put("config.yaml", json.dumps(MIRROR))
    pods = [pod_manifest(name) for name in ("one", "two")]
    for pod in pods:
        pod["spec"]["containers"][0]["resources"] = {"requests": {"cpu": "1"}}
    manifest, marker = cluster.put("pods.yaml", "\n---\n".join(["", *map(json.dumps, pods)])), cluster.home / "marker"
    script = "kubectl wait --for=condition=Ready --timeout=3m pods --all >&2"
    script += "; kubectl get pods -o 'jsonpath={.items[*].status.hostIP}' >$0.new"
    script += '; echo " $SLURM_JOB_ID" >>$0.new; mv $0.new $0; exec sleep 600'
    salloc = ("salloc", "--nodes=2", "--mem=2G")
    with cluster.spawn(*salloc, "hpk", "run", "-f", manifest, "--", "sh", "-ec", script, marker):
        eventually(cluster.lab.outside(marker).exists, timeout=240)
        *addresses, job = cluster.lab.outside(marker).read_text().split()
        assert set(addresses) == {cluster.lab.address(node) for node in ("n1", "n2")}
        cluster.run("scancel", job)
        eventually(lambda: nothing_left(cluster, job))


def test_run_explains_itself_outside_an_allocation(make: Factory) -> None:
    refused = make.cluster(start=False).hpk("run", "--", "true", check=False)
    assert refused.returncode == 1
    assert "sbatch, salloc or srun" in refused.stderr


def test_a_second_user_has_a_cluster_of_their_own_even_without_slurm(shared_cluster: Cluster, make: Factory) -> None:
    bob = make.cluster(user="bob", start=False)
    without_slurm = 'PATH=$(dirname "$(command -v hpk)") hpk up'
    assert "--local" in bob.run("bash", "-c", without_slurm, check=False).stderr
    bob.up({}, "--local")
    bob.apply(pod_manifest("bobs", "exit 1", restartPolicy="Always"))
    eventually(lambda: bob.status()["crash_looping"] == ["default/bobs"])
    assert shared_cluster.pod("bobs") is None
    assert bob.status()["api"] != shared_cluster.status()["api"]
