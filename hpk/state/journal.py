"""The file of the usage journal: a JSON record on each line. Only the kubelet writes it. Every function blocks."""

import contextlib
import os
from collections.abc import Collection, Iterable

from hpk.base import records
from hpk.core.usage.journal import Journal, Line
from hpk.state.files import write_atomically
from hpk.state.layout import ClusterFolder

SLACK = 1 << 20  # bytes that may be appended before the file is compacted


def read_journal(folder: ClusterFolder) -> Journal:
    """A line that a crash or a full disk has cut short is passed over."""
    journal = Journal()
    with contextlib.suppress(FileNotFoundError), folder.journal.open("rb") as file:
        for text in file:
            with contextlib.suppress(records.BadRecordError):
                journal.add(records.loads(Line, text))
    return journal


class JournalWriter:
    def __init__(self, folder: ClusterFolder) -> None:
        self._folder = folder
        self._compact_size = 0

    def append(self, lines: Iterable[Line], running: Collection[tuple[str, float]]) -> None:
        """`running` has the keys of the stays that will get further entries. Raises OSError."""
        self._folder.slurm.mkdir(mode=0o700, exist_ok=True)
        with open(os.open(self._folder.journal, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as file:
            file.write(_text(lines))
            size = file.tell()
        if size > self._compact_size + SLACK:
            journal = read_journal(self._folder)
            journal.fold(running)
            text = _text(journal.lines())
            write_atomically(self._folder.journal, text, durable=True)
            self._compact_size = len(text)


def _text(lines: Iterable[Line]) -> bytes:
    """The line break comes first, so that a line which was cut short spoils no other."""
    return b"".join(b"\n" + records.dumps({name: part for name, part in vars(line).items() if part}) for line in lines)
