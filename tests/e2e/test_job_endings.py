"""What Slurm records of a pod's end, and pods whose node is unkind: signals, a purge, and no free task."""

import json
import re
import time

import pytest

from tests.harness.cluster import BUSYBOX, Cluster, pod_manifest
from tests.harness.factory import Factory
from tests.harness.waiting import eventually

POLITE = "trap 'exit 0' TERM; echo up; sleep 3600 & wait"


def recorded(cluster: Cluster, job: str) -> str:
    """The job's state and exit code, once it has ended."""

    def read() -> str:
        fields = dict(re.findall(r"(\w+)=(\S+)", cluster.lab.out("timeout", 60, "scontrol", "show", "job", job)))
        assert fields["JobState"] not in ("PENDING", "RUNNING", "COMPLETING")
        return f"{fields['JobState']} {fields['ExitCode']}"

    return eventually(read, what=f"job {job} to end")


def pod_file(cluster: Cluster, pod: str, name: str) -> str:
    return cluster.lab.outside(cluster.state / "pods" / cluster.pod(pod)["metadata"]["uid"] / name).read_text()


def agent_of(cluster: Cluster, pod: str) -> tuple[str, str, str]:
    """The node, the agent's pid and its scratch folder."""
    uid, job = cluster.wait_ready(pod)["metadata"]["uid"], cluster.job_id(pod)
    node = cluster.lab.out("timeout", 60, "squeue", "-h", "-j", job, "-o", "%N")
    lines = cluster.lab.out("ps", "-u", cluster.user, "-ww", "-o", "pid=,ppid=,args=", node=node).splitlines()
    found = {words[0]: words for line in lines if uid in line and "python" in (words := line.split())[2]}
    [words] = [words for words in found.values() if words[1] not in found]  # A new child looks like the agent at first.
    return node, words[0], words[-1]


def test_slurm_records_the_pods_result(cluster: Cluster) -> None:
    failing = {"name": "first", "image": BUSYBOX, "command": ["sh", "-c", "exit 3"]}
    cluster.apply(
        pod_manifest("good", "true"),
        pod_manifest("seven", "exit 7"),
        pod_manifest("like-a-twin", "exit 75"),
        pod_manifest("init", "true", initContainers=[failing]),
    )
    cluster.wait_phase("good", "Succeeded")
    cluster.apply(pod_manifest("deadline", POLITE, activeDeadlineSeconds=3600, terminationGracePeriodSeconds=30))
    cluster.wait_ready("deadline")  # A short deadline from the start might pass before the pod has a job.
    cluster.kubectl("patch", "pod", "deadline", "--patch", '{"spec": {"activeDeadlineSeconds": 1}}')
    assert recorded(cluster, cluster.job_id("good")) == "COMPLETED 0:0"
    for name, code in {"seven": 7, "like-a-twin": 75, "init": 3, "deadline": "[1-9]+"}.items():
        status = cluster.wait_phase(name, "Failed")["status"]
        assert status.get("reason") == ("DeadlineExceeded" if name == "deadline" else None)
        assert re.fullmatch(f"FAILED {code}:0", recorded(cluster, cluster.job_id(name)))
        assert pod_file(cluster, name, "exit") == "0\n"


def test_any_signal_that_ends_a_job_gives_a_reason(cluster: Cluster) -> None:
    names = "int", "hup", "quit", "alrm"
    cluster.apply(*(pod_manifest(name, POLITE, terminationGracePeriodSeconds=30) for name in names))
    for name in names:
        cluster.wait_ready(name)
        eventually(lambda name=name: cluster.logs(name))
        cluster.run("timeout", 60, "scancel", "--full", f"--signal={name.upper()}", cluster.job_id(name))
    for name in names:
        status = cluster.wait_phase(name, "Failed")["status"]
        assert status["reason"] == "Terminated" and f"SIG{name.upper()}" in status["message"]
        assert recorded(cluster, cluster.job_id(name)) == "FAILED 1:0"
        assert "Traceback" not in pod_file(cluster, name, "job.out")


def test_a_pod_whose_scratch_is_purged_fails_and_gives_up_its_job(cluster: Cluster) -> None:
    purges = {"whole": 'chmod -R u+rwx "$0"; rm -rf "$0"', "files": 'find "$0" -type f -delete'}
    cluster.apply(*(pod_manifest(name, restartPolicy="Always") for name in purges))
    places = {name: agent_of(cluster, name) for name in purges}
    for name, (node, _, scratch) in places.items():
        cluster.run("bash", "-c", purges[name], scratch, node=node)
    for name, (node, _, scratch) in places.items():
        status = cluster.wait_phase(name, "Failed")["status"]
        assert status["reason"] == "ScratchPurged" and scratch in status["message"]
        assert recorded(cluster, cluster.job_id(name)).startswith("FAILED")
        assert "ScratchPurged" in pod_file(cluster, name, "report.json")
        assert not cluster.lab.outside(scratch, node).exists()


