"""The files that show a container its limits, who pays for files in memory, and an image's VOLUME folders."""

import math
from dataclasses import replace

import pytest

from hpk.agent.runtime.node import memory
from hpk.agent.runtime.node.cgroups import UNIFIED, CgroupFiles, hierarchies
from hpk.agent.runtime.node.memory import Meter
from hpk.agent.runtime.node.memory_files import MemoryFolder, writer_of
from hpk.agent.runtime.volumes import declared_volumes
from hpk.model.plan import Container, Mount, Security, Share
from tests.unit.pods import IMAGE

MIB = 1 << 20
PLAIN = Container("main", "main", "Never", "image", IMAGE)
LIMITED = replace(PLAIN, memory_limit=400 * MIB, cpu_limit=1500, cpu_request=1000)


def test_only_hierarchies_that_hold_limits_are_shown():
    assert hierarchies("0::/system.slice/slurmstepd.scope/job_7\n") == [UNIFIED]
    assert hierarchies("5:pids:/\n4:memory:/a:b\n2:cpu,cpuacct:/\n1:name=systemd:/\n0::/\n") == [
        "memory",
        "cpu,cpuacct",
    ]


@pytest.mark.parametrize(
    ("container", "share", "memory", "quota"),
    [
        (LIMITED, Share(4000, 900 * MIB), 400 * MIB, 150000),
        (PLAIN, Share(4000, 900 * MIB), 900 * MIB, 400000),
        (PLAIN, Share(), 0, 0),
    ],
)
def test_both_versions_show_the_limit_or_else_the_share(tmp_path, container, share, memory, quota):
    for name, names in ("one", ["memory", "cpu,cpuacct"]), ("two", [UNIFIED]):
        CgroupFiles(tmp_path / name, names).show_limits(container, share)
    assert (tmp_path / "two/memory.max").read_text() == f"{memory or 'max'}\n"
    assert (tmp_path / "two/cpu.max").read_text() == f"{quota or 'max'} 100000\n"
    assert (tmp_path / "one/cpu/cpu.cfs_quota_us").read_text() == f"{quota or -1}\n"
    limit = int((tmp_path / "one/memory/memory.limit_in_bytes").read_text())
    assert limit == memory if memory else limit > 1 << 62


def test_a_reader_that_keeps_a_file_open_sees_changes(tmp_path):
    files = CgroupFiles(tmp_path, [UNIFIED])
    files.show_limits(LIMITED, Share())
    files.show_usage(1.5, 123_456_789)
    with (tmp_path / "memory.current").open() as current:
        files.show_usage(2, 99)
        assert current.read() == "99\n"
    assert (tmp_path / "memory.peak").read_text() == "123456789\n"
    assert (tmp_path / "cpu.stat").read_text().startswith("usage_usec 2000000\n")


def test_files_in_memory_count_until_removed_and_not_for_the_next_run(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_EXACT_CPU_BUDGET", math.inf)  # Else a count that comes soon after another is put off.
    folder, first, second = MemoryFolder(tmp_path), Meter(tuple, MIB, 0), Meter(tuple, MIB, 0)
    folder.add(first)
    for size, over in (2 * MIB, True), (MIB // 2, False), (3 * MIB, True):
        (tmp_path / "file").write_bytes(b"x" * size)
        folder.settle()
        assert first.is_over(new_processes=True) == over
    folder.remove(first)
    folder.add(second)
    folder.settle()
    assert second.usage()[1] == 0


@pytest.mark.parametrize(
    ("one", "other", "charged"),
    [
        ((0.1, MIB), (0, 0), ["one"]),
        ((0, MIB), (0, 80), ["one"]),  # The other has only logged a line.
        ((0.1, MIB), (0.1, 0), []),  # The other may have filled the folder, while this one wrote to a disk.
        ((0.1, 0), (0, 0), []),  # A process that has ended since may have filled it.
    ],
)
def test_a_shared_folder_is_charged_only_on_evidence(one, other, charged):
    assert writer_of(MIB, {"one": (0, 0), "other": (0, 0)}, {"one": one, "other": other}) == charged


def test_a_peak_is_judged_by_the_highest_limit_that_the_run_had():
    lowered, once_free = Meter(tuple, 100 * MIB, 0), Meter(tuple, None, 0)
    for meter in lowered, once_free:
        meter.set_limit(10 * MIB)
    assert (lowered.excess(90 * MIB), lowered.excess(101 * MIB), once_free.excess(1 << 40)) == (0, MIB, 0)


def test_declared_volumes_follow_links_and_yield_to_the_pods_own(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "link").symlink_to("/run")
    image = replace(IMAGE, volumes=("/link/app", "data/", "/claim/inner", "/", "/../../out"))
    container = replace(PLAIN, image=image, mounts=(Mount("v", "/claim"),))
    assert declared_volumes(container, tmp_path) == []
    binds = declared_volumes(replace(container, security=Security(read_only_root=True)), tmp_path)
    assert {bind.target: bind.source for bind in binds} == {
        f"/{each}": str(tmp_path / each) for each in ("run/app", "data", "out")
    }
