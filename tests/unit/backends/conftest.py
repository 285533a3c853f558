from pathlib import Path

import pytest

from hpk.backends.pools import follow
from tests.unit.backends.bench import Bench
from tests.unit.backends.runners import Srun


@pytest.fixture
def bench(tmp_path: Path) -> Bench:
    return Bench(tmp_path)


@pytest.fixture
def sruns(bench: Bench, monkeypatch) -> dict[str, Srun]:
    """The pods that runners have been told to start, by key."""
    monkeypatch.setattr(follow, "start_runners", lambda *_: None)
    return bench.runners.started
