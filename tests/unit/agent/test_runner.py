"""The runner's script and process, with no Slurm and no kubelet: orders and reports go through the state folder."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import pytest

from hpk.agent.runner.processes import find_pods, last_arguments
from hpk.base.python import PACKAGE, python_command
from hpk.model.runner import Ending, Order, Orders, RunnerReport
from hpk.state.files import read_record, write_record
from hpk.state.layout import ClusterFolder, RunnerFolder
from tests.harness.waiting import eventually

POD = """
cd "${0%/*}"; trap 'echo 143 >exit; exit' TERM
(set -C; echo -n "$HPK_JOB_ID" >claim) || exit 75
until [[ -e go ]]; do sleep 0.05; done; echo 0 >exit
"""


class Node:
    def __init__(self, root: Path) -> None:
        self.folder = RunnerFolder(ClusterFolder(root), "pool.p.00000000", "n1")
        self.folder.root.mkdir(parents=True)
        self.orders: dict[str, Order] = {}

    @contextlib.contextmanager
    def running(self, patience: float = 0) -> Iterator[subprocess.Popen[bytes]]:
        pool = self.folder.pool
        head = f"cluster={pool.cluster.root} pool={pool.root} patience={patience}\n"
        head += f"runner=({shlex.join(python_command('hpk.agent.runner.main'))})\n"
        pool.script.write_text(head + (PACKAGE / "templates/runners.sh").read_text())
        variables = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1", "SLURMD_NODENAME": "n1", "PATH": os.defpath}
        with subprocess.Popen(["bash", pool.script], env=variables) as script:
            try:
                yield script
            finally:
                script.terminate()

    def order(self, key: str, script: str = POD, **fields) -> None:
        pod = self.folder.cluster.pod(key)
        if not pod.root.exists():
            pod.root.mkdir(parents=True)
            pod.script.write_text(script)
        fields = {"command": ("bash", str(pod.script)), "variables": {"HPK_JOB_ID": f"7.p{key}"}} | fields
        self.orders[key] = Order(key, f"t-{key}", **fields)
        write_record(self.folder.orders, Orders(time.time_ns(), tuple(self.orders.values())))

    def began(self, key: str) -> None:
        eventually(self.folder.cluster.pod(key).lock.exists)

    def report(self) -> RunnerReport:
        return read_record(self.folder.report, RunnerReport) or RunnerReport(0)

    def ending(self, key: str) -> Ending:
        def found() -> Ending | None:
            return next((ending for ending in self.report().ended if ending.ticket == f"t-{key}"), None)

        return eventually(found)

    def runners(self) -> set[int]:
        return {pid for pid, last in last_arguments() if last == str(self.folder.root)}


@pytest.fixture
def node(tmp_path: Path) -> Node:
    return Node(tmp_path)


def test_each_way_in_which_a_launch_can_end_is_told(node):
    with node.running():
        node.order("stopped")
        node.order("refused", "echo not here; exit 1", step=True)
        node.order("missing", command=("/nowhere",))
        node.order("forgotten", command=())
        node.order("withheld", signal=signal.SIGTERM)
        node.order("no-forker", "echo 0 >${0%/*}/exit", forker="/dev/null")
        node.began("stopped")
        node.order("stopped", command=(), signal=signal.SIGTERM)
        assert node.ending("stopped") == Ending("t-stopped", "7.pstopped", exited=True)
        assert node.ending("refused") == Ending("t-refused", output="not here\n")
        assert "could not be started" in node.ending("missing").setback
        assert node.ending("forgotten").setback and not node.ending("withheld").holder
        assert node.ending("no-forker").exited


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_pods_outlive_their_runner_and_end_with_the_job(node, number):
    with node.running() as script:
        for key in "ab":
            node.order(key)
            node.began(key)
        (first,) = node.runners()
        last = eventually(lambda: len((report := node.report()).taken) == 2 and report).sequence
        os.kill(first, number)
        eventually(lambda: not Path(f"/proc/{first}").exists())
        eventually(lambda: node.report().sequence > last)
        node.order("c", "echo 0 >${0%/*}/exit")
        assert node.ending("c").exited and not any(node.folder.cluster.pod(key).exit.exists() for key in "ab")
        (node.folder.cluster.pod("a").root / "go").touch()
        assert node.ending("a") == Ending("t-a", "7.pa", exited=True)
        script.terminate()
        assert script.wait(60) == 143 and node.folder.cluster.pod("b").exit.read_text() == "143\n"
    assert not find_pods(node.folder.cluster)


def test_a_pool_ends_only_once_every_runner_is_idle(node):
    other = RunnerFolder(node.folder.cluster, node.folder.pool.uid, "n2")
    other.root.mkdir()
    write_record(other.report, RunnerReport(1, ("busy",)))
    with node.running(patience=0.01) as script:
        eventually(lambda: node.report().idle)
        node.order("a")
        node.began("a")
        write_record(other.report, RunnerReport(2, idle=True))
        with pytest.raises(subprocess.TimeoutExpired):
            script.wait(1.2)
        (node.folder.cluster.pod("a").root / "go").touch()
        assert script.wait(60) == 0


def test_a_later_runner_starts_nothing_from_the_orders_that_it_finds(node):
    write_record(node.folder.report, RunnerReport(1))
    node.order("stale")
    with node.running():
        assert node.ending("stale").setback and not node.folder.cluster.pod("stale").lock.exists()


def test_a_runner_lets_go_of_a_folder_that_is_being_removed(node):
    with node.running() as script:
        eventually(node.folder.report.exists)
        node.folder.output.rename(node.folder.root / ".nfs0001")  # what NFS makes of an open file's removal
        assert script.wait(60) == 0
