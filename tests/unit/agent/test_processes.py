"""Reaping, pipes and memory, with plain processes."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading

import pytest

from hpk.agent.runtime.node.memory import Meter, Watchdog
from hpk.agent.runtime.processes import Child, Children, HelperError, Stdio, signaller, spawn
from hpk.agent.runtime.users import capabilities
from hpk.model.plan import Security

MIB = 1 << 20


async def start(script, *, tty=False):
    stdio = Stdio(stdin=True)
    if tty:
        stdio.open_terminal()
    pid = spawn(["sh", "-c", script], stdio.theirs, {"PATH": os.defpath})
    stdio.handed_over()
    child = Child(stdio, Children().watch(pid), signaller(pid))
    await child.connect()
    return child


async def test_input_waits_for_room_and_is_dropped_once_the_process_has_gone():
    child = await start("head -c 1000000 | wc -c; exit 3")
    await child.write(bytes(5_000_000))
    assert (await child.stdout.read(), await child.wait(), await child.wait()) == (b"1000000\n", 3, 3)
    await child.write(b"more")
    child.signal(signal.SIGKILL)


async def test_a_terminal_keeps_its_last_output():
    child = await start("read word; stty size; kill -TERM $$", tty=True)
    child.resize(31, 97)
    await child.write(b"go\n")
    assert await child.wait() == 143
    assert (await child.stdout.read(), child.stderr) == (b"go\r\n31 97\r\n", None)


async def test_other_code_keeps_its_childrens_exit_codes():
    children = Children()
    others = [await asyncio.create_subprocess_exec("sh", "-c", f"exit {code}") for code in range(1, 6)]
    with pytest.raises(HelperError, match="sh: it broke"):
        await children.run(["sh", "-c", "echo it broke >&2; exit 1"])
    assert [await process.wait() for process in others] == [1, 2, 3, 4, 5]


@contextlib.contextmanager
def holding(code):
    """The pids of a Python process that has run `code`, and of its forks."""
    source = f"import mmap, os, sys\npids = [os.getpid()]\n{code}\nprint(*pids, flush=True)\nsys.stdin.read()"
    with subprocess.Popen([sys.executable, "-Sc", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield list(map(int, process.stdout.readline().split()))


FORKS = "for _ in range(3):\n if not (pid := os.fork()): sys.stdin.read(); os._exit(0)\n pids.append(pid)"


@pytest.mark.parametrize(
    ("code", "over"),
    [
        ("data = b'x' * (60 << 20)", True),
        ("data = mmap.mmap(-1, 60 << 20); data[::4096] = b'x' * (60 << 8)", True),
        ("data = mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE)", False),
        (f"data = b'x' * (20 << 20)\n{FORKS}", False),
        ("f = open(FILE, 'w+b'); f.truncate(60 << 20); data = mmap.mmap(f.fileno(), 0); data[::4096]", False),
    ],
    ids=["touched", "shared", "reserved", "forked", "mapped file"],
)
def test_only_memory_that_cannot_be_reclaimed_counts(code, over, tmp_path):
    with holding(code.replace("FILE", repr(str(tmp_path / "file")))) as pids:
        assert Meter(lambda: pids, 48 * MIB, 0).is_over(new_processes=True) == over


def test_the_watchdog_reports_a_process_over_its_limit():
    caught = threading.Event()
    with holding("data = b'x' * (60 << 20)") as pids:
        Watchdog().watch(Meter(lambda: pids, 48 * MIB, 0), caught.set)
        assert caught.wait(60)


def test_a_peak_counts_only_beyond_what_files_could_explain():
    meter = Meter(tuple, 64 * MIB, 10 * MIB)
    assert [meter.peaked_over(peak * MIB) for peak in (70, 80)] == [False, True]
    assert not Meter(tuple, None, 0).peaked_over(1 << 40)


def test_capabilities():
    assert {"CHOWN", "NET_RAW"} <= capabilities(Security()) and "SYS_ADMIN" not in capabilities(Security())
    assert capabilities(Security(add_capabilities=("KILL", "NONSENSE"), drop_capabilities=("ALL",))) == {"KILL"}
    everything = capabilities(Security(add_capabilities=("ALL",), drop_capabilities=("KILL",)))
    assert "SYS_ADMIN" in everything and "KILL" not in everything
