"""What `hpk up` puts up with while it waits."""

import dataclasses
from types import SimpleNamespace

import pytest

from hpk.base.errors import HpkError
from hpk.config.settings import Settings
from hpk.controlplane import ready
from hpk.controlplane.folder import create
from hpk.controlplane.lease import ComponentState, StopRequest, take, this_process
from hpk.state.layout import ClusterFolder


async def wait_while_the_manager_fails(tmp_path, awaited):
    """The awaited component is ready after twice as many restarts as hpk allows."""
    create(folder := ClusterFolder(tmp_path / "cluster"))
    lease, restarts = take(folder, StopRequest()), iter(range(2 * ready.GIVE_UP_AFTER + 1))

    async def check():
        state = ComponentState(restarts=(count := next(restarts)))
        lease.record(dataclasses.replace(this_process(), components={"controller-manager": state}))
        return count == 2 * ready.GIVE_UP_AFTER

    await ready.Readiness(folder, SimpleNamespace(settings=Settings()), None).wait(awaited, check)
    return list(restarts)


async def test_a_slow_api_server_excuses_the_controller_manager(tmp_path, monkeypatch):
    monkeypatch.setattr(ready, "MANAGER_WAITS", -1)
    assert await wait_while_the_manager_fails(tmp_path, "apiserver") == []


@pytest.mark.parametrize(("awaited", "patience"), [("apiserver", 3600), ("controllers", -1)])
async def test_nothing_else_excuses_it(tmp_path, monkeypatch, awaited, patience):
    monkeypatch.setattr(ready, "MANAGER_WAITS", patience)
    with pytest.raises(HpkError, match="controller-manager keeps failing"):
        await wait_while_the_manager_fails(tmp_path, awaited)
