"""What a login shell and a site bring along: variables, a file of settings, ulimits, and a wrapper around sbatch."""

import pytest

from tests.e2e.test_accounting import START_ACCOUNTING
from tests.harness.cluster import MIRROR, Cluster, pod_manifest, set_flags
from tests.harness.factory import Factory
from tests.harness.waiting import eventually

FLAGS, POOL = "slurm-job.hpk.io/flags", "slurm-job.hpk.io/pool"
LIMITS = "echo $(ulimit -v) $(ulimit -t); sleep 3600"
WRAPPER = """#!/bin/bash
printf -- '-----\\n Welcome to the centre\\n2026\\n-----\\n'
[[ $* != *--wckey=closed* ]] || { echo '--> That project has timed out. Renew it and try again.'; exit 1; }
/usr/bin/sbatch "$@" && printf 'Hours left:\\n1\\n'
"""


def listed(cluster: Cluster, job: str, columns: str) -> str:
    return cluster.lab.out("timeout", 60, "squeue", "-h", "-j", job, "-o", columns)


@pytest.fixture(scope="module")
def site(module_make: Factory) -> Cluster:
    cluster = module_make.cluster(start=False)
    path = f"{cluster.put('bin/sbatch', WRAPPER, 0o755).parent}:{cluster.lab.sh('echo $PATH')}"
    file = cluster.put("site.yaml", "slurm: {time: 3, memory: 100M}\nnetwork.mode: host\n")
    shell = {"PATH": path, "HPK_SITE_CONFIG": file, "SBATCH_ACCOUNT": "project", "SBATCH_PARTITION": "debug"}
    limited = "bash", "-c", 'ulimit -v 200000000 -t 9000; exec "$@"', "-"
    said = cluster.run(*limited, "hpk", "up", *set_flags(MIRROR | {"slurm.memory": "200M"}), env=shell).stdout
    assert "Took SBATCH_ACCOUNT=project, SBATCH_PARTITION=debug" in said and str(file) in said
    return cluster


def test_a_job_gets_the_defaults_and_none_of_the_shells_limits(site: Cluster):
    site.apply(pod_manifest("closed", "true", {FLAGS: "--wckey=closed"}), pod_manifest("plain", LIMITS))
    assert "Renew it and try again" in site.wait_phase("closed", "Failed")["status"]["message"]
    site.wait_ready("plain")
    assert listed(site, site.job_id("plain"), "%j %a %P %l") == "plain project debug 3:00"
    assert 200 <= int(listed(site, site.job_id("plain"), "%m").removesuffix("M")) < 400
    assert eventually(lambda: site.logs("plain")) == "unlimited unlimited\n"
    assert "project" not in site.lab.outside(site.home / "config.yaml").read_text()


def test_a_step_gets_none_of_the_shells_limits(site: Cluster):
    site.hpk("pool", "start", "--name=warm", "--mem=1G")
    site.apply(pod_manifest("step", LIMITS, {POOL: "warm"}))
    site.wait_ready("step")
    assert eventually(lambda: site.logs("step")) == "unlimited unlimited\n"


@pytest.mark.slow
def test_the_defaults_and_the_cluster_hold_in_a_control_planes_job(make: Factory):
    lab = make.lab(nodes=1)
    lab.sh(START_ACCOUNTING, user="root")
    lab.sh("echo 'slurm.time: 7' >/tmp/site.yaml")  # Compute nodes do not see it.
    cluster = make.cluster(lab=lab, start=False)
    shell = {"HPK_SITE_CONFIG": "/tmp/site.yaml", "SBATCH_ACCOUNT": "project"}
    assert "several clusters" in cluster.up(env=shell | {"SLURM_CLUSTERS": "lab,other"}, check=False).stderr
    assert "other" in cluster.up({}, "--as-job", env=shell | {"SLURM_CLUSTERS": "other"}, check=False).stderr
    cluster.up({"network.mode": "host"}, "--as-job", "--time=2", env=shell | {"SLURM_CLUSTERS": "lab"})
    first = cluster.status()["job"]
    eventually(lambda: cluster.status()["job"] not in ("", first), timeout=200, what="the hand-over")
    eventually(lambda: cluster.apply(pod_manifest("job")) or True)
    cluster.wait_ready("job")
    assert listed(cluster, cluster.job_id("job"), "%a %l") == "project 7:00"
    cluster.hpk("pool", "start", "--name=warm", "--mem=1G")
    cluster.apply(pod_manifest("step", "true", {POOL: "warm"}))
    cluster.wait_phase("step", "Succeeded")
    assert "--clusters=lab" in lab.out("timeout", 60, "sacct", "-nP", "-j", cluster.job_id("job"), "-o", "SubmitLine")
    cluster.down()
    eventually(lambda: not lab.jobs())
