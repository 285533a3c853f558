"""The pod's containers that are running now."""

from hpk.agent.console import Console
from hpk.agent.runtime.base import RunningContainer


class Running(dict[str, tuple[RunningContainer, Console]]):
    def __call__(self, name: str) -> tuple[RunningContainer, Console] | None:
        return self.get(name)

    def names(self) -> list[str]:
        return list(self)
