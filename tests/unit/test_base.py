import asyncio
import threading

import pytest

from hpk.base.backoff import Backoff
from hpk.base.frozen import frozen
from hpk.base.records import from_json, stored_as, to_json
from hpk.base.threads import in_thread


def test_a_backoff_doubles_to_its_limit_and_starts_over():
    backoff = Backoff(1, 5)
    assert [backoff.next() for _ in range(5)] == [1, 2, 4, 5, 5]
    backoff.reset()
    assert backoff.next() == 1


async def test_calls_that_hang_do_not_hold_up_another():
    thawed = threading.Event()
    hung = [asyncio.create_task(in_thread(thawed.wait)) for _ in range(10)]
    await asyncio.sleep(0)
    try:
        assert await in_thread(int, "7") == 7
        with pytest.raises(ValueError, match="seven"):
            await in_thread(int, "seven")
        assert not any(call.done() for call in hung)
    finally:
        thawed.set()
    assert all(await asyncio.gather(*hung))


def test_a_record_refuses_a_hook_that_it_would_not_call():
    with pytest.raises(TypeError, match="__post_init__"):
        frozen(type("Checked", (), {"__post_init__": print}))


def test_a_renamed_field_keeps_its_stored_key():
    @frozen
    class Renamed:
        new: int = stored_as("old", 0)

    assert to_json(Renamed(3)) == {"old": 3} and from_json(Renamed, {"old": 4}) == Renamed(4)
