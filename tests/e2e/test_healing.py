"""Jobs that die early, purged images and suspended jobs, at a site whose `squeue --steps` lists nothing."""

import json

import pytest

from tests.harness.cluster import BUSYBOX, Cluster, pod_manifest
from tests.harness.factory import Factory
from tests.harness.pools import kill_on_nodes, processes_naming
from tests.harness.waiting import eventually

POOL, FLAGS = "slurm-job.hpk.io/pool", "slurm-job.hpk.io/flags"


@pytest.fixture(scope="module")
def site(module_make: Factory) -> Cluster:
    cluster = module_make.cluster(start=False, lab=module_make.lab(rules="step-manager"))
    prologue = f'test ! -e {cluster.home}/broken-$HPK_NODE || {{ echo "no room on $HPK_NODE"; false; }}'
    cluster.up({"runtime.prologue": prologue, "pods.file_lag": 1})
    return cluster


def ready(pod) -> dict:
    return next(each for each in pod["status"]["conditions"] if each["type"] == "Ready")


def orphan(site: Cluster, pod: str) -> None:
    """Kill the pod's srun together with its helper, which leaves the step running."""
    script = f"{site.pod(pod)['metadata']['uid']}/job.sh"
    for node in ("n1", "n2"):
        if pids := processes_naming(site, node, "srun", script):
            group = site.run("ps", "-o", "pgid=", pids[0], node=node).stdout.strip()
            site.run("bash", "-c", f"kill -KILL -- -{group}", node=node)
            return
    raise AssertionError(f"{pod} has no srun")


def test_a_purged_image_is_pulled_again_for_a_queued_pod(site):
    site.apply(pod_manifest("purged", "echo ran", {FLAGS: "--hold"}))
    job = site.job_id("purged")
    (image,) = (each for each in json.loads(site.hpk("image", "list", "--json").stdout) if BUSYBOX in each["name"])
    assert image["path"].startswith(str(site.home))
    site.run("rm", "-f", image["path"])
    site.run("scontrol", "release", job)
    site.wait_phase("purged", "Succeeded")
    assert site.job_id("purged") == job and site.wait_event("purged", "ImageMissing")


def test_replicas_back_off_and_steer_clear_of_a_node_that_keeps_failing(site):
    site.run("touch", site.home / "broken-n1")
    labels, spec = {"app": "web"}, pod_manifest("web")["spec"] | {"restartPolicy": "Always"}
    template = {"metadata": {"labels": labels, "annotations": {POOL: "none"}}, "spec": spec}
    wanted = {"replicas": 3, "selector": {"matchLabels": labels}, "template": template}
    site.apply({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": wanted})
    eventually(lambda: "Avoiding node n1" in site.hpk("status").stdout)
    site.kubectl("rollout", "status", "deployment/web", "--timeout=120s")
    assert [pod["status"]["phase"] for pod in site.pods("app=web")] == ["Running"] * 3
    assert [node for *_, node in site.lab.jobs()] == ["n2"] * 3
    eventually(lambda: "Backing off" not in site.hpk("status").stdout)
    site.kubectl("delete", "deployment", "web", "--wait=false")
    site.run("rm", site.home / "broken-n1")


def test_suspended_pods_are_not_ready_and_orphaned_steps_end_only_when_they_are_gone(site):
    site.hpk("pool", "start", "-N2", "-c1", "--mem=1G")
    site.apply(pod_manifest("own", annotations={POOL: "none"}), pod_manifest("kept"), pod_manifest("killed"))
    for name in ("own", "kept", "killed"):
        site.wait_ready(name)
    jobs = f"{site.job_id('own')},{site.job_id('kept').partition('.')[0]}"
    site.lab.run("scontrol", "suspend", jobs, user="root")
    site.apply(pod_manifest("nudge", "true", {POOL: "none"}))  # A submission makes the kubelet poll.
    for name in ("own", "kept"):
        site.wait_for(name, lambda pod: ready(pod).get("reason") == "Suspended" and ready(pod)["status"] == "False")
        site.wait_event(name, "Suspended")
    site.lab.run("scontrol", "resume", jobs, user="root")
    for name in ("own", "kept"):
        site.wait_ready(name)

    for name in ("kept", "killed"):
        orphan(site, name)
    kill_on_nodes(site, "hpk.agent.runner.main")
    site.run("scancel", site.job_id("killed"))
    site.wait_phase("killed", "Failed")
    eventually(lambda: site.exec("kept", "echo here") == "here")
    assert site.pod("kept")["status"]["phase"] == "Running"


def test_a_folder_that_hangs_at_the_start_holds_up_only_its_pod_which_keeps_its_address(site):
    site.apply(pod_manifest("hung", "echo ran", {FLAGS: "--hold"}))
    job, plan = site.job_id("hung"), site.state / "pods" / site.pod("hung")["metadata"]["uid"] / "plan.json"
    address = json.loads(site.run("cat", plan).stdout)["network"]["ip"]
    site.down("--keep-running")
    site.run("sh", "-c", 'mv "$0" "$0.kept" && mkfifo "$0"', plan)
    site.up()
    site.apply(pod_manifest("other"))
    assert site.wait_ready("other")["status"]["podIP"] != address
    site.run("sh", "-c", 'mv "$0" "$0.fifo" && cp "$0.kept" "$0" && cat "$0" >"$0.fifo"', plan)
    site.run("scontrol", "release", job)
    assert site.wait_phase("hung", "Succeeded")["status"]["podIP"] == address


def test_where_srun_is_refused_outside_jobs_the_pool_starts_its_own_steps(make):
    site = make.cluster({"network.mode": "host"}, lab=make.lab(rules="no-srun-jobid"))
    site.hpk("pool", "start", "-N2", "-c1", "--mem=1G")
    site.apply(pod_manifest("good", "echo ran"), pod_manifest("bad", "exit 3"), pod_manifest("long"))
    site.wait_phase("good", "Succeeded")
    site.wait_phase("bad", "Failed")
    site.wait_ready("long")
    assert all("." in site.job_id(name) for name in ("good", "bad", "long")) and site.logs("good") == "ran\n"
    site.run("scancel", site.job_id("long"))
    site.wait_phase("long", "Failed")


@pytest.mark.slow
def test_while_the_kubelet_is_away_an_idle_pool_ends_and_a_busy_one_does_not(make):
    site = make.cluster({"network.mode": "host", "pools.idle": 20}, lab=make.lab(rules="step-manager"))
    site.apply(pod_manifest("kept", annotations={POOL: "busy"}))
    site.hpk("pool", "start", "--name=busy", "-N2", "-c1", "--mem=1G")
    site.wait_ready("kept")
    site.hpk("pool", "start", "--name=idle", "-N2", "-c1", "--mem=1G")
    site.down("--keep-running")
    assert len(site.lab.jobs()) == 2
    eventually(lambda: "hpk-pool-idle" not in str(site.lab.jobs()), timeout=300)
    site.run("sleep", "115")  # The busy pool's runners have been idle long enough by then, if they ever are.
    assert [job[1:3] for job in site.lab.jobs()] == [["hpk-pool-busy", "RUNNING"]]
