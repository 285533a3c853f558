"""`hpk up --as-job`, where Slurm takes every job but its replies are lost."""

from tests.harness.factory import Factory
from tests.harness.waiting import eventually

LOSING = """#!/bin/bash
printf '%s\\0' "$@" >"$0.last"
timeout 60 /usr/bin/sbatch "$@" >/dev/null
echo "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation" >&2
exit 1
"""


def test_a_lost_reply_gives_one_successor_and_a_twin_leaves(make: Factory) -> None:
    lab = make.lab("SchedulerParameters=batch_sched_delay=0,sched_interval=2")
    wrapper = lab.put("wrap/sbatch", LOSING, mode=0o755)
    env = {"PATH": f"{wrapper.parent}:{lab.sh('echo $PATH')}"}
    cluster = make.cluster({}, "--as-job", "--time=30", "--mem=1G", "--cpus-per-task=1", lab=lab, env=env)
    first, log = cluster.status()["job"], lab.outside(cluster.state / "logs/job.log")
    eventually(lambda: "will take over" in log.read_text())
    [(second, dependency)] = [row for row in lab.jobs(columns="%i %E") if row[0] != first]
    assert f"after:{first}+" in dependency and f"?afterany:{first}" in dependency

    # The same submission reaches Slurm again, and both successors start at once.
    twin = cluster.run("timeout", 60, "xargs", "-0", "-a", f"{wrapper}.last", "/usr/bin/sbatch").stdout.strip()
    for job in (second, twin):
        lab.run("timeout", 60, "scontrol", "update", f"job={job}", "dependency=", "starttime=now", user="root")
    eventually(lambda: "no longer wanted" in log.read_text() and log.read_text().count("will take over") == 2)
    eventually(lambda: sorted(row[0] for row in lab.jobs(columns="%T")) == ["PENDING", "RUNNING"])
    assert cluster.status()["job"] in (second, twin)
    assert log.read_text().count("has the control plane") == 2
