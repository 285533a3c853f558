"""The lab is the site that the other tests take it for."""

import re

from tests.harness.factory import Factory
from tests.harness.lab import Lab


def test_an_ordinary_user_runs_jobs_on_two_nodes(lab: Lab) -> None:
    assert sorted(lab.out("srun", "--nodes=2", "hostname").split()) == ["n1", "n2"]
    assert lab.run("grep", "-s", "^alice:", "/etc/subuid", check=False).stdout == ""
    assert lab.out("ip", "route", "show", "default") == ""
    assert lab.run("touch", "/opt/hpk/tools/file", user="root", check=False).returncode


def test_a_private_lab_has_its_own_configuration_and_survives_a_crash(make: Factory) -> None:
    lab = make.lab("DefMemPerCPU=300\nPartitionName=extra Nodes=n1", nodes=1, logins=2)
    note = lab.put("notes/today", "kept")
    lab.crash("login2")
    assert lab.run("true", node="login2", check=False).returncode
    lab.boot("login2")
    assert lab.out("cat", note, node="login2") == "kept"
    result = lab.run("srun", "--partition=extra", "scontrol", "show", "config", node="login2")
    assert re.search(r"DefMemPerCPU += 300\n", result.stdout)
    assert result.stderr == ""
