"""The command line, as far as it needs no cluster."""

import subprocess
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from hpk.cli import cluster, doctor
from hpk.cli.main import COMMANDS, hpk


@pytest.mark.parametrize("name", COMMANDS)
def test_each_has_help(name: str) -> None:
    assert CliRunner().invoke(hpk, [name, "-h"]).stdout.startswith(f"Usage: hpk {name}")


def test_no_summary_is_cut_off() -> None:
    assert "...\n" not in CliRunner().invoke(hpk, ["--help"]).stdout.partition("Commands:")[2]


@pytest.mark.parametrize("command", [cluster.up, doctor.command])
def test_sbatch_flags_arrive_as_typed(command: click.Command) -> None:
    words = ["-phimem", "-C", "haswell", "--time=5"]
    assert list(command.make_context("hpk", [*words], click.Context(hpk)).params["flags"]) == words


def test_env_quotes_for_the_shell(tmp_path: Path) -> None:
    home = tmp_path / "it's a $HOME"
    script = CliRunner().invoke(hpk, ["env"], env={"HPK_HOME": str(home)}).stdout + "printenv KUBECONFIG"
    assert subprocess.check_output(["sh", "-c", script], text=True) == f"{home}/cluster/kubeconfig\n"


@pytest.mark.parametrize(("home", "complaint"), [("/etc/passwd", "is a file"), ("/proc/absent", "Set HPK_HOME")])
def test_a_bad_home_is_named(home: str, complaint: str) -> None:
    assert complaint in str(CliRunner().invoke(hpk, ["up"], env={"HPK_HOME": home}).exception)
