"""A Slurm that tracks jobs and limits their memory with cgroups. It needs a machine with cgroup v1."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.harness.cluster import MIRROR, Cluster, pod_manifest
from tests.harness.factory import Factory
from tests.harness.waiting import eventually

pytestmark = pytest.mark.slow

FLAGS = "slurm-job.hpk.io/flags"
CONTROLLERS = ("freezer", "memory")
POLITE = "trap 'echo got TERM; exit 0' TERM; echo up; sleep 3600 & wait"
HOG = "dd if=/dev/zero of=/dev/null bs=600M count=1 || echo killed"
# It runs in a new cgroup namespace, so slurmd's cgroups lie below the test's own and within its limits.
RESTART_SLURMD = f"""
kill $(ps -C slurmd -o pid=)
while ps -C slurmd -o stat= | grep -qv Z; do sleep 0.2; done
mount -t tmpfs -o mode=755 cgroups /sys/fs/cgroup
for name in {" ".join(CONTROLLERS)}; do
    mkdir /sys/fs/cgroup/$name
    mount -t cgroup -o $name cgroup /sys/fs/cgroup/$name
done
printf '%s\\n' CgroupPlugin=cgroup/v1 ConstrainRAMSpace=yes ConstrainSwapSpace=yes >/etc/slurm/cgroup.conf
sed -i 's,proctrack/linuxproc,proctrack/cgroup,; s,task/none,task/cgroup,' /etc/slurm/slurm.conf
slurmd
"""


def slurms_cgroups() -> set[Path]:
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    assert own.keys() >= set(CONTROLLERS), "these tests need cgroup v1"
    return {path for name in CONTROLLERS for path in Path(f"/sys/fs/cgroup/{name}{own[name]}").glob("slurm*/**/")}


@pytest.fixture(scope="module")
def site() -> Iterator[Cluster]:
    def remove_cgroups() -> bool:
        for path in sorted(slurms_cgroups(), reverse=True):
            with contextlib.suppress(OSError):  # busy until its last process has gone
                path.rmdir()
        return not slurms_cgroups()

    assert not slurms_cgroups(), "another slurmd has cgroups here"
    with Factory() as make:
        make.callback(eventually, remove_cgroups, 30, "slurmd's cgroups to go")
        lab = make.lab("DebugFlags=NO_CONF_HASH", nodes=1)
        lab.run("unshare", "--cgroup", "bash", "-ec", RESTART_SLURMD, user="root", node="n1")
        yield make.cluster({"pods.file_lag": 5}, lab=lab)


def no_scratch(site: Cluster) -> None:
    def check() -> bool:
        assert site.lab.sh("find /tmp -maxdepth 1 -user alice", node="n1", user="root") == ""
        return True

    eventually(check, 15, "the node's scratch to go")


def test_a_pod_runs_in_its_jobs_cgroup_and_scancel_fails_it(site):
    site.apply(pod_manifest("cancelled", POLITE, terminationGracePeriodSeconds=20))
    site.wait_ready("cancelled", 60)
    eventually(lambda: "up" in site.logs("cancelled"))
    job = site.job_id("cancelled")
    members = site.lab.sh(f"ps -o comm= $(cat /sys/fs/cgroup/memory/slurm*/*/job_{job}/*/*/cgroup.procs)", node="n1")
    assert "sleep" in members.split()
    site.run("scancel", job)
    assert site.wait_phase("cancelled", "Failed")["status"]["reason"] == "Cancelled"
    assert "got TERM" in site.logs("cancelled")
    no_scratch(site)


def test_a_later_pod_clears_the_scratch_of_one_that_outlasted_killwait(site):
    site.apply(pod_manifest("stubborn", "trap '' TERM; sleep 3600", terminationGracePeriodSeconds=3600))
    site.wait_ready("stubborn", 60)
    site.run("scancel", site.job_id("stubborn"))
    assert site.wait_phase("stubborn", "Failed")["status"]["reason"] == "Cancelled"
    left = site.lab.sh("echo /tmp/hpk-pod.*", node="n1")
    site.run("touch", "--date=1 hour ago", left, node="n1")  # new folders are left alone
    site.apply(pod_manifest("later"))
    eventually(lambda: not site.lab.outside(left, "n1").exists(), 90, "the abandoned scratch to go")
    site.kubectl("delete", "pod", "later")


def test_a_pod_over_its_jobs_memory_fails_although_it_exits_with_0(site):
    site.apply(pod_manifest("hog", HOG, {FLAGS: "--mem=200M"}))
    status = site.wait_phase("hog", "Failed", 60)["status"]
    assert status["reason"] == "OutOfMemory"
    assert status["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 0


def test_a_pod_succeeds_if_the_run_after_the_kernels_kill_does(site):
    script = "test -e /v/again && exit 0; : >/v/again; exec dd if=/dev/zero of=/dev/null bs=400M count=1"
    volumes = [{"name": "v", "emptyDir": {}}]
    pod = pod_manifest("again", script, {FLAGS: "--mem=128M"}, restartPolicy="OnFailure", volumes=volumes)
    pod["spec"]["containers"][0]["volumeMounts"] = [{"name": "v", "mountPath": "/v"}]
    site.apply(pod)
    site.wait_phase("again", "Succeeded")
    eventually(lambda: "JobState=OUT_OF_MEMORY" in site.run("scontrol", "show", "job", site.job_id("again")).stdout)
    status = site.pod("again")["status"]
    reasons = [status["containerStatuses"][0][state]["terminated"]["reason"] for state in ("lastState", "state")]
    assert (status["phase"], status.get("reason"), reasons) == ("Succeeded", None, ["OOMKilled", "Completed"])


def test_in_a_pool_only_the_pod_that_exhausts_its_memory_fails(site):
    site.hpk("pool", "start", "-c2", "--mem=500M")
    site.apply(pod_manifest("neighbour", "until [ -e /tmp/go ]; do sleep 0.5; done"))
    site.wait_ready("neighbour", 60)
    site.apply(pod_manifest("step-hog", HOG))
    assert "." in site.job_id("step-hog")
    assert site.wait_phase("step-hog", "Failed", 60)["status"]["reason"] == "OutOfMemory"
    site.exec("neighbour", "touch /tmp/go", check=False)
    site.wait_phase("neighbour", "Succeeded", 60)
    site.hpk("pool", "stop")


@pytest.fixture
def runner(site) -> Cluster:
    """A second home for the same user, with no cluster."""
    site.down()
    user = Cluster(site.lab)
    user.put("config.yaml", json.dumps(MIRROR))
    return user


@pytest.mark.parametrize("batch_script", ["{}; echo more", "exec {}", "srun {}; echo more"])
def test_a_cancelled_run_leaves_nothing(runner, batch_script):
    marker = runner.lab.outside(runner.home / "marker")
    script = "kubectl run endless --image=busybox:1.36 -- sleep 600"
    script += "; kubectl wait --for=condition=Ready --timeout=3m pod/endless; touch $HPK_HOME/marker; sleep 600"
    wrapped = batch_script.format(f"hpk run -- sh -ec '{script}'")
    job = runner.run("sbatch", "--parsable", "-c4", "--mem=4G", f"--wrap={wrapped}").stdout.strip()
    eventually(marker.exists, 240)
    assert [path.name.split("-")[0] for path in marker.parent.glob("runs/*")] == [job]
    runner.run("scancel", job)
    eventually(lambda: not runner.lab.jobs())
    assert not list(marker.parent.glob("runs/*"))
    no_scratch(runner)


def test_a_run_that_ends_leaves_no_step_in_its_job(runner):
    steps = "squeue --steps --noheader --format=%j"
    script = f"hpk run -- sh -c 'until {steps} | grep sweeper; do sleep 1; done'"
    script += f" && while {steps} | grep -q sweeper; do sleep 1; done"
    assert runner.run("srun", "-c4", "--mem=4G", "--time=3", "sh", "-c", script).stdout == "hpk-sweeper\n"
