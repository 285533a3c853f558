import contextlib
import errno
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.core.codecs import logs
from hpk.core.codecs.logs import END, STDOUT, LogEntry, View
from hpk.state.layout import PodFolder
from hpk.state.logs import LogFiles, LogReader, LogWriter, find_tail

FUTURE = 9 * 10**18  # entries that never grow old

pieces = st.lists(st.lists(st.sampled_from([b"\n", b"a", b"\r", b"\0\xff", b"x" * 150]), min_size=1).map(b"".join))


@pytest.fixture
def files(tmp_path: Path) -> LogFiles:
    return LogFiles(PodFolder(tmp_path), "main", 0, kept=5)


def out(*data: bytes, when: int = FUTURE) -> list[LogEntry]:
    return [LogEntry(STDOUT, when, piece) for piece in data]


def read(reader: LogReader, view: View | None = None, *, last_try: bool = False) -> bytes:
    view, text = view or View(), b""
    while entries := reader.read(last_try=last_try):
        text += view.render(entries)
    return text


def opened(files: LogFiles, number: int = 0) -> contextlib.closing[LogReader]:
    return contextlib.closing(LogReader(files, number, patience=600))


@given(pieces, st.integers(0, 12))
def test_output_and_its_tail_come_back_exactly_across_rotation(written: list[bytes], tail: int) -> None:
    with tempfile.TemporaryDirectory() as root:
        files = LogFiles(PodFolder(Path(root)), "main", 0, kept=10_000)
        writer = LogWriter(files, 300)
        for piece in written:
            writer.write(out(piece))
        writer.write([LogEntry(END, FUTURE)])
        assert files.ended() and all(files.path(number).stat().st_size <= 300 for number in files.numbers())
        whole = b"".join(written)
        with opened(files) as reader:
            assert read(reader) == whole and reader.ended
        lines = [line + b"\n" for line in whole.split(b"\n")]
        lines = [*lines[:-1], lines[-1][:-1]] if lines[-1] != b"\n" else lines[:-1]
        number, skip = find_tail(files, tail)
        with opened(files, number) as reader:
            assert read(reader, View(skip=skip)) == b"".join(lines[max(len(lines) - tail, 0) :])


@given(pieces, st.binary(max_size=60))
def test_decoding_stops_at_a_cut_or_at_junk(written: list[bytes], junk: bytes) -> None:
    wire = b"".join(map(logs.encode, out(*written)))
    assert logs.decode(wire + junk) == (out(*written), len(wire))
    assert logs.decode(wire[:-1])[0] == out(*written[:-1])


@given(pieces)
def test_lines_are_held_back_but_never_lost(written: list[bytes]) -> None:
    lines = logs.Lines()
    ready = [lines.feed(piece) for piece in written]
    assert all(text.endswith(b"\n") or len(text) >= logs.LONG_LINE for text in ready if text)
    assert b"".join(ready) + lines.feed(b"") == b"".join(written)


def test_a_line_has_one_timestamp_however_it_was_cut() -> None:
    entries = [LogEntry(STDOUT, 10**9 + 5, b"a\n\nb"), LogEntry(STDOUT, 2 * 10**9, b"c\nd")]
    first, second = b"1970-01-01T00:00:01.000000005Z ", b"1970-01-01T00:00:02.000000000Z "
    assert View(timestamps=True).render(entries) == first + b"a\n" + first + b"\n" + first + b"bc\n" + second + b"d"
    assert View(since=2 * 10**9, limit=2).render(entries) == b"c\n"


def test_old_files_go_and_a_follower_that_fell_behind_goes_on(files: LogFiles) -> None:
    files.kept = 2
    writer = LogWriter(files, 100)
    writer.write(out(b"0" * 19 + b"\n"))
    with opened(files) as follower:
        assert read(follower) == b"0" * 19 + b"\n"
        writer.write(out(*(b"%d" % digit * 19 + b"\n" for digit in range(1, 6))))
        assert files.numbers() == [4, 5]
        assert read(follower) == b"4" * 19 + b"\n" + b"5" * 19 + b"\n"


def test_a_reader_waits_for_bytes_and_files_that_come_late(files: LogFiles) -> None:
    LogWriter(files, 200).write([*out(b"a" * 30 + b"\n", b"b" * 30 + b"\n", b"c" * 30 + b"\n"), LogEntry(END, FUTURE)])
    first, second = files.path(0).read_bytes(), files.path(1).read_bytes()
    files.path(0).write_bytes(first[:50] + bytes(10) + first[60:])  # the length has arrived, but not this page
    with opened(files) as reader:
        assert read(reader) == b""
        files.path(0).write_bytes(first[:80])
        assert read(reader) == b"a" * 30 + b"\n"
        files.path(0).write_bytes(first)
        files.path(1).unlink()
        assert read(reader) == b"b" * 30 + b"\n" and not reader.ended
        files.path(1).write_bytes(second)
        assert read(reader) == b"c" * 30 + b"\n" and reader.ended


def test_a_first_file_that_comes_after_the_second_is_not_taken_for_rotated(files: LogFiles) -> None:
    LogWriter(files, 100).write(out(b"a" * 19 + b"\n", b"b" * 19 + b"\n"))
    first = files.path(0).read_bytes()
    files.path(0).unlink()
    with opened(files) as reader:
        assert read(reader) == b""
        files.path(0).write_bytes(first)
        assert read(reader) == b"a" * 19 + b"\n" + b"b" * 19 + b"\n"


@pytest.mark.parametrize(("when", "last_try"), [(FUTURE, True), (1, False)])
def test_lasting_damage_costs_only_its_own_entry_and_is_named(files: LogFiles, when: int, last_try: bool) -> None:
    LogWriter(files, 200).write(out(b"one\n", b"two\n", b"three\n", b"four\n", b"five\n", when=when))
    files.path(0).write_bytes(files.path(0).read_bytes().replace(b"two", b"TWO")[:-5])
    gap = f"[hpk: output is missing here: {files.path(0)} is damaged]\n".encode()
    with opened(files) as reader:
        assert read(reader, last_try=last_try) == b"one\n" + gap + b"three\n" + gap + b"four\nfive\n"


def test_what_a_full_disk_refuses_is_written_later(files: LogFiles) -> None:
    writer = LogWriter(files, 100)
    writer.write(out(b"a" * 19 + b"\n"))
    files.path(1).symlink_to("/dev/full")
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        writer.write(out(b"b" * 19 + b"\n", b"c" * 19 + b"\n"))
    files.path(1).unlink()
    writer.write([])
    with opened(files) as reader:
        assert read(reader) == b"".join(letter * 19 + b"\n" for letter in (b"a", b"b", b"c"))
