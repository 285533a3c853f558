"""A new user's way through a site with rules: `hpk doctor --fix`, `hpk up`, a pod, a GPU pod and a pool."""

import yaml

from tests.harness.cluster import BUSYBOX, Cluster, pod_manifest
from tests.harness.factory import Factory

HAS_GPU = 'test -n "$CUDA_VISIBLE_DEVICES" || test -e /dev/nvidia0'


def new_user(make: Factory, rules: str) -> Cluster:
    """An empty home in a lab of its own."""
    return make.cluster(lab=make.lab(rules=rules), user="carol" if "login-limits" in rules else "alice", start=False)


def stored_settings(user: Cluster) -> dict[str, object]:
    """By dotted key, with all scalars as text."""
    file = user.lab.outside(user.home / "config.yaml")
    sections = yaml.load(file.read_text(), yaml.BaseLoader) if file.exists() else {}
    return {f"{section}.{key}": value for section, keys in sections.items() for key, value in keys.items()}


def fix(user: Cluster, *arguments: str) -> str:
    report = user.hpk("doctor", "--fix", *arguments, timeout=400).stdout
    print(report)  # for the account of a failed test
    assert "✓ Trial pod:" in report, report
    return report


def run_pods(user: Cluster, script: str = "true") -> None:
    user.up()
    container = {"name": "main", "image": BUSYBOX, "command": ["sh", "-c", HAS_GPU]}
    gpu = pod_manifest("gpu", containers=[container | {"resources": {"limits": {"nvidia.com/gpu": 1}}}])
    user.apply(pod_manifest("plain", script), gpu)
    for name in ("plain", "gpu"):
        user.wait_phase(name, "Succeeded")
    user.hpk("pool", "start", "--name=shared", "--cpus-per-task=2", "--mem=1G")
    user.apply(pod_manifest("step", script, {"slurm-job.hpk.io/pool": "shared"}))
    user.wait_phase("step", "Succeeded")
    assert "." in user.job_id("step")
