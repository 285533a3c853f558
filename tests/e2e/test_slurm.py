"""Pods as jobs of a real Slurm, and all that Slurm can do to them. The tests share one lab, and run in order."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from hpk.backends.jobs.usage import read_usage
from hpk.state.layout import ClusterFolder
from tests.harness.cluster import Cluster, pod_manifest
from tests.harness.factory import Factory
from tests.harness.waiting import eventually, stays

FLAGS = "slurm-job.hpk.io/flags"
CONF = """
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=low Nodes=n1 PriorityTier=0 PreemptMode=REQUEUE
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=task=3
JobAcctGatherParams=OverMemoryKill,UsePss
KillWait=10
"""
# Stands before a Slurm program on PATH: logs the call, and obeys a file named after the program if there is one.
WRAPPER = """#!/bin/sh
name=${0##*/}
echo "$name" >>"${0%/*}/calls"
[ -e "${0%/*}/$name.fault" ] && . "${0%/*}/$name.fault"
exec "/usr/bin/$name" "$@"
"""
MISLEADING = {
    "SBATCH_TIMELIMIT": "2",
    "SBATCH_MEM_PER_NODE": "1",
    "SQUEUE_STATES": "PD",
    "SCANCEL_STATE": "PENDING",
}
STOP_SLURMCTLD = "scontrol shutdown slurmctld; while ps -C slurmctld -o stat= | grep -qv Z; do sleep 0.2; done"
POLITE = "trap 'echo got TERM; exit 0' TERM; echo up; sleep 3600 & wait"


@pytest.fixture(scope="module")
def site(module_make: Factory) -> Iterator[Cluster]:
    """Starts the pods that must wait for a time limit, so that they wait while the other tests run."""
    lab = module_make.lab(CONF)
    for program in ("sbatch", "squeue", "scancel"):
        lab.put(f"wrap/{program}", WRAPPER, mode=0o755)
    path = f"/home/alice/wrap:{lab.sh('echo $PATH')}"
    settings = {"network.mode": "host", "pods.file_lag": 5, "slurm.flags": "--nodelist=n2"}
    cluster = module_make.cluster(settings, lab=lab, env={"PATH": path, **MISLEADING})
    cluster.env = {name: value for name, value in cluster.env.items() if name not in MISLEADING}
    own = lab.out("sbatch", "--parsable", "--job-name=doomed", "--nodelist=n2", "--wrap=sleep 3600")
    warned = pod_manifest("warned", POLITE, {FLAGS: "--time=2"}, terminationGracePeriodSeconds=30)
    warned["spec"]["containers"][0]["lifecycle"] = {
        "preStop": {"exec": {"command": ["sh", "-c", "echo hook >/proc/1/fd/1"]}}
    }
    cluster.apply(
        warned,
        pod_manifest("stubborn", annotations={FLAGS: "--time=1"}, terminationGracePeriodSeconds=3600),
        pod_manifest("deadline", activeDeadlineSeconds=25),
    )
    yield cluster
    assert [own, "RUNNING"] in lab.jobs(columns="%i %T"), "the user's other job was touched"


def fault(site: Cluster, program: str, script: str) -> Path:
    return site.lab.outside(site.lab.put(f"wrap/{program}.fault", script))


def jobs_named(site: Cluster, name: str) -> list[str]:
    return [job for job, called in site.lab.jobs(columns="%i %j") if called == name]


def started(site: Cluster, name: str, script: str = POLITE, flags: str = "") -> str:
    site.apply(pod_manifest(name, script, {FLAGS: flags}, terminationGracePeriodSeconds=20))
    site.wait_ready(name)
    eventually(lambda: "up" in site.api(f"/api/v1/namespaces/default/pods/{name}/log"))
    return site.job_id(name)


def failed(site: Cluster, name: str, reason: str, *, disrupted: bool = False) -> Any:
    status = site.wait_phase(name, "Failed", 240)["status"]
    assert status["reason"] == reason, json.dumps(status)
    assert any(each["type"] == "DisruptionTarget" for each in status["conditions"]) == disrupted
    return status


def waits(site: Cluster, name: str, words: str) -> None:
    assert site.wait_for(name, lambda pod: words in pod["status"]["message"])["status"]["phase"] == "Pending"


def kubelet(site: Cluster) -> int:
    return int(site.status()["components"]["kubelet"]["pid"])


def test_a_job_is_sized_by_the_pod_whatever_the_environment(site):
    pod = pod_manifest("sized", annotations={"slurm.hpk.io/flags": "--hold", "slurm-job.vk.io/flavor": "x"})
    pod["spec"]["activeDeadlineSeconds"] = 600
    pod["spec"]["containers"][0]["resources"] = {"limits": {"cpu": "1500m", "memory": "200Mi", "nvidia.com/gpu": 1}}
    site.apply(pod)
    shown = site.lab.out("scontrol", "show", "job", site.job_id("sized")).split()
    expected = "JobName=sized Partition=main NumTasks=1 CPUs/Task=2 MinMemoryNode=264M TimeLimit=00:11:00 Requeue=0"
    assert set(expected.split()) <= set(shown) and any(word.endswith("gpu:1") for word in shown)
    waits(site, "sized", "JobHeldUser")
    site.wait_event("sized", words="slurm-job.hpk.io/flags")
    site.kubectl("delete", "pod", "sized")
    eventually(lambda: not jobs_named(site, "sized"))


def test_what_can_never_run_fails_with_the_reason(site):
    # Slurm names the limit only once its scheduler has looked at the job.
    too_long = "Partition(Config|TimeLimit).* at most 4h, not 9h"
    cases = {"-p nowhere": "Invalid partition", "--mem=9T": "not available", "-t 9:00:00": too_long}
    cases["--wr=id"] = "--wrap"
    site.apply(*(pod_manifest(f"bad{n}", annotations={FLAGS: flags}) for n, flags in enumerate(cases)))
    site.apply(pod_manifest("always", annotations={FLAGS: "-p nowhere"}, restartPolicy="Always"))
    for number, words in enumerate(cases.values()):
        assert re.search(words, site.wait_phase(f"bad{number}", "Failed")["status"]["message"])
        assert not jobs_named(site, f"bad{number}")
    waits(site, "always", "Invalid partition")
    site.kubectl("annotate", "--overwrite", "pod", "always", f"{FLAGS}=")
    site.wait_ready("always")
    site.kubectl("delete", "pod", "always", "--wait=false")


def test_a_lost_reply_runs_the_pod_once(site):
    message = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"
    lose = f'rm "$0.fault"; ({{}}/usr/bin/sbatch "$@"; touch {{}}) >/dev/null 2>&1 & echo "{message}" >&2; exit 1'
    marks = site.put("marks/.keep", "").parent
    # The second job reaches Slurm only after hpk has looked for it and submitted again.
    for name, delay in (("lost", ""), ("late", f"until [ -e {marks}/late ]; do sleep 1; done; ")):
        fault(site, "sbatch", lose.format(delay, marks / f"{name}.sent"))
        script = f"echo ran >>/marks/{name}; until [ -e /marks/{name}.sent ]; do sleep 0.2; done; sleep 4"
        pod = pod_manifest(name, script, volumes=[{"name": "m", "hostPath": {"path": str(marks)}}])
        pod["spec"]["containers"][0]["volumeMounts"] = [{"name": "m", "mountPath": "/marks"}]
        site.apply(pod)
        site.wait_phase(name, "Succeeded")
        eventually(lambda name=name: not jobs_named(site, name))
        assert site.lab.outside(marks / name).read_text() == "ran\n"
    eventually(lambda: site.lab.log("jobs.txt").count("Name=late ") == 2)


def test_pods_wait_at_an_accounting_limit(site):
    limit = fault(
        site,
        "sbatch",
        "echo 'sbatch: error: AssocMaxSubmitJobLimit' >&2; echo 'sbatch: error: Batch job submission failed: Job "
        "violates accounting/QOS policy (job submit limit, size and/or time limits)' >&2; exit 1",
    )
    site.apply(pod_manifest("limited", "true"))
    waits(site, "limited", "AssocMaxSubmitJobLimit")
    limit.unlink()
    site.wait_phase("limited", "Succeeded")


def test_scancel_fails_the_pod_although_it_exits_with_0(site):
    site.run("scancel", started(site, "cancelled"))
    failed(site, "cancelled", "Cancelled", disrupted=True)


def test_a_preempted_pod_fails_and_is_not_requeued(site):
    started(site, "preempted", flags="--partition=low --nodelist=n1")
    site.run("sbatch", "--nodelist=n1", "--exclusive", "--wrap=true")
    failed(site, "preempted", "Preempted", disrupted=True)
    assert not jobs_named(site, "preempted")


def test_the_jobs_memory_limit(site):
    hog = "dd if=/dev/zero bs=300M count=1 | sleep 3600"
    site.apply(pod_manifest("hog", hog, {FLAGS: "--mem=150M"}))
    failed(site, "hog", "OutOfMemory")


def test_a_killed_agent_leaves_nothing(site):
    started(site, "killed", flags="--nodelist=n1")
    uid = site.pod("killed")["metadata"]["uid"]
    listing = site.lab.out("ps", "-u", "alice", "-ww", "-o", "pid=,comm=,args=", node="n1").splitlines()
    agent = next(line.split()[0] for line in listing if uid in line and line.split()[1].startswith("python"))
    site.run("kill", "-KILL", agent, node="n1")
    failed(site, "killed", "AgentLost", disrupted=True)
    eventually(lambda: not site.lab.run("ps", "-u", "alice", "-o", "args=", user="root", node="n1", check=False).stdout)
    assert not site.lab.sh("find /tmp -user alice; grep hpk-pod /proc/mounts || true", node="n1")


def test_time_limits(site):
    status = failed(site, "warned", "TimeLimit", disrupted=True)
    assert status["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 0
    assert site.logs("warned").split("\n") == ["up", "hook", "got TERM", ""]
    failed(site, "stubborn", "TimeLimit", disrupted=True)
    failed(site, "deadline", "DeadlineExceeded")


def test_what_happens_while_the_kubelet_is_away(site):
    ids = {name: started(site, name) for name in ("doomed", "forced", "forgotten")}
    pid = kubelet(site)
    site.run("kill", "-STOP", pid)
    site.kubectl("delete", "pod", "doomed", "--wait=false")
    site.kubectl("delete", "pod", "forced", "--force", "--grace-period=0")
    site.run("scancel", ids["forgotten"])
    forgotten = fault(site, "squeue", '/usr/bin/squeue "$@" --states=PD,R,CG; exit')  # sooner than slurmctld's purge
    eventually(lambda: not jobs_named(site, "forgotten"))
    site.run("kill", "-KILL", pid)
    site.wait_gone("doomed")
    eventually(lambda: not set(ids.values()) & {job for (job,) in site.lab.jobs(columns="%i")})
    failed(site, "forgotten", "Cancelled", disrupted=True)
    forgotten.unlink()


def test_pods_run_on_and_finish_without_slurmctld_and_then_wait_at_its_job_limit(site):
    lab = site.lab
    started(site, "steady")
    started(site, "finishes", "echo up; until [ -e /tmp/go ]; do sleep 0.5; done")
    lab.sh(STOP_SLURMCTLD, user="root")
    site.apply(pod_manifest("early", "true"))
    site.exec("finishes", "touch /tmp/go", check=False)
    site.wait_phase("finishes", "Succeeded")
    waits(site, "early", "Unable to contact slurm controller")
    conf = lab.dir / "etc/slurm.conf"
    before = conf.read_text()
    lab.run("slurmctld", user="root")
    site.wait_phase("early", "Succeeded")
    assert site.pod("steady")["status"]["phase"] == "Running"

    # Without accounting, the one submit limit is the size of the job table.
    restart_slurmctld(site, f"{before}MaxJobCount=20\n")
    fill = "until [[ $(timeout 2 sbatch --hold --job-name=filler --wrap=true 2>&1) = *retrying* ]]; do :; done"
    lab.sh(fill)
    site.apply(pod_manifest("no-room", "true"))
    waits(site, "no-room", "retrying")
    lab.run("scancel", "--name=filler")
    restart_slurmctld(site, before)
    site.wait_phase("no-room", "Succeeded")


def restart_slurmctld(site: Cluster, conf: str) -> None:
    site.lab.sh(STOP_SLURMCTLD, user="root")
    (site.lab.dir / "etc/slurm.conf").write_text(conf)
    site.lab.run("slurmctld", user="root")


def test_a_controller_replaces_the_pod_of_a_failed_node(site):
    template = pod_manifest("replica", annotations={FLAGS: "--nodelist=n1"}, restartPolicy="Always")
    spec = {"selector": {"matchLabels": {"app": "replica"}}, "template": {k: template[k] for k in ("metadata", "spec")}}
    site.apply({"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"name": "replica"}, "spec": spec})
    name = eventually(lambda: site.pods("app=replica"))[0]["metadata"]["name"]
    site.wait_ready(name)
    site.lab.crash("n1")
    site.run("scontrol", "update", "node=n1", "state=down", "reason=crashed", user="root")
    failed(site, name, "NodeFailure", disrupted=True)
    site.lab.boot("n1")
    eventually(lambda: any(pod["status"]["phase"] == "Running" for pod in site.pods("app=replica")))
    site.kubectl("delete", "replicaset", "replica", "--wait=false")


@pytest.mark.slow
def test_polling_backs_off(site):
    calls = site.lab.outside("/home/alice/wrap/calls")
    started(site, "quiet")
    eventually(lambda: not any(jobs_named(site, name) for name in ("warned", "stubborn", "deadline")), 240)
    stays(lambda: site.pod("quiet")["status"]["phase"] == "Running", 70)
    calls.write_text("")
    stays(lambda: len(calls.read_text().split()) <= 4, 60)


def test_the_caps_on_jobs_and_core_hours(site):
    site.down()
    used = read_usage(ClusterFolder(site.lab.outside(site.state))).core_hours
    site.up({"slurm.max_jobs": 2, "slurm.core_hours": used + 0.1, "slurm.flags": ""})
    site.apply(*(pod_manifest(name, annotations={FLAGS: "--hold -c 30"}) for name in ("wide1", "wide2")))
    held = ",".join(map(site.job_id, ("wide1", "wide2")))
    site.apply(pod_manifest("third"))
    waits(site, "third", "slurm.max_jobs")
    site.run("scontrol", "release", held)
    for name in ("wide1", "wide2"):
        failed(site, name, "BudgetExhausted", disrupted=True)
    waits(site, "third", "slurm.core_hours")
