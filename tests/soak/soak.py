"""`make soak`: many pods in a lab of their own, with random faults. SOAK_PODS and SOAK_SEED change the run.

The cluster starts on the last release and is upgraded in mid-run. From then on it also loses etcd and its /tmp.
"""

import contextlib
import os
import random
import shutil
import time
from collections import Counter
from typing import Any

import pytest

from tests.harness.cluster import Cluster, pod_manifest
from tests.harness.factory import Factory
from tests.harness.installing import install, prepare_upgrade
from tests.harness.waiting import eventually

PODS = int(os.environ.get("SOAK_PODS", "2000"))
SEED = int(os.environ.get("SOAK_SEED", "1"))
AT_ONCE = 40
GOING = "fieldSelector=status.phase!=Succeeded,status.phase!=Failed"
URL = "/api/v1/namespaces/default/pods"
# A slurmctld that is killed outright gives out job ids again, and then drains the nodes that see one twice.
STOP_SLURMCTLD = "kill $(ps -C slurmctld -o pid=); while ps -C slurmctld -o stat= | grep -qv Z; do sleep 0.2; done"
# Loses one reply in ten, and one request in twenty.
SBATCH = """#!/bin/bash
case $((RANDOM % 20)) in
0 | 1) /usr/bin/sbatch "$@" >/dev/null ;;
2) ;;
*) exec /usr/bin/sbatch "$@" ;;
esac
echo "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation" >&2
exit 1
"""


def exit_code(name: str) -> int:
    return 3 if name.endswith("7") else 0


class Soak:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.lab, self.dice = cluster, cluster.lab, random.Random(SEED)
        self.marks = cluster.put("marks/.keep", "").parent
        self.created = 0
        self.victims: set[str] = set()
        self.deleted: set[str] = set()
        self.faults = Counter[str]()
        # These come once a share of the pods exists, and must succeed.
        self.trials = [(0.15, self.upgrade), (0.3, self.clean_tmp), (0.45, self.lose_etcd)]
        self.trials += [(0.6, self.clean_tmp), (0.75, self.lose_etcd)]

    def top_up(self) -> list[Any]:
        """Keeps some pods going, and returns those that are not over."""
        going = self.cluster.api(f"{URL}?{GOING}")["items"]
        for _ in range(min(AT_ONCE - len(going), PODS - self.created)):
            name = f"p{self.created}"
            mark = f">>/marks/{name}"
            pause = self.dice.choice((0, 0, 1, 3, 8, 25))
            script = f"echo start {mark}; sleep {pause}; echo end {mark}; exit {exit_code(name)}"
            volumes = [{"name": "marks", "hostPath": {"path": str(self.marks)}}]
            pod = pod_manifest(
                name, script, {"slurm-job.hpk.io/pool": "none" if self.created % 4 else ""}, volumes=volumes
            )
            pod["spec"]["containers"][0]["volumeMounts"] = [{"name": "marks", "mountPath": "/marks"}]
            going.append(self.cluster.pod(name) or self.cluster.api(URL, "POST", pod))
            self.created += 1
        return going

    def strike(self, going: list[Any]) -> None:
        pod = self.dice.choice([pod for pod in going if pod["status"]["phase"] == "Running"] or going)
        kinds = {"kubelet": 6, "scancel": 3, "agent": 3, "delete": 3}
        kinds |= dict.fromkeys(("etcd", "apiserver", "controllers", "supervisor", "slurmctld", "n1", "login"), 1)
        (kind,) = self.dice.choices(list(kinds), list(kinds.values()))
        self.faults[kind] += 1
        print(time.strftime("%X"), kind, f"({self.created} pods so far)", flush=True)
        if kind in ("scancel", "agent", "delete"):
            self.strike_pod(kind, pod["metadata"])
        elif kind == "slurmctld":
            self.lab.sh(f"{STOP_SLURMCTLD}; sleep 3; slurmctld", user="root")
        elif kind in ("n1", "login"):
            if kind == "login":
                self.lab.sh(STOP_SLURMCTLD, user="root")
            self.lab.crash(kind)
            if kind == "n1":
                self.lab.run("scontrol", "update", "node=n1", "state=down", "reason=soak", user="root", check=False)
            self.lab.boot(kind)
        elif pid := self.cluster.status()["components"][kind]["pid"]:
            self.cluster.run("kill", "-KILL", pid, check=False)
        if kind in ("supervisor", "login"):
            eventually(self.cluster.up, 300)

    def try_when_due(self) -> None:
        if self.trials and self.created >= self.trials[0][0] * PODS:
            _, trial = self.trials.pop(0)
            self.faults[trial.__name__] += 1
            print(time.strftime("%X"), trial.__name__, f"({self.created} pods so far)", flush=True)
            trial()

    def upgrade(self) -> None:
        install(self.cluster.home.parent, "source")
        eventually(self.cluster.up, 300)
        kubelet = eventually(lambda: self.cluster.status()["components"]["kubelet"]["pid"])
        assert "/versions/" in self.lab.out("ps", "-ww", "-o", "args=", kubelet)

    def clean_tmp(self) -> None:
        self.lab.sh("rm -rf /tmp/hpk-*")

    def lose_etcd(self) -> None:
        """Pods go on ending between the backup and the loss, so the restored cluster knows less than the lost one."""
        eventually(lambda: self.cluster.hpk("backup"), 300)
        time.sleep(self.dice.uniform(2, 10))
        self.lab.sh(STOP_SLURMCTLD, user="root")
        self.lab.crash("login")
        shutil.rmtree(self.lab.outside(self.cluster.state / "etcd", "n2"))
        self.lab.boot("login")
        refused = self.cluster.up(check=False)
        assert refused.returncode and "hpk restore" in refused.stderr, refused
        self.cluster.hpk("restore", "--yes", timeout=300)

    def strike_pod(self, kind: str, metadata: dict[str, Any]) -> None:
        name = metadata["name"]
        self.victims.add(name)
        if kind == "scancel":
            self.cluster.run("scancel", f"--name={name}", check=False)
        elif kind == "delete":
            self.deleted.add(name)
            self.cluster.api(f"{URL}/{name}?gracePeriodSeconds={self.dice.randint(0, 1)}", "DELETE")
        else:
            for node in ("n1", "n2"):
                listing = self.lab.out("ps", "-u", "alice", "-ww", "-o", "pid=,comm=,args=", node=node, check=False)
                for line in listing.splitlines():
                    if metadata["uid"] in line and line.split()[1].startswith("python"):
                        self.cluster.run("kill", "-KILL", line.split()[0], node=node, check=False)

    def untruths(self) -> list[str]:
        pods = {pod["metadata"]["name"]: pod["status"] for pod in self.cluster.pods()}
        found = []
        for name in (f"p{number}" for number in range(PODS)):
            file = self.lab.outside(self.marks / name)
            marks = file.read_text().split() if file.exists() else []
            if marks.count("start") > 1 or not (name in self.deleted or self.is_true(name, pods[name], marks)):
                said = [pods.get(name, {}).get(key) for key in ("phase", "reason", "message")]
                found.append(f"{name} wrote {marks}, and its status is {said}")
        print(Counter((status["phase"], status.get("reason")) for status in pods.values()), self.faults)
        return found

    def is_true(self, name: str, status: dict[str, Any], marks: list[str]) -> bool:
        if reason := status.get("reason"):
            return status["phase"] == "Failed" and bool(
                name in self.victims or (reason == "NodeFailure" and self.faults["n1"])
            )
        code = status["containerStatuses"][0]["state"]["terminated"]["exitCode"]
        as_written = marks == ["start", "end"] and code == exit_code(name)
        return (status["phase"] == "Succeeded") == (code == 0) and (as_written or (name in self.victims and code != 0))


