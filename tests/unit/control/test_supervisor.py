"""A real supervisor with stand-ins for components, and the ownership of a state folder."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest

from hpk.base.errors import HpkError
from hpk.base.python import module_command
from hpk.controlplane import lease as owner
from hpk.controlplane.folder import create, settle_etcd
from hpk.controlplane.lease import Lease, OwnedError, StopRequest, take
from hpk.controlplane.supervisor import Component, SupervisorConfig
from hpk.state.files import write_record
from hpk.state.layout import ClusterFolder
from tests.harness.waiting import eventually


@pytest.fixture
def folder(tmp_path: Path) -> ClusterFolder:
    folder = ClusterFolder(tmp_path / "cluster")
    create(folder)
    return folder


@contextlib.contextmanager
def supervised(folder: ClusterFolder, **changes: Any) -> Iterator[tuple[Lease, subprocess.Popen[bytes]]]:
    lease, sockets = take(folder, StopRequest()), folder.root.parent / "sockets"
    sockets.mkdir()
    components = tuple(Component(name, ("/bin/sleep", "600"), grace=0) for name in ("etcd", "kubelet"))
    drain = Component("kubelet", ("/bin/touch", str(folder.root / "drained")), grace=60)
    config = SupervisorConfig(components, str(sockets), drain, ("/bin/echo", "1e12"), renew_at=1e12)
    write_record(lease.files.supervisor_config, dataclasses.replace(config, **changes))
    with subprocess.Popen(module_command("hpk.controlplane.supervisor", folder.root, lease.number)) as process:
        try:
            yield lease, process
        finally:
            process.kill()


def pid(lease: Lease, name: str) -> int:
    return eventually(lambda: (record := lease.owner()) and record.components[name].pid)


def state(process: int) -> str:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process}/stat").read_text().split()[2]
    return "Z"


def elsewhere(lease: Lease) -> None:
    lease.record(dataclasses.replace(owner.this_process(), host="another"))


def test_it_restarts_what_dies_and_drains_at_the_deadline(folder: ClusterFolder) -> None:
    with supervised(folder) as (lease, process):
        first = pid(lease, "kubelet")
        os.kill(first, signal.SIGKILL)
        eventually(lambda: pid(lease, "kubelet") != first)
        lease.set_stop_request(StopRequest(deadline=time.time()))
        process.send_signal(signal.SIGUSR1)
        assert process.wait(60) == 0
    record = lease.owner()
    assert record and record.ended == "drain" and "lifetime" in record.reason
    assert (folder.root / "drained").exists()
    assert not lease.alive()


def test_a_failed_drain_is_not_recorded_as_one(folder: ClusterFolder) -> None:
    with supervised(folder, drain=Component("kubelet", ("/bin/false",), grace=60)) as (lease, process):
        lease.set_stop_request(StopRequest(stop="drain"))
        process.wait(60)
    record = lease.owner()
    assert record and record.ended == "keep"


def test_renewal_restarts_all_but_etcd(folder: ClusterFolder) -> None:
    gate = folder.root / "gate"  # renewal goes on being due until this exists
    renew = ("/bin/sh", "-c", 'test -e "$0" && echo 1e12 || echo 0', str(gate))
    with supervised(folder, renew=renew, renew_at=0) as (lease, _):
        etcd, kubelet = pid(lease, "etcd"), pid(lease, "kubelet")
        eventually(lambda: pid(lease, "kubelet") != kubelet)
        gate.touch()
        assert pid(lease, "etcd") == etcd


def test_a_replaced_supervisor_kills_its_components(folder: ClusterFolder) -> None:
    with supervised(folder) as (lease, process):
        etcd = pid(lease, "etcd")
        lease.files.root.rename(lease.files.root.with_name("replaced"))
        assert process.wait(60) == 1
        eventually(lambda: state(etcd) == "Z")


def test_a_supervisor_that_is_cut_off_freezes_its_components(folder: ClusterFolder) -> None:
    with supervised(folder) as (lease, _):
        etcd, hanging = pid(lease, "etcd"), lease.files.root / "hanging"
        os.mkfifo(hanging)  # opening it blocks, as a lost file server does
        hanging.rename(lease.files.root / "heartbeat")
        eventually(lambda: state(etcd) == "T")
        with open(os.open(lease.files.root / "heartbeat", os.O_RDWR), "rb"):
            eventually(lambda: state(etcd) == "S")


def test_a_temporary_cluster_removes_itself_without_its_parent(folder: ClusterFolder) -> None:
    with supervised(folder, parent=os.getppid()) as (_, process):
        process.wait(60)
    assert not folder.root.exists()


def test_of_many_claimants_one_wins(folder: ClusterFolder) -> None:
    def attempt(_: int) -> Lease | None:
        with contextlib.suppress(OwnedError):
            return take(folder, StopRequest())
        return None

    for _ in range(20):
        with ThreadPoolExecutor(8) as threads:
            (winner,) = filter(None, threads.map(attempt, range(8)))
        winner.release("keep")


def test_an_owner_on_another_host_is_replaced_only_once_it_is_silent(
    folder: ClusterFolder, monkeypatch: pytest.MonkeyPatch
) -> None:
    lease = take(folder, StopRequest())
    elsewhere(lease)
    monkeypatch.setattr(owner, "BEAT", 0.05)
    with lease.beating(), pytest.raises(OwnedError):
        take(folder, StopRequest())
    monkeypatch.setattr(owner, "LEASE_SECONDS", 0.3)
    assert eventually(lambda: not lease.alive(sure=True))
    assert take(folder, StopRequest()).number == lease.number + 1
    with pytest.raises(FileNotFoundError):
        lease.beat()


def test_etcds_files_are_replaced_by_copies_even_across_a_crash(folder: ClusterFolder) -> None:
    folder.etcd.mkdir()
    with (folder.etcd / "db").open("w", buffering=1) as zombie:
        zombie.write("before\n")
        settle_etcd(folder, copy=True)
        zombie.write("after\n")
    folder.etcd.rename(folder.etcd.with_suffix(".new"))
    settle_etcd(folder, copy=False)
    assert (folder.etcd / "db").read_text() == "before\n"


def test_a_newer_format_is_refused(folder: ClusterFolder) -> None:
    folder.format.write_text("99\n")
    with pytest.raises(HpkError, match="newer hpk"):
        create(folder)


def test_a_stop_request_keeps_the_name_and_form_that_released_supervisors_read(folder: ClusterFolder) -> None:
    take(folder, StopRequest()).set_stop_request(StopRequest("keep", 5))
    lease = folder.root / "owners" / "1"
    assert sorted(path.name for path in lease.iterdir()) == ["heartbeat", "orders", "owner.json"]
    assert (lease / "orders").read_bytes() == b'{"stop":"keep","deadline":5}'.ljust(2048)
