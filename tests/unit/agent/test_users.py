"""What a root container's calls for ids do on a node that forbids ptrace."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import pytest

from hpk.agent.runtime.crun.users import PodUsers
from hpk.agent.runtime.users import User
from hpk.model.plan import Container, Plan, Security
from hpk.traps import spawner

ROOT = User(0, 0, "/root")


def pretended_calls(root: Path, security: Security) -> set[str]:
    """The calls that report success and do nothing, in a root container of a pod without the fast path."""
    users = PodUsers(Plan("uid", "default", "pod", "pod", ()), cast(Any, SimpleNamespace(owners={}, spawner=None)))
    configuration: dict[str, Any] = {"linux": {}}
    users.spawn_for(ROOT)
    users.add_to(configuration, Container("main", "main", "Never", "image", security=security), ROOT, root)
    rules = configuration["linux"]["seccomp"]["syscalls"]
    assert all((rule["action"], rule["errnoRet"]) == ("SCMP_ACT_ERRNO", 0) for rule in rules)
    return {rule["names"][0] for rule in rules}


def test_without_ptrace_a_process_that_leaves_root_stays_root_and_the_job_says_so(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    def forbidden() -> None:
        raise OSError("kernel.yama.ptrace_scope is 3")

    monkeypatch.setattr(spawner, "check_tracing", forbidden)
    assert {"setuid", "setresuid", "setgid", "setgroups"} <= pretended_calls(tmp_path, Security())
    assert "will stay root on this node: kernel.yama.ptrace_scope is 3" in caplog.text
    assert "setuid" not in pretended_calls(tmp_path, Security(drop_capabilities=("SETUID",)))
