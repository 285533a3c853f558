"""`kubectl exec` keeps to its job's CPUs, also on a node with more of them than crun can name."""

import os

import pytest

from hpk.agent.runtime.crun import affinity


@pytest.mark.parametrize(
    ("cpus", "by_crun", "by_agent"),
    [
        ({191, 4}, {"execCPUAffinity": {"final": "4,191"}}, []),
        ({192, 4}, {}, [(7, [4, 192])]),
        (set(range(288)), {}, []),
    ],
    ids=["low", "high", "all"],
)
def test_a_command_is_bound_by_crun_or_else_by_the_agent(monkeypatch, cpus, by_crun, by_agent):
    bound = []
    monkeypatch.setattr(os, "cpu_count", lambda: 288)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: cpus)
    monkeypatch.setattr(os, "sched_setaffinity", lambda *call: bound.append(call))
    assert affinity.for_exec({"args": ["true"]}) == {"args": ["true"]} | by_crun
    affinity.after_exec(7)
    assert bound == by_agent
