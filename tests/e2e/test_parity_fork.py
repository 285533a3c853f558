"""Forked pods: the parity cases, and then what becomes of pods when their runner or their pool ends."""

import json
from collections.abc import Callable, Iterator

import pytest

from tests.harness.cluster import Cluster, pod_manifest
from tests.harness.factory import Factory
from tests.harness.parity import each_case, running_cases
from tests.harness.pools import GROUPS, QUICK_FORKED, kill_on_nodes, processes_naming
from tests.harness.waiting import eventually

POLITE = "trap 'sleep 1; echo got TERM; exit 0' TERM; sleep 3600 & wait"


@pytest.fixture(scope="module")
def site(module_make: Factory) -> Cluster:
    settings = {"pools.idle": "1h", "pools.wait": "1h", "pools.launch": "fork", "pools.pack": "off"}
    cluster = module_make.cluster(settings, lab=module_make.lab())
    cluster.hpk("pool", "start", "--nodes=2", "--cpus-per-task=16", "--mem=12G", "--gres=gpu:2")
    return cluster


@pytest.fixture(scope="module")
def parity(request: pytest.FixtureRequest, site: Cluster) -> Iterator[Callable[[str], None]]:
    with running_cases(request, site) as check:
        yield check


@each_case(*GROUPS, quick=QUICK_FORKED)
def test_case(parity: Callable[[str], None], case: str) -> None:
    parity(case)


def on_node(name: str, node: str, script: str, **limits):
    pod = pod_manifest(name, script, {"slurm-job.hpk.io/pool": "pool1", "slurm-job.hpk.io/flags": f"-w {node}"})
    pod["spec"]["containers"][0]["resources"] = {"limits": limits}
    pod["spec"]["terminationGracePeriodSeconds"] = 20
    return pod


def test_pods_are_no_steps_and_each_has_its_own_gpu(site):
    gpu = {"nvidia.com/gpu": 1}
    names = {f"gpu-{node}-{number}": node for node in ("n1", "n2") for number in range(2)}
    site.apply(*(on_node(name, node, f"echo $CUDA_VISIBLE_DEVICES; {POLITE}", **gpu) for name, node in names.items()))
    site.apply(on_node("plain-n1", "n1", POLITE), on_node("plain-n2", "n2", POLITE))
    places = {(site.wait_ready(name)["status"]["hostIP"], eventually(lambda n=name: site.logs(n))) for name in names}
    assert len(places) == 4 and all(".p" in site.job_id(name) for name in (*names, "plain-n1", "plain-n2"))
    assert set(site.lab.out("squeue", "--steps", "--noheader", "--format=%j").split()) == {"batch", "hpk-runner"}
    assert not processes_naming(site, "login", "job.sh")


def test_pods_outlive_their_runner_and_forker(site):
    again = on_node("again", "n2", "until [ -e /tmp/cue ]; do sleep 0.2; done; exit 1")
    again["spec"]["restartPolicy"] = "OnFailure"
    site.apply(again)
    for name in ("again", "plain-n1", "plain-n2"):
        site.wait_ready(name)
    kill_on_nodes(site, "hpk.agent.runner.")
    site.apply(on_node("later-n1", "n1", "true"), on_node("later-n2", "n2", "exit 3"))
    site.wait_phase("later-n1", "Succeeded")
    site.wait_phase("later-n2", "Failed")
    site.exec("again", "touch /tmp/cue", check=False)  # Its next run needs the image that the dead forker had mounted.
    site.wait_for("again", lambda pod: pod["status"]["containerStatuses"][0]["restartCount"] == 1)
    site.wait_ready("again")
    site.kubectl("delete", "pod", "again", "--grace-period=1")
    assert site.exec("plain-n1", "echo here") == site.exec("plain-n2", "echo here") == "here"


def test_at_the_end_of_the_pool_pods_get_their_grace_period_and_nothing_is_left(site):
    site.run("scancel", site.job_id("plain-n1").partition(".")[0])
    for name in ("plain-n1", "plain-n2", "gpu-n1-0", "gpu-n2-0"):
        assert site.wait_phase(name, "Failed")["status"]["reason"] == "Cancelled"
        assert site.logs(name).endswith("got TERM\n")
    for node in ("n1", "n2"):
        eventually(lambda node=node: not processes_naming(site, node, str(site.home)))
        assert not list(site.lab.outside("/tmp", node).glob("hpk-pod.*"))


@pytest.mark.slow
def test_hpk_run_forks_pods_and_ranks_and_leaves_no_step(site):
    ranks = pod_manifest("ranks", "echo rank $SLURM_PROCID", {"slurm-job.hpk.io/flags": "--nodes=2 --ntasks=2"})
    manifest = site.put("inside.yaml", "\n---\n".join(map(json.dumps, (ranks, pod_manifest("one", "echo forked")))))
    has_runners = "squeue -hs -j $SLURM_JOB_ID -o %j | grep -q hpk-"  # The site's own pool has such steps too.
    script = f"hpk run --set pools.launch=fork -f {manifest} && while {has_runners}; do sleep 1; done"
    output = site.run("salloc", "-N2", "--ntasks-per-node=2", "--mem=2G", "sh", "-c", script, timeout=300).stdout
    assert {"rank 0", "rank 1", "forked"} <= set(output.splitlines())
