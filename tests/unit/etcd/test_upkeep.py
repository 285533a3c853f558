"""The periodic work, on a model of etcd."""

import shutil
import time
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest

from hpk.config.settings import Settings
from hpk.core.upkeep import EtcdStatus
from hpk.etcd import backups, store
from hpk.etcd.upkeep import Upkeep
from hpk.state.layout import ClusterFolder
from hpk.state.notices import read_notices

MB = 1 << 20


class Model:
    def __init__(self, live: int = MB) -> None:
        self.live, self.size, self.full = live, live, False
        self.history: list[int] = []  # the size of each revision, until it is compacted
        self.calls: list[str] = []

    def update(self, count: int, size: int = MB) -> None:
        self.history += [size] * count
        self.size = max(self.size, self.status().used)

    def status(self) -> EtcdStatus:
        return EtcdStatus(len(self.history), len(self.history), self.size, self.live + sum(self.history), self.full)

    def compact(self, revision: int) -> None:
        self.calls.append("compact")
        self.history[:revision] = [0] * revision

    def defragment(self) -> None:
        self.calls.append("defragment")
        self.size = self.status().used

    def clear_alarm(self) -> None:
        self.full = False

    def alarms(self) -> list:
        self.calls.append("empty change")
        return []

    def contents(self, revision: int) -> list:
        return [(b"key", b"value")]


@pytest.fixture
def folder(tmp_path: Path) -> ClusterFolder:
    store.create(tmp_path / "etcd", [], 0)
    return ClusterFolder(tmp_path)


def upkeep_of(folder: ClusterFolder, etcd: Model, **cluster: object) -> Upkeep:
    info = SimpleNamespace(id="c1", backend="slurm", settings=Settings.model_validate({"cluster": cluster}))
    return Upkeep(folder, info, etcd)


def rounds(upkeep: Upkeep, count: int = 7) -> None:
    for _ in range(count):
        upkeep.shrink()


@pytest.mark.parametrize("seed", range(10))
def test_after_any_bursts_etcd_becomes_small_and_is_then_left_in_peace(folder: ClusterFolder, seed: int) -> None:
    etcd, random = Model(), Random(seed)
    upkeep = upkeep_of(folder, etcd)
    for count in [*(random.choice([0, 1, 10, 90]) for _ in range(12)), 200, 24]:
        etcd.update(count)
        upkeep.shrink()
    rounds(upkeep)
    assert etcd.size == etcd.live
    assert "compacted and defragmented" in read_notices(folder)["etcd-size"]
    assert etcd.calls.count("empty change") > 5000
    etcd.calls.clear()
    rounds(upkeep)
    assert not etcd.calls


def test_ordinary_use_costs_no_history_and_no_empty_changes(folder: ClusterFolder) -> None:
    etcd = Model()
    upkeep = upkeep_of(folder, etcd)
    etcd.update(2000, 4000)
    rounds(upkeep)
    assert not etcd.calls
    etcd.update(20_000, 4000)
    rounds(upkeep)
    assert set(etcd.calls) == {"compact", "defragment"}


@pytest.mark.parametrize("live", [MB, 200 * MB])
def test_the_alarm_is_cleared_at_once_and_said(folder: ClusterFolder, live: int) -> None:
    etcd = Model(live)
    etcd.update(10)
    etcd.full = True
    upkeep_of(folder, etcd).shrink()
    assert not etcd.full and etcd.size == live
    notice = read_notices(folder)["etcd-size"]
    assert "cleared its alarm" in notice and ("delete large ones" in notice) == (live > MB)


@pytest.mark.parametrize(("settings", "made"), [({}, 3), ({"backups": 0}, 0), ({"backup_interval": 0}, 0)])
def test_backups_come_at_intervals_and_few_stay(folder, monkeypatch, settings, made) -> None:
    upkeep, start = upkeep_of(folder, Model(), **{"backup_interval": 100, "backups": 2} | settings), time.time()
    for seconds in range(0, 300, 10):
        monkeypatch.setattr(time, "time", lambda seconds=seconds: start + seconds)
        upkeep.back_up()
    assert [int(path.name[:6]) for path in backups.kept(folder)] == ([made, made - 1] if made else [])


def test_a_request_from_another_host_and_lost_files_each_bring_one_backup(folder: ClusterFolder) -> None:
    upkeep = upkeep_of(folder, Model(), backup_interval=0, backups=5)
    for count, cause in enumerate((folder.backup_wanted.touch, lambda: shutil.rmtree(folder.etcd)), 1):
        cause()
        upkeep.back_up()
        upkeep.back_up()
        assert len(backups.kept(folder)) == count
    assert "hpk restore" in read_notices(folder)["etcd-backup"]
