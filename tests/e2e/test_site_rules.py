"""Sites with the rules of real centres. Three strict ones have them all, and the slow test has each alone."""

import json

import pytest

from tests.harness.factory import Factory
from tests.harness.lab import Lab
from tests.harness.rules import fix, new_user, run_pods, stored_settings

WHOLE_NODES = (
    "two-accounts node-count no-mem unlisted-gpus banner no-sbatch-on-nodes no-srun-jobid login-limits small-home"
    " noexec-tmp"
)
FILTERED = "account constraint short-qos mem-per-cpu gpus-flag serial-default step-manager no-xattrs udp-resolver"
CLOSED = (
    "exported-account short-time real-memory-1 whole-nodes no-gpu-flags private-partitions clusters apparmor"
    " site-apptainer apptainer-bind setgid-scratch"
)
# What --fix must write for a rule on its own. For the others it must write nothing.
WRITTEN = {
    "account": {"slurm.account": "physics"},
    "two-accounts": {"slurm.account": "physics"},
    "constraint": {"slurm.constraint": "cpu", "slurm.routes": [{"min_gpus": "1", "flags": "--constraint=gpu"}]},
    "short-time": {"slurm.time": "2h"},
    "short-qos": {"slurm.time": "30m"},
    "no-mem": {"slurm.memory_form": "none"},
    "real-memory-1": {"slurm.memory_form": "none"},
    "mem-per-cpu": {"slurm.memory_form": "mem-per-cpu"},
    "gpus-flag": {"slurm.gpu_form": "gpus"},
    "no-gpu-flags": {"slurm.gpu_form": "none"},
    "unlisted-gpus": {"slurm.gpu_form": "none"},
}
RULES = Lab("default").known_rules()


def written_for(rules: str) -> dict[str, object]:
    return {key: value for rule in rules.split() for key, value in WRITTEN.get(rule, {}).items()}


def slurm_settings(user) -> dict[str, object]:
    return {key: value for key, value in stored_settings(user).items() if key.startswith("slurm.")}


def test_the_strict_sites_have_every_rule():
    """apparmor includes no-userns. subuid forbids nothing, and test_users_many.py has it."""
    assert set(RULES) - set(f"{WHOLE_NODES} {FILTERED} {CLOSED}".split()) == {"no-userns", "subuid"}


def test_whole_nodes_behind_a_wrapper_with_two_accounts_and_a_limited_login_node(make: Factory):
    user = new_user(make, WHOLE_NODES)
    plain = user.hpk("doctor", check=False)
    assert plain.returncode == 1
    assert "hpk doctor --fix" in plain.stdout
    assert "ulimit -v 8" in plain.stdout

    asked = user.hpk("doctor", "--fix", check=False)
    assert asked.returncode == 1
    assert "biology, physics" in asked.stdout
    assert "--set slurm.account=NAME" in asked.stdout
    assert stored_settings(user) == {}

    report = user.run("script", "-qec", "hpk doctor --fix", "/dev/null", stdin="physics\n", timeout=400).stdout
    assert "Which one (biology, physics)?" in report
    assert slurm_settings(user) == written_for(WHOLE_NODES)
    for words in ("slurm.memory_form=none", "partition main gives whole nodes", "noexec", "A few large images"):
        assert words in report
    run_pods(user, 'cp /bin/busybox /tmp/true; /tmp/true; test "$(ulimit -v) $(ulimit -t)" = "unlimited unlimited"')


def test_filters_that_do_not_say_what_they_want_and_a_serial_default_partition(make: Factory):
    user = new_user(make, FILTERED)
    assert "whole nodes" not in fix(user)
    assert stored_settings(user) == written_for(FILTERED)
    run_pods(user, "nslookup -type=a files.site.example.")

    # The running cluster takes the trial pod, and keeps nothing of it.
    report = json.loads(user.hpk("doctor", "--json").stdout)
    assert report["ok"]
    assert report["findings"][-1]["topic"] == "Trial pod"
    assert [each["result"] for each in report["test_only"]] == ["accepted", "accepted"]
    assert "hpk-doctor" not in user.kubectl("get", "pods", "--all-namespaces").stdout


def test_a_second_cluster_that_hides_its_partitions_and_closes_user_namespaces(make: Factory):
    user = new_user(make, CLOSED)
    report = fix(user)
    assert stored_settings(user) == written_for(CLOSED)
    for words in ("kernel.apparmor_restrict_unprivileged_userns=1", "does not show its partitions", "whole nodes"):
        assert words in report
    run_pods(user)

    for node in ("n1", "n2"):
        user.lab.run("rm", "/run/apptainer", node=node, user="root")
    without = user.hpk("doctor", check=False)
    assert without.returncode == 1
    assert "neither user namespaces nor an Apptainer" in without.stdout


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
def test_each_rule_alone(make: Factory, rule: str):
    user = new_user(make, f"{rule} site-apptainer" if rule in ("no-userns", "apparmor") else rule)
    if any(key != "slurm.gpu_form" for key in WRITTEN.get(rule, ())):
        assert user.hpk("doctor", check=False).returncode == 1
    fix(user, *(["-A", "physics"] if rule == "two-accounts" else []))
    assert slurm_settings(user) == written_for(rule)
    run_pods(user)
