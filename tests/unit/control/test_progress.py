"""The bar of `hpk image pull`."""

import asyncio
import sys
from typing import Any, cast

import pytest

from hpk.commands import image
from hpk.images.store import Progress


async def test_a_pull_draws_its_bar_on_a_terminal(
    monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    class Store:
        """Its pull lasts until each of the steps has been asked for."""

        def __init__(self) -> None:
            self.steps, self.done = [None, Progress(0, 4 << 20), Progress(2 << 20, 4 << 20)], asyncio.Event()

        async def pull(self, name: str) -> str:
            await self.done.wait()
            return name

        def progress(self, name: str) -> Progress | None:
            if not self.steps:
                self.done.set()
            return self.steps.pop(0) if self.steps else None

    monkeypatch.setattr(image, "_REDRAW", 0.001)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    await image.pull_image(cast(Any, Store()), "tool:1.0")
    empty, half = (line for line in capsys.readouterr().err.split("\r") if "%)" in line)
    assert "#" not in empty and empty.endswith("0B of 4Mi (0%)")
    assert half.count("#") == half.count("-") > 0 and half.endswith("2Mi of 4Mi (50%)")
