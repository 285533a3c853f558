"""`hpk doctor` at a site without rules, where it is the user's settings or limits that stop pods."""

import json

from tests.harness.cluster import Cluster, set_flags
from tests.harness.factory import Factory
from tests.harness.network import NO_NETWORK_NAMESPACES
from tests.harness.rules import fix, stored_settings
from tests.harness.waiting import eventually


def leftovers(cluster: Cluster) -> list[str]:
    home = cluster.lab.outside(cluster.home)
    processes = cluster.lab.out("ps", "-eww", "-o", "args=", user="root").splitlines()
    files = [*home.glob("runs/*"), *home.glob("*/.hpk-doctor*")]
    return [*map(str, files), *(line for line in processes if f"{cluster.home}/runs" in line)]


def test_doctor_tries_a_compute_node_and_says_what_to_do(make: Factory) -> None:
    cluster = make.cluster(start=False)
    report = cluster.hpk("doctor").stdout
    for topic in (
        "Shared folders",
        "Apptainer",
        "User namespaces",
        "Network namespaces",
        "FUSE",
        "Way back",
        "Trial pod",
    ):
        assert f"✓ {topic}:" in report
    assert "overlay" in report
    assert "(node n" in report
    assert "a Secret and DNS" in report
    assert leftovers(cluster) == []

    refused = cluster.hpk("doctor", "--partition=nowhere", check=False)
    assert refused.returncode == 1
    assert "slurm.partition" in refused.stdout

    limited = cluster.hpk("doctor", *set_flags({"runtime.prologue": NO_NETWORK_NAMESPACES})).stdout
    assert "! Network namespaces:" in limited
    assert "host (node n" in limited

    private = f"/tmp/{cluster.home.name}"  # each node has a /tmp of its own
    unshared = cluster.hpk("doctor", *set_flags({"images.folder": private}), check=False)
    assert f"the node does not see {private}" in unshared.stdout


def test_a_control_plane_that_cannot_start_is_a_fault(make: Factory) -> None:
    cluster = make.cluster(start=False)
    limited = cluster.run("bash", "-c", "ulimit -v 500000; hpk doctor --set cluster.start_timeout=15", check=False)
    assert limited.returncode == 1
    for words in ("! Login limits:", "✗ Control plane:", "hpk up --as-job"):
        assert words in limited.stdout
    assert leftovers(cluster) == []


def test_a_job_that_does_not_end_in_time_is_a_finding_and_is_cancelled(make: Factory) -> None:
    cluster = make.cluster(start=False)
    without_slurm = 'mkdir "$HPK_HOME/bin"; ln -s /bin/bash "$(type -P hpk)" "$HPK_HOME/bin"; PATH=$HPK_HOME/bin '
    for way in ("", without_slurm):
        command = "hpk doctor --timeout=1 --set runtime.prologue='/bin/sleep 300'"
        late = cluster.run("bash", "-c", way + command, check=False, timeout=100)
        assert (late.returncode, "Traceback" in late.stderr) == (1, False)
        assert "did not finish in time" in late.stdout
    eventually(lambda: str(cluster.home) not in cluster.run("squeue", "--me", "--format=%o").stdout)


def test_a_signal_ends_the_temporary_cluster(make: Factory) -> None:
    cluster = make.cluster(start=False)
    prologue = "[[ $pod != */runs/* ]] || sleep 300"  # holds up the trial pod, and not the probe job
    script = 'hpk doctor "$1" & until ls "$HPK_HOME"/runs/*/pods/*/job.out; do sleep 0.2; done; kill $!; wait $!'
    assert cluster.run("bash", "-c", script, "-", f"--set=runtime.prologue={prologue}", check=False).returncode == 1
    assert leftovers(cluster) == []
    eventually(lambda: str(cluster.home) not in cluster.run("squeue", "--me", "--format=%o").stdout)


def test_fix_replaces_a_scratch_folder_that_does_not_work(make: Factory) -> None:
    cluster = make.cluster(start=False)
    broken = cluster.hpk("doctor", "--set=runtime.scratch=/nowhere/$USER", check=False)
    assert broken.returncode == 1
    assert "hpk doctor --fix" in broken.stdout
    report = fix(cluster)
    assert f"runtime.scratch={stored_settings(cluster)['runtime.scratch']} in" in report
    assert "nowhere" not in report


def test_the_report_for_support_has_no_secrets(make: Factory) -> None:
    cluster = make.cluster(start=False, env={"HF_TOKEN": "from-the-shell"})
    settings = {
        "runtime.prologue": "echo in-the-prologue $HF_TOKEN; false",
        "pods.env": {"A": "for-the-pods"},
        "slurm.flags": "--export=ALL,B=in-the-flags",
    }
    result = cluster.hpk("doctor", "--json", *set_flags(settings), check=False)
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"]) == (1, False)
    assert "runtime.prologue ended with status 1" in report["findings"][-1]["text"]
    for secret in ("from-the-shell", "in-the-prologue", "for-the-pods", "in-the-flags"):
        assert secret not in result.stdout
