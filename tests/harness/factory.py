"""Makes labs and clusters, and ends them."""

import contextlib
import fcntl
import itertools
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tests.harness.cluster import Cluster
from tests.harness.lab import Lab, Word

_numbers = itertools.count()


class Factory(contextlib.ExitStack):
    """What it makes lasts until it closes."""

    def __init__(self, shared_lab: Lab | None = None) -> None:
        super().__init__()
        self.clusters: list[Cluster] = []
        self._shared_lab = shared_lab
        self._labs: list[Lab] = []

    def lab(self, conf: str = "", nodes: int = 2, logins: int = 1, rules: str = "") -> Lab:
        """A lab that a test may damage. `conf` has lines for slurm.conf, which replace those with the same key.

        `rules` has names from `lab/lab rules`.
        """
        lab = Lab(f"pytest-{os.getpid()}-{next(_numbers)}")
        self._labs.append(lab)
        self.callback(lab.down)
        lab.up(conf, nodes, logins, rules)
        return lab

    def cluster(
        self,
        settings: Mapping[str, Any] = {},
        *flags: str,
        lab: Lab | None = None,
        user: str = "alice",
        home: Path | None = None,
        env: Mapping[str, Word] = {},
        start: bool = True,
    ) -> Cluster:
        """A cluster of its own, started by `hpk up FLAGS` with the dotted `settings`, by default in the shared lab."""
        lab = lab or self._shared_lab
        assert lab
        cluster = Cluster(lab, user, home, env)
        self.clusters.append(cluster)
        if lab not in self._labs:  # otherwise it goes with its lab
            self.callback(_remove, cluster)
        if start:
            try:
                cluster.up(settings, *flags)
            except AssertionError as error:
                raise AssertionError(f"{error}\n{cluster.diagnostics()}") from None
        return cluster


def _remove(cluster: Cluster) -> None:
    cluster.down(check=False)
    shutil.rmtree(cluster.lab.outside(cluster.home), ignore_errors=True)


def remove_abandoned_labs() -> None:
    """Those of test runs that were killed. The processes of a run take turns, so that only one ends each lab."""
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for folder in Lab("default").dir.parent.glob("pytest-*-*"):
            if not Path("/proc", folder.name.split("-")[1]).exists():
                Lab(folder.name).down()