@pytest.mark.timeout(600 + 10 * PODS)
def test_each_pod_runs_at_most_once_and_ends_truly_and_no_job_is_left():
    with Factory() as make:
        lab = make.lab("KillWait=5")
        lab.put("wrap/sbatch", SBATCH, mode=0o755)
        settings = {"pods.file_lag": 5, "pools.idle": 20, "pools.auto": True, "pools.auto_flags": "-c1 --mem=1G -w n2"}
        home = lab.shared_folder("upgrade") / "home"
        prepare_upgrade(home.parent)
        install(home.parent, "release")
        path = f"{home}/bin:/home/alice/wrap:{lab.sh('echo $PATH')}"
        cluster = make.cluster(settings, lab=lab, home=home, env={"PATH": path})
        soak, next_strike = Soak(cluster), time.monotonic() + 10
        while soak.created < PODS:
            with contextlib.suppress(AssertionError):  # the API server is often away
                going = soak.top_up()
                if going and time.monotonic() > next_strike:
                    soak.strike(going)
                    next_strike = time.monotonic() + soak.dice.uniform(1, 15)
            soak.try_when_due()
            time.sleep(1)
        try:
            eventually(lambda: not soak.top_up(), 600, "all pods to end")
            eventually(lambda: not lab.jobs(), 180, "all jobs to end")
        except AssertionError as error:
            pytest.fail(f"{error}\n{cluster.diagnostics()}")
        if untruths := soak.untruths():
            pytest.fail("\n".join([*untruths, cluster.diagnostics()]), pytrace=False)
