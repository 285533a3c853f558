"""Socket switching between two network namespaces, with real programs and no cluster. For x86-64."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.e2e.switch.cases import CASES, NODE

HERE = Path(__file__).parent / "switch"
# The second user namespace has no say over the node's network, as for a pod.
ON_A_NODE = f"""ip link add eth0 up type veth peer name eth1 && ip link set eth1 up && ip link set lo up &&
ip address add {NODE}/24 dev eth0 && exec unshare -Ur --mount --pid --fork --kill-child --mount-proc "$@" """
STORM = 600  # connections


def run_in_rig(commands, *, switched=True, stranger=False, suffix=()):
    runs = [
        {"switched": switched, "stranger": stranger}
        | {role: [*map(str, command), role, *suffix] for role in ("server", "client")}
        for command in commands
    ]
    rig = ["unshare", "-Urn", "sh", "-c", ON_A_NODE, "-", sys.executable, HERE / "rig.py"]
    done = subprocess.run(rig, input=json.dumps(runs), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def case_command(name):
    return [sys.executable, "-S", HERE / "cases.py", name]


@pytest.fixture(scope="module", params=[True, False], ids=["switched", "kernel"])
def results(request):
    return dict(zip(CASES, run_in_rig(map(case_command, CASES), switched=request.param), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_sockets_behave_as_the_kernels_do(results, name):
    assert results[name]["codes"] == [0, 0], results[name]["output"]


def test_client_sees_the_service_and_server_sees_the_pod():
    assert run_in_rig([case_command("through_a_service")]) == [{"codes": [0, 0], "output": "", "unswitched": 0}]


def test_junk_wrong_keys_and_replays_never_reach_the_program():
    command = [sys.executable, HERE / "cases.py", "stranger"]
    assert run_in_rig([command], stranger=True) == [{"codes": [0, 0], "output": "", "unswitched": 0}]


def build(language, folder):
    program = folder / "storm"
    compiler, command = {
        "c": (["gcc", "-Wall", "-o", program, HERE / "storm.c"], [program]),
        "go": (["go", "build", "-o", program, HERE / "storm.go"], [program]),
        "java": (
            ["javac", "-d", folder, HERE / "Storm.java"],
            ["java", "-Xint", "-XX:+UseSerialGC", "-cp", folder, "Storm"],
        ),
        "python": (["true"], [sys.executable, HERE / "storm.py"]),
    }[language]
    subprocess.run(compiler, check=True, env=os.environ | {"CGO_ENABLED": "0"})
    return command


@pytest.mark.parametrize("language", ["c", "go", "java", "python"])
def test_every_connection_is_switched_under_a_storm_of_signals(language, tmp_path):
    command = [sys.executable, "-S", HERE / "shower.py", *build(language, tmp_path)]
    assert run_in_rig([command], suffix=[str(STORM)]) == [{"codes": [0, 0], "output": "", "unswitched": 0}]