@pytest.mark.parametrize("seconds", [4, pytest.param(20, marks=pytest.mark.slow)])
def test_a_pod_outlasts_a_shortage_of_tasks(cluster: Cluster, seconds: int) -> None:
    strict = {"periodSeconds": 1, "failureThreshold": 1, "timeoutSeconds": 30}
    limits = {"resources": {"limits": {"memory": "64Mi"}}}
    server = {"name": "server", "image": BUSYBOX, "command": ["httpd", "-f", "-h", "/etc"]}
    server["livenessProbe"] = {"httpGet": {"port": 80, "path": "/hostname"}, "initialDelaySeconds": 3} | strict
    # This one forks nothing, and ends when the shortage begins, so that its restart falls within it.
    script = "mkfifo /never; exec 3<>/never; until [ -e /cue ]; do read -t 1 <&3; done; exit 0"
    brief = {"name": "brief", "image": BUSYBOX, "command": ["sh", "-c", script]} | limits
    idle = {"name": "idle", "image": BUSYBOX, "command": ["sleep", "3600"]}
    idle["livenessProbe"] = {"exec": {"command": ["sh", "-c", "cat /etc/hostname | cat"]}} | strict
    cluster.apply(pod_manifest("p", restartPolicy="Always", containers=[server, brief, idle]))
    node, agent, _ = agent_of(cluster, "p")
    tree = "tree() { echo $1; for child in $(ps -o pid= --ppid $1); do tree $child; done; }"
    most = cluster.lab.out("prlimit", "--pid", agent, "--nproc", "-o", "SOFT", "--noheadings", node=node)
    # The agent is the first to be short and the last to recover, as if the limit were one for all.
    starve = f"""{tree}
        for pid in $(tree {agent}); do prlimit --pid $pid --nproc=1: || true; done
        for pid in $(tree {agent}); do [ ! -p /proc/$pid/root/never ] || touch /proc/$pid/root/cue; done
    """
    eventually(lambda: cluster.exec("p", "ls /never", "-c", "brief"))
    cluster.lab.sh(starve, node=node)
    time.sleep(seconds)
    cluster.lab.sh(
        f"{tree}; for pid in $(tree {agent} | tac); do prlimit --pid $pid --nproc={most}: || true; done", node=node
    )
    cluster.wait_for("p", lambda pod: pod["status"]["containerStatuses"][0]["restartCount"])
    statuses = {entry["name"]: entry for entry in cluster.wait_ready("p")["status"]["containerStatuses"]}
    assert {name: entry["restartCount"] for name, entry in statuses.items()} == {"brief": 1, "idle": 0, "server": 0}
    assert statuses["brief"]["lastState"]["terminated"]["reason"] == "Completed"
    eventually(lambda: re.search("no more processes|temporarily unavailable", json.dumps(cluster.events("p"))))
    assert "Address" in cluster.exec("p", "nslookup kubernetes.default.svc.cluster.local", "-c", "idle")
    assert "Traceback" not in pod_file(cluster, "p", "job.out")


@pytest.mark.slow
def test_steps_end_with_their_pods_status_and_wait_for_a_missing_image(make: Factory) -> None:
    cluster = make.cluster({"pools.wait": "1h"})
    cluster.hpk("pool", "start", "--name", "p", "--mem=1G")
    pool = {"slurm-job.hpk.io/pool": "p"}
    cluster.apply(*(pod_manifest(f"exit{code}", f"exit {code}", pool) for code in (7, 75)))
    for code in (7, 75):
        status = cluster.wait_phase(f"exit{code}", "Failed")["status"]
        assert status["containerStatuses"][0]["state"]["terminated"]["exitCode"] == code and "reason" not in status
        eventually(lambda code=code: f"Exited with exit code {code}" in pod_file(cluster, f"exit{code}", "job.out"))

    cue = cluster.lab.shared_folder("late") / "cue"  # In the home, its absence would be seen before the pod has a step.
    late = pod_manifest("late", "true", pool, volumes=[{"name": "v", "hostPath": {"path": str(cue)}}])
    late["spec"]["volumes"][0]["hostPath"]["type"] = "Directory"  # Nothing starts until it exists.
    late["spec"]["containers"][0]["volumeMounts"] = [{"name": "v", "mountPath": "/v"}]
    cluster.apply(late)
    cluster.wait_event("late", "FailedMount")
    image = json.loads(pod_file(cluster, "late", "plan.json"))["containers"][0]["image"]["path"]
    cluster.lab.sh(f"mv {image} {cluster.home}/aside; mkdir {cue}")
    cluster.wait_event("late", words="the file of image")
    cluster.lab.sh(f"mv -n {cluster.home}/aside {image} || true")
    assert cluster.wait_phase("late", "Succeeded")["status"]["containerStatuses"][0]["restartCount"] == 0
