from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from hpk.backends.pools import steps
from tests.unit.backends.bench import Bench


@pytest.fixture
def bench(tmp_path: Path) -> Bench:
    return Bench(tmp_path)


@dataclass
class Srun:
    argv: list[str]
    env: dict[str, str]
    exit: Any = None
    pid: int = 0


@pytest.fixture
def sruns(monkeypatch) -> dict[str, Srun]:
    started = {}

    def spawn(argv, folder, env):
        started[folder.uid] = Srun(argv, env)
        return started[folder.uid]

    monkeypatch.setattr(steps, "spawn", spawn)
    monkeypatch.setattr(steps, "watch", lambda srun, on_exit: setattr(srun, "exit", on_exit))
    return started
