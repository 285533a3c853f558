"""Nodes that bind jobs to CPUs, and whose scratch folders each have a flaw. The user's shell exports its options."""

import os

import pytest

from tests.harness.cluster import pod_manifest

SCRATCH = {
    "n1": "mount -t ramfs -o mode=1777 no-xattrs /run/scratch",
    "n2": "chgrp 4321 /run/scratch; chmod 3777 /run/scratch",
    "n3": "mount -t tmpfs -o mode=1777,noexec noexec /run/scratch",
}
USE_SCRATCH = """
rm -r /home /root; mkdir /home /root; touch /home/new /root/new
cp /bin/busybox /work/true; /work/true
awk '$2 == "/" {print $3}' /proc/mounts
"""
CPUS = "grep Cpus_allowed_list /proc/self/status"


@pytest.fixture(scope="module")
def site(module_make):
    lab = module_make.lab("TaskPlugin=task/affinity", nodes=3)
    for node, flaw in SCRATCH.items():
        lab.sh(f"mkdir /run/scratch; {flaw}", node=node, user="root")
    return module_make.cluster({"runtime.scratch": "/run/scratch"}, lab=lab, env={"SHELLOPTS": "nounset:errexit"})


def test_each_flaw_of_a_scratch_folder_is_got_round(site):
    for node in SCRATCH:
        flags = {"slurm-job.hpk.io/flags": f"--nodelist={node}"}
        pod = pod_manifest(node, USE_SCRATCH, flags, volumes=[{"name": "work", "emptyDir": {}}])
        pod["spec"]["containers"][0]["volumeMounts"] = [{"name": "work", "mountPath": "/work"}]
        site.apply(pod)
    roots = [site.wait_phase(node, "Succeeded") and site.logs(node) for node in SCRATCH]
    assert roots == ["fuse.fuse-overlayfs\n", "overlay\n", "overlay\n"]


def test_containers_and_exec_keep_to_the_cpus_of_their_job_or_pool(site):
    assert len(os.sched_getaffinity(0)) > 1, "this test needs a machine with two CPUs"
    site.hpk("pool", "start", "--name=one", "--cpus-per-task=1", "--mem=1G", "--nodelist=n2")
    places = {"own": {"slurm-job.hpk.io/flags": "--nodelist=n3"}, "pooled": {"slurm-job.hpk.io/pool": "one"}}
    site.apply(*(pod_manifest(name, f"{CPUS} >/at-start; sleep 3600", where) for name, where in places.items()))
    for name in places:
        site.wait_ready(name)
        at_start, in_exec = site.exec(name, f"until grep . /at-start; do sleep 0.1; done; {CPUS}").splitlines()
        assert at_start == in_exec and at_start.split()[1].isdecimal(), name
