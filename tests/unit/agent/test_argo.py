"""The files through which ranks and the agent do their part of what Argo's emissary does."""

import json
import os

import pytest

from hpk.agent.runtime.mpi import argo
from hpk.agent.runtime.node.paths import Bind

ARGV = ("/var/run/argo/argoexec", "emissary", "--", "sum")


@pytest.fixture
def emissary(tmp_path, monkeypatch):
    monkeypatch.setattr(argo, "_POLL_SECONDS", 0)
    members = [{"name": "a"}, {"name": "b", "dependencies": ["main"]}, {"name": "main", "dependencies": ["a", "c"]}]
    (tmp_path / "template").write_text(json.dumps({"containerSet": {"containers": members}}))
    found = argo.find(ARGV, "main", [Bind(str(tmp_path), "/var/run/argo")])
    assert argo.hide_end(found) == Bind(str(found.private), "/var/run/argo/ctr/main")
    return found


def test_other_commands_are_left_alone(tmp_path):
    assert not argo.find(("env", "--", "sum"), "main", [Bind(str(tmp_path), "/var/run/argo")])
    assert not argo.find(ARGV, "main", [])


DONE = {"ctr/a/exitcode": "0", "ctr/c/exitcode": "0\n"}


@pytest.mark.parametrize(
    ("files", "variable", "expected"),
    [
        (DONE, "", "starts"),
        ({"ctr/a/exitcode": "0"}, "", "waits"),
        (DONE | {"ctr/c/exitcode": ""}, "", "waits"),
        ({"ctr/a/exitcode": "3"}, "", "gives up"),
        ({"template": "{}"}, "", "starts"),
        (DONE | {"status": "RUNNING"}, "ARGO_WAIT_FOR_READY", "waits"),
        (DONE | {"status": "READY\n"}, "ARGO_WAIT_FOR_READY", "starts"),
        (DONE | {"status": "FAILED\nno such key"}, "ARGO_WAIT_FOR_READY", "gives up"),
        (DONE, "ARGO_DEBUG_PAUSE_BEFORE", "waits"),
        (DONE | {"ctr/main/before": ""}, "ARGO_DEBUG_PAUSE_BEFORE", "starts"),
    ],
)
def test_a_rank_waits_as_the_emissary_does(emissary, tmp_path, files, variable, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    argo.relay(emissary)
    polls = []
    started = argo.may_start(emissary, {variable: "true"}, lambda: polls.append(1) or len(polls) > 20)
    assert ("starts" if started else "waits" if len(polls) > 20 else "gives up") == expected


def test_argo_sees_the_code_of_all_ranks_and_the_output_of_the_first(emissary):
    (emissary.private / "stdout").write_text("result")
    (emissary.private / "exitcode").write_text("0")
    assert not os.listdir(emissary.real)
    argo.publish(emissary, 7)
    assert {path.name: path.read_text() for path in emissary.real.iterdir()} == {"stdout": "result", "exitcode": "7"}


@pytest.mark.parametrize(("text", "number"), [("15", 15), ("", 0), ("999", 0), ("x", 0)])
def test_a_signal_is_passed_on_once(emissary, text, number):
    (emissary.real / "signal").write_text(text)
    assert [argo.relay(emissary), argo.relay(emissary)] == [number, 0]


def test_long_arguments_reach_every_rank(tmp_path):
    (tmp_path / "args").write_text('["a b", "c"]')
    env = {"ARGO_CONTAINER_ARGS_FILE": "/argo/config/args"}
    assert argo.offloaded_arguments(env, [Bind(str(tmp_path), "/argo/config")]) == ("a b", "c")
