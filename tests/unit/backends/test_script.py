"""The batch script, run for real with no parent and a stand-in for the agent."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from hpk.backends import script
from hpk.base.errors import HpkError
from hpk.config.cluster import ClusterInfo
from hpk.config.settings import RuntimeSettings, Settings
from hpk.core.request.job import JobRequest
from hpk.state.layout import PodFolder
from tests.harness.waiting import eventually

AWKWARD = "a b'$(touch no)\"`x`"


class Site:
    def __init__(self, root, monkeypatch):
        self.root, self.monkeypatch = root, monkeypatch
        self.pod = PodFolder(root / AWKWARD / "pods/uid")
        self.pod.root.mkdir(parents=True)
        self.scratch = root / "scratch, with: marks"

    def render(self, **settings):
        runtime = RuntimeSettings(**{"parent": "none", "scratch": str(self.scratch)} | settings)
        info = ClusterInfo.model_construct(settings=Settings(runtime=runtime), tools=self.root)
        return script.render(self.pod, info, JobRequest(AWKWARD), step=False)

    def start(self, agent, env=None, **settings):
        """`agent` is shell text, with the pod's folder in $1 and the scratch folder in $2."""
        self.monkeypatch.setattr(script, "python_command", lambda *_: ["sh", "-c", agent, "agent"])
        self.pod.script.write_text(self.render(**settings))
        env = {"PATH": os.defpath, "SLURM_JOB_ID": "7"} | (env or {})
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(["env", "--default-signal", "bash", self.pod.script], env=env, cwd=self.root, **pipes)

    def run(self, agent, env=None, **settings):
        return self.start(agent, env, **settings).communicate(timeout=60)[0]


@pytest.fixture
def site(tmp_path, monkeypatch):
    return Site(tmp_path, monkeypatch)


def test_it_records_the_exit_and_clears_scratch_without_following_links(site):
    (site.root / "kept").mkdir()
    (site.root / "kept/file").touch()
    agent = f'mkdir -p "$2/a/b"; ln -s {site.root}/kept "$2/a/link"; chmod 0 "$2/a"; readlink "$2/run"; exit 3'
    memory = site.run(agent).strip()
    assert site.pod.exit.read_text() == "3\n"
    assert not list(site.scratch.iterdir())
    assert memory.startswith("/dev/shm/") and not Path(memory).exists()
    assert (site.root / "kept/file").exists()


def test_a_killed_agent_is_recorded(site):
    site.run("kill -KILL $$")
    assert site.pod.exit.read_text() == "137\n"


@pytest.mark.parametrize(("claim", "status"), [("6", 75), ("7", 75), ("6", 1)])
def test_a_twin_leaves_the_record_alone(site, claim, status):
    site.pod.lock.write_text(claim)
    site.run(f"exit {status}")
    assert not site.pod.exit.exists()


def test_signals_wait_for_the_agent_however_early(site):
    agent = "while read -r names; do for name in $names; do echo $name; done; case $names in *TERM*) exit 5; esac; done"
    job = site.start(f'{agent} <"$2/signals"', prologue="kill -USR2 $$")
    assert job.stdout.readline() == "USR2\n"
    job.send_signal(signal.SIGUSR1)
    assert job.stdout.readline() == "USR1\n"
    job.terminate()
    assert (job.communicate(timeout=60)[0], job.returncode) == ("TERM\n", 5)


def test_the_agent_notices_that_the_script_was_killed(site):
    job = site.start('exec <"$2/signals"; readlink "$2/run"; cat >/dev/null; touch "$1/noticed"')
    memory = job.stdout.readline().strip()
    job.kill()
    eventually((site.pod.root / "noticed").exists)
    job.communicate()
    os.rmdir(memory)


def test_stray_variables_do_not_reach_the_agent(site):
    stray = {"APPTAINER_BIND": "/x", "SINGULARITYENV_A": "1", "LD_LIBRARY_PATH": "/stray"}
    lines = site.run("env", stray, prologue="set -eu\r\nexport FROM_PROLOGUE=1 LD_LIBRARY_PATH=/module").splitlines()
    assert not [line for line in lines if line.startswith(("APPTAINER", "SINGULARITY", "LD_"))]
    assert {"FROM_PROLOGUE=1", "HPK_LIBRARY_PATH=/module", "HPK_JOB_ID=7"} <= set(lines)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"prologue": "false"}, "runtime.prologue"),
        ({"prologue": "if"}, "syntax error"),
        ({"scratch": "$UNSET/x"}, "UNSET: is needed by runtime.scratch"),
        ({"scratch": "/proc/none"}, "runtime.scratch"),
    ],
)
def test_bad_settings_are_named(site, settings, complaint):
    output = site.run("echo agent ran", **settings)
    assert complaint in output and "agent ran" not in output
    assert site.pod.exit.read_text() != "0\n"


def test_scratch_expands_the_jobs_variables_and_nothing_else(site):
    output = site.run('echo "$2"', {"BASE": str(site.root)}, scratch="${BASE}/job $SLURM_JOB_ID `x`")
    assert output.startswith(f"{site.root}/job 7 `x`/hpk-pod.")


def test_a_node_of_another_architecture_is_named(site):
    assert "is other, but hpk is installed for" in site.run("exit 126", prologue="uname() { echo other; }")


def test_a_sites_template_gets_quoted_values_and_may_include_ours(site):
    template = site.root / "site.j2"
    template.write_bytes(b'\xef\xbb\xbf#!/bin/bash\r\necho {{ job.name }} ${#HOME}\r\n{% include "job.sh.j2" %}')
    assert site.run("echo ran", {"HOME": "/h"}, template=template) == f"{AWKWARD} 2\nran\n"


@pytest.mark.parametrize(("text", "complaint"), [("{{ typo }}", "typo"), ("\n{% if %}", "line 2"), (None, "site.j2")])
def test_a_faulty_template_is_named(site, text, complaint):
    if text:
        (site.root / "site.j2").write_text(text)
    with pytest.raises(HpkError, match=rf"runtime\.template.*{complaint}"):
        site.render(template=site.root / "site.j2")


@pytest.mark.parametrize("options", ["nounset", "errexit:pipefail", "noglob:noclobber", "posix:allexport:monitor"])
def test_exported_shell_options_change_nothing(site, options):
    assert site.run('echo "ran$SHELLOPTS"; exit 3', {"SHELLOPTS": options}) == "ran\n"
    assert site.pod.exit.read_text() == "3\n" and not list(site.scratch.iterdir())


def test_the_script_finds_bash_on_the_path(site):
    assert site.render().startswith("#!/usr/bin/env bash\n") and "/bin/bash" not in site.render()


def test_a_folder_that_fails_its_trial_is_passed_over(site):
    """Anyone may write to /proc/self/fd, as far as its mode tells."""
    (site.root / "next").mkdir()
    folders = {"SLURM_TMPDIR": "/proc/self/fd", "TMPDIR": str(site.root / "next")}
    output = site.run('echo "$2"', folders, scratch="", prologue="unshare() { :; }")
    assert output.splitlines()[-1].startswith(f"{site.root}/next/hpk-pod.")


def test_scratch_does_not_pass_on_a_projects_group(site):
    site.scratch.mkdir()
    site.scratch.chmod(0o2770)
    assert site.run('stat -c %a "$2"') == "700\n"
