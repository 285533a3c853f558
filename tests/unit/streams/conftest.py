from collections.abc import AsyncIterator
from pathlib import Path

import pytest

from tests.unit.streams.rig import Rig


@pytest.fixture
async def rig(tmp_path: Path) -> AsyncIterator[Rig]:
    async with Rig(tmp_path / "state folder") as made:
        yield await made.start()
