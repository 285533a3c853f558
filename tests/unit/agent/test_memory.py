"""Which mapped files are a container's memory, and which runs the kernel's kills belong to."""

import os
import tempfile
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.agent.runtime.node import memory
from hpk.agent.runtime.node.memory import KernelKills, Meter, Storage
from tests.unit.agent.test_processes import MIB, holding

TOUCH = "os.ftruncate(fd, 60 << 20); data = mmap.mmap(fd, 0); data[::4096] = b'x' * (60 << 8)"


@pytest.mark.parametrize(
    ("mounts", "over"),
    [
        ({}, True),
        ({"HERE": False}, False),
        ({"/dev/shm": False, "HERE/": True}, True),
        ({"/dev/shm": False, "HERE2": True}, False),
        ({"LINK": False}, False),
    ],
    ids=["shm", "disk emptyDir", "memory emptyDir", "beside a memory emptyDir", "mounted through a link"],
)
def test_a_file_on_a_tmpfs_counts_only_where_the_pod_asked_for_memory(mounts, over, tmp_path):
    with tempfile.TemporaryDirectory(" a b", dir="/dev/shm") as here:
        (link := tmp_path / "link").symlink_to(here)
        storage = Storage({path.replace("HERE", here).replace("LINK", str(link)): mounts[path] for path in mounts})
        with holding(f"fd = os.open('{here}/file', os.O_RDWR | os.O_CREAT); {TOUCH}") as pids:
            meter = Meter(lambda: pids, 48 * MIB, 0, storage)
            assert (meter.is_over(new_processes=True), meter.usage()[1] > 48 * MIB) == (over, over)


def test_a_memfd_counts():
    with holding(f"import ctypes; fd = ctypes.CDLL(None).memfd_create(b'', 0); {TOUCH}") as pids:
        assert Meter(lambda: pids, 48 * MIB, 0).is_over(new_processes=True)


def make(path, size):
    path.parent.mkdir(exist_ok=True)
    path.touch()
    os.truncate(path, size * MIB)


def test_a_peak_is_not_blamed_on_a_container_whose_files_could_explain_it(tmp_path):
    make(tmp_path / "bin/program", 100)
    os.link(tmp_path / "bin/program", tmp_path / "bin/alias")
    (tmp_path / "outside").symlink_to("/")
    for source in (tmp_path, tmp_path / "bin/program"):
        meter = Meter(tuple, 32 * MIB, 0, Storage({}, [source]))
        assert [meter.peaked_over(peak * MIB) for peak in (110, 132, 140)] == [False, False, True]


def test_a_peak_is_not_judged_without_knowing_the_files(tmp_path, monkeypatch):
    assert not Meter(tuple, MIB, 0, Storage({}, None)).peaked_over(1 << 40)
    meter = Meter(tuple, MIB, 0, Storage({}, [tmp_path]))
    make(tmp_path / "a/marker", 0)
    assert meter.peaked_over(1 << 40)
    with monkeypatch.context() as patch:
        patch.setattr(memory, "_MOST_FILES", 2)
        assert not meter.peaked_over(1 << 40)
    time.sleep(0.1)
    (tmp_path / "a/marker").unlink()
    assert not meter.peaked_over(1 << 40)


def test_a_kill_belongs_to_one_run_of_its_time():
    count = 3
    kills = KernelKills(lambda: count)
    first = kills.mark
    assert not kills.settle(first, failed=True, suspect=True)
    count += 1
    assert [kills.settle(first, failed=True, suspect=True) for _ in range(2)] == [True, False]
    assert kills.unexplained() == 3
    second = kills.mark
    count += 1
    assert not kills.settle(second, failed=False, suspect=False)
    assert not kills.settle(kills.mark, failed=True, suspect=True)
    assert kills.unexplained() == 4


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from([0, 1, 137]))))
def test_only_kills_in_runs_that_succeed_stay_unexplained(runs):
    count = 0
    kills = KernelKills(lambda: count)
    for killed, code in runs:
        mark = kills.mark
        count += killed
        assert kills.settle(mark, failed=code != 0, suspect=code == 137) == (killed > 0 and code == 137)
    assert kills.unexplained() == sum(killed for killed, code in runs if not code)
