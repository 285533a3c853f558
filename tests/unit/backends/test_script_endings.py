"""The batch script's status, the signals that it passes on, and its choice of a scratch folder."""

import os
import signal
import subprocess

import pytest

from tests.unit.backends.test_script import Site


@pytest.fixture
def site(tmp_path, monkeypatch):
    return Site(tmp_path, monkeypatch)


@pytest.mark.parametrize("code", [7, 75, 137])
def test_the_job_gets_the_pods_status_and_the_exit_file_the_agents(site, code):
    job = site.start(f'echo result {code} >"$2/signals"', prologue="kill -USR1 $$")
    job.communicate(timeout=60)
    assert (job.returncode, site.pod.exit.read_text()) == (code, "0\n")


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGALRM, signal.SIGXCPU])
def test_other_signals_are_passed_on(site, number):
    job = site.start('exec <"$2/signals"; read -r _; echo ready; read -r name; echo $name')
    assert job.stdout.readline() == "ready\n"
    job.send_signal(number)
    assert job.communicate(timeout=60)[0] == f"{number.name[3:]}\n"


@pytest.mark.parametrize(("noexec", "chosen"), [("first", "second"), ("second", "first")])
def test_scratch_is_not_on_a_noexec_mount(site, noexec, chosen):
    if subprocess.run(["unshare", "-Urm", "true"], check=False).returncode:
        pytest.skip("it needs user namespaces")
    for name in ("first", "second"):
        (site.root / name).mkdir()
    env = {"PATH": os.defpath, "SLURM_TMPDIR": str(site.root / "first"), "TMPDIR": str(site.root / "second")}
    site.run('echo "$2"', env, scratch="")  # This stores the script.
    mounted = f'mount -t tmpfs -o noexec none {noexec} && exec bash "$0"'
    argv = ["unshare", "-Urm", "sh", "-c", mounted, site.pod.script]
    output = subprocess.check_output(argv, env=env, cwd=site.root, text=True, timeout=60)
    assert output.startswith(f"{site.root / chosen}/hpk-pod.")
