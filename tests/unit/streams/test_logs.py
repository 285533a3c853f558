import asyncio
import shutil
import time
from dataclasses import replace

import pytest

from hpk.agent import output
from hpk.model.cause import Cause
from tests.unit.streams.rig import Rig, until

LOGS = "/containerLogs/ns/p/main"


def numbers(first: int, last: int) -> bytes:
    return b"".join(b"%d\n" % number for number in range(first, last + 1))


async def run(rig: Rig, script: str, **options: object) -> None:
    await rig.container(script, **options)
    await rig.console.drained()
    rig.report_finished(time.time())


async def test_long_lines_binary_output_and_a_missing_newline_come_back_exactly(rig: Rig) -> None:
    await run(rig, r"head -c 300000 /dev/zero; printf '\n\377\r\n@x end'")
    assert await rig.get(LOGS) == (200, bytes(300000) + b"\n\xff\r\n@x end")
    assert await rig.get(LOGS + "?tailLines=2&limitBytes=5") == (200, b"\xff\r\n@x")
    assert await rig.get(LOGS + "?sinceTime=2999-01-01T00:00:00Z") == (200, b"")
    assert (await rig.get(LOGS + "?sinceSeconds=3600&timestamps=true"))[1].count(b"Z ") == 3


async def test_stdout_and_stderr_do_not_mix_within_a_line(rig: Rig) -> None:
    await run(rig, "printf half; sleep 0.1; echo error >&2; sleep 0.1; echo ' a line'")
    assert sorted((await rig.get(LOGS))[1].splitlines()) == [b"error", b"half a line"]


async def test_a_child_in_the_background_does_not_hold_the_run_open(rig: Rig) -> None:
    await run(rig, "exec 3<&0; cat <&3 & echo done", stdin=True)
    assert rig.console.tail() == "done\n"


@pytest.mark.parametrize("linked", [True, False])
async def test_a_follower_crosses_rotations_and_ends_with_the_run(rig: Rig, linked: bool) -> None:
    if not linked:
        rig.agent.cancel()
    process = await rig.container("while read first last; do seq $first $last; done", log_size=4096, stdin=True)
    async with rig.session.get(LOGS + "?follow=true", ssl=rig.tls()) as response:
        for first in range(0, 8000, 1000):
            await process.write(b"%d %d\n" % (first, first + 999))
            expected = numbers(first, first + 999)
            assert await response.content.readexactly(len(expected)) == expected
        process.close_stdin()
        assert await response.read() == b""
    assert len(list(rig.known.folder.logs.iterdir())) == 5


async def test_a_finished_run_whose_file_is_late_is_waited_for(rig: Rig) -> None:
    await run(rig, "seq 3")
    path = rig.known.folder.logs / "main.0.0.log"
    content = path.read_bytes()
    path.unlink()
    requests = asyncio.gather(rig.get(LOGS), rig.get(LOGS + "?tailLines=1"))
    assert not (await asyncio.wait([requests], timeout=0.3))[0]
    path.write_bytes(content)
    assert await requests == [(200, numbers(1, 3)), (200, b"3\n")]


async def test_nobody_waits_for_the_end_marker_of_an_agent_that_died(rig: Rig) -> None:
    await rig.container("echo last words; exec sleep 600")
    async with rig.session.get(LOGS + "?follow=true", ssl=rig.tls()) as response:
        assert await response.content.readline() == b"last words\n"
        rig.known.over = True
        assert await response.read() == b""
    assert await rig.get(LOGS) == (200, b"last words\n")


async def test_collected_logs_are_said_to_be_gone(rig: Rig) -> None:
    await run(rig, "seq 3")
    shutil.rmtree(rig.known.folder.root)
    assert await rig.get(LOGS + "?follow=true") == (200, b"[hpk: this log is not in the state folder]\n")


async def test_a_log_that_lacks_its_end_says_so(rig: Rig) -> None:
    await run(rig, "seq 3")
    rig.report_finished(1)
    path = rig.known.folder.logs / "main.0.0.log"
    path.write_bytes(path.read_bytes()[:-1])
    assert await rig.get(LOGS) == (200, numbers(1, 3) + b"[hpk: the end of this log is not in the state folder]\n")


async def test_previous_is_the_run_that_the_status_calls_last(rig: Rig) -> None:
    await run(rig, "echo 0")
    assert await rig.get(LOGS + "?previous=true") == (400, b'previous terminated container "main" in pod "p" not found')
    for attempt in (1, 2):
        await run(rig, f"echo {attempt}", attempt=attempt)
    assert [await rig.get(LOGS), await rig.get(LOGS + "?previous=true")] == [(200, b"2\n"), (200, b"1\n")]
    assert sorted(path.name for path in rig.known.folder.logs.iterdir()) == ["main.1.0.log", "main.2.0.log"]
    rig.set_report(replace(rig.known.report.containers[0], waiting=Cause("CrashLoopBackOff")))
    assert await rig.get(LOGS + "?previous=true") == (200, b"2\n")


@pytest.mark.parametrize(
    ("reason", "words"),
    [("PodInitializing", "PodInitializing"), ("ImagePullBackOff", "trying and failing to pull image")],
)
async def test_a_waiting_container_says_why(rig: Rig, reason: str, words: str) -> None:
    rig.known.pod["status"] = {"containerStatuses": [{"name": "main", "state": {"waiting": {"reason": reason}}}]}
    assert await rig.get(LOGS) == (400, f'container "main" in pod "p" is waiting to start: {words}'.encode())


async def test_bad_requests_are_refused(rig: Rig) -> None:
    for query in ("tailLines=-1", "limitBytes=0", "sinceSeconds=x", "sinceTime=noon", f"tailLines={10**30}"):
        assert (await rig.get(f"{LOGS}?{query}"))[0] == 400
    assert await rig.get("/containerLogs/ns/q/main") == (404, b'pod "q" does not exist')
    assert (await rig.get("/containerLogs/ns/p/..%2F..%2Fpki"))[0] == 400


@pytest.mark.parametrize("count", [1000, 500_000])
async def test_a_full_disk_stops_no_container_and_is_named(
    rig: Rig, count: int, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(output, "MAX_BACKLOG", 1 << 20)
    monkeypatch.setattr(output, "RETRY_SECONDS", 0.05)
    path = rig.known.folder.logs / "main.0.0.log"
    path.parent.mkdir()
    path.symlink_to("/dev/full")
    await run(rig, f"seq {count}")
    await until(lambda: rig.warnings)
    assert len(rig.warnings) == 1 and "No space left on device" in rig.warnings[0]
    path.unlink()
    await rig.console.stored()
    kept, _, notice = (await rig.get(LOGS))[1].partition(b"[hpk: ")
    whole = numbers(1, count)
    assert whole.startswith(kept)
    missing = len(whole) - len(kept)
    assert notice == (b"%d bytes of output are missing here: No space left on device]\n" % missing if missing else b"")
    assert bool(missing) == (count > 1000)
