"""When `hpk run` stops waiting for what cannot start."""

from typing import Any
from unittest.mock import AsyncMock

import pytest

from hpk.base.errors import HpkError
from hpk.base.records import Json
from hpk.commands import outcome
from hpk.commands.outcome import RunFollower

META = {"name": "a", "uid": "1"}


def waiting(reason: str, message: str = "") -> Json:
    container = {"name": "main", "state": {"waiting": {"reason": reason, "message": message}}}
    return {"metadata": META, "spec": {}, "status": {"phase": "Pending", "containerStatuses": [container]}}


def job(spec: Json, **status: Any) -> Json:
    return {"metadata": META, "spec": spec, "status": status}


@pytest.mark.parametrize(
    ("history", "complaint"),
    [
        ([waiting("ErrImagePull", "no such image")], "no such image"),
        ([waiting("ContainerCreating", 'configmap "x" not found')], "configmap"),
        ([waiting("ErrImagePull"), waiting("ContainerCreating")], ""),
        ([{"metadata": META, "status": waiting("ContainerCreating", "full")["status"] | {"reason": "PoolFull"}}], ""),
        ([job({})], "Job a has made no pod: no such account"),
        ([job({}), job({}, active=1)], ""),
        ([job({"suspend": True})], ""),
    ],
)
async def test_what_is_stuck(monkeypatch: pytest.MonkeyPatch, history: list[Json], complaint: str) -> None:
    monkeypatch.setattr(outcome, "STUCK_SECONDS", -1)
    api = AsyncMock()
    api.request.return_value = {"items": [{"message": "no such account"}]}
    follower = RunFollower(api, history[:1], lambda _: None, lambda _: None)
    for item in history:
        (follower._pod_changed if "phase" in item["status"] else follower._job_changed)(None, item)
    if complaint:
        with pytest.raises(HpkError, match=complaint):
            await follower._give_up_if_stuck()
    else:
        await follower._give_up_if_stuck()
