import asyncio
import contextlib
import time

import pytest


@pytest.fixture(autouse=True)
def wall_clock_follows_the_loop(monkeypatch):
    def now():
        with contextlib.suppress(RuntimeError):
            return 1e9 + asyncio.get_running_loop().time()
        return real()

    real = time.time
    monkeypatch.setattr(time, "time", now)
