"""Pools on a real Slurm. The tests share one cluster, and run in order."""

import json
import re

import pytest

from tests.harness.cluster import Cluster, pod_manifest
from tests.harness.factory import Factory
from tests.harness.pools import processes_naming
from tests.harness.waiting import eventually

POOL = "slurm-job.hpk.io/pool"
POLITE = "trap 'echo got TERM; exit 0' TERM; sleep 3600 & wait"


@pytest.fixture(scope="module")
def site(module_make: Factory) -> Cluster:
    cluster = module_make.cluster(
        {"network.mode": "host", "pools.wait": "1h", "pods.file_lag": 5}, lab=module_make.lab()
    )
    cluster.apply(pod_manifest("timed", POLITE, {POOL: "short"}, terminationGracePeriodSeconds=20))
    cluster.wait_for("timed", lambda pod: "hpk pool start --name short" in pod["status"]["message"])
    # It has memory for that pod alone, which waits for the limit while the other tests run.
    cluster.hpk("pool", "start", "--name", "short", "--time=1", "--mem=128M")
    return cluster


def sized(name: str, script: str = "sleep 3600", annotations=None, **limits):
    pod = pod_manifest(name, script, annotations or {})
    pod["spec"]["containers"][0]["resources"] = {"limits": limits}
    return pod


def steps(site: Cluster) -> dict[str, str]:
    listing = site.lab.out("squeue", "--steps", "--noheader", "--format=%j %i").splitlines()
    return {name: step for name, step in map(str.split, listing) if name not in ("batch", "hpk-runner")}


def pools(site: Cluster) -> dict[str, list[str]]:
    return {name: rest for name, *rest in map(str.split, site.hpk("pool", "list").stdout.splitlines()[1:])}


def test_bad_flags_are_refused_with_the_reason(site):
    # Slurm 22.05 queues it, and names the limit only once its scheduler has looked at the job. 24.11 refuses it.
    too_many = "Partition(Config|NodeLimit)|node configuration is not available"
    for flags, words in (("-pnowhere", "Invalid partition"), ("--array=1-2", "--array"), ("-N9", too_many)):
        result = site.hpk("pool", "start", flags, check=False)
        assert result.returncode and re.search(words, result.stderr)
    assert set(pools(site)) <= {"short"}


def test_pods_share_a_pool_as_named_steps_and_never_overbook_it(site):
    assert site.hpk("pool", "start", "-N", "2", "-c1", "--mem=2G", "--gres=gpu:2").stdout == "pool1\n"
    job = pools(site)["pool1"][0]
    gpu = {"cpu": "500m", "memory": "99Mi", "nvidia.com/gpu": 1}
    site.apply(*(sized(f"s{n}", "echo $CUDA_VISIBLE_DEVICES; sleep 3600", **gpu) for n in range(4)))
    places = {
        (site.wait_ready(f"s{n}")["status"]["hostIP"], eventually(lambda n=n: site.logs(f"s{n}"))) for n in range(4)
    }
    assert len(places) == 4, "two pods got the same GPU"
    assert all(
        site.job_id(f"s{n}") == steps(site)[f"s{n}"] and site.job_id(f"s{n}").startswith(f"{job}.") for n in range(4)
    )
    assert pools(site)["pool1"][1:5] == ["Ready", "n[1-2]", "4", "2/2"]

    site.apply(
        sized("next", "exit 3", cpu="100m", memory="99Mi"),
        sized("large", "true", cpu="2"),
        sized("out", "true", {POOL: "none"}),
        sized("flags", "true", {"slurm-job.hpk.io/partition": "debug"}),
    )
    for name in ("large", "out", "flags"):
        site.wait_phase(name, "Succeeded")
        assert "." not in site.job_id(name)
    assert site.pod("next")["status"]["reason"] == "PoolFull"
    site.kubectl("delete", "pod", "s3")
    assert site.wait_phase("next", "Failed")["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 3
    assert site.job_id("next").startswith(f"{job}.")


def test_at_the_time_limit_pods_are_warned_and_fail(site):
    status = site.wait_phase("timed", "Failed")["status"]
    assert status["reason"] == "TimeLimit" and site.logs("timed") == "got TERM\n"
    eventually(lambda: "short" not in pools(site))


def test_steps_outlive_the_kubelet_and_the_login_node(site):
    eventually(lambda: set(steps(site)) == {"s0", "s1", "s2"})
    before = steps(site)
    assert not processes_naming(site, "login", "srun")
    site.lab.crash("login")
    site.lab.boot("login")
    site.up({"pools.idle": 8, "pools.auto": True, "pools.auto_max": 2, "pools.auto_flags": "-c1 --mem=1G"})
    assert steps(site) == before and pools(site)["pool1"][3] == "3"
    eventually(lambda: site.exec("s0", "echo here") == "here")
    site.kubectl("delete", "pod", "s2")
    site.run("scancel", before["s1"])
    site.wait_phase("s1", "Failed")
    eventually(lambda: pools(site)["pool1"][3] == "1")
    assert site.pod("s0")["status"]["containerStatuses"][0]["restartCount"] == 0


def test_stopping_a_pool_fails_its_pods(site):
    site.hpk("pool", "stop", "pool1")
    assert site.wait_phase("s0", "Failed")["status"]["reason"] == "Cancelled"
    assert not site.lab.jobs()


def test_pools_grow_with_the_waiting_pods_and_end_when_idle(site):
    site.apply(*(sized(f"a{number}", "sleep 1", cpu="500m") for number in range(8)))
    for number in range(8):
        site.wait_phase(f"a{number}", "Succeeded")
    assert len({site.job_id(f"a{number}").partition(".")[0] for number in range(8)}) <= 2
    eventually(lambda: not site.lab.jobs())


def test_down_ends_pools(site):
    site.apply(sized("last"))
    site.wait_ready("last")
    site.down()
    assert not site.lab.jobs()


def test_inside_one_job_ranks_get_their_share_and_a_pod_that_is_too_large_fails(site):
    flags = {"slurm-job.hpk.io/flags": "--nodes=2 --ntasks=3"}
    ranks = sized("ranks", "echo rank $SLURM_PROCID of $SLURM_NTASKS on $SLURMD_NODENAME", flags, cpu="1")
    manifest = site.put("inside.yaml", "\n---\n".join(map(json.dumps, (ranks, sized("large", cpu="3")))))
    result = site.run(
        "salloc", "-N2", "--ntasks-per-node=2", "--mem=2G", "hpk", "run", "-f", manifest, check=False, timeout=300
    )
    output = result.stdout + result.stderr
    places = dict(re.findall(r"rank (\d) of 3 on (n\d)", output))
    assert (sorted(places), set(places.values())) == (["0", "1", "2"], {"n1", "n2"}), output
    assert result.returncode and "needs 1 task(s) of 3 CPUs" in output
