"""A user's bash on a terminal."""

import contextlib
import os
import pty
import re
import select
import termios
from collections.abc import Iterator, Mapping

from tests.harness.lab import Lab, Word

PROMPT = r"\[status (\d+)\] $"
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z]")


class Terminal:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._received = b""

    @property
    def text(self) -> str:
        """What has appeared since the last keys."""
        return re.sub(r"\r+\n?", "\n", _ESCAPES.sub("", self._received.decode(errors="replace")))

    def type(self, keys: str) -> None:
        self._received = b""
        os.write(self._descriptor, keys.encode())

    def until(self, pattern: str, silence: float = 300) -> re.Match[str]:
        while not (match := re.search(pattern, self.text)):
            assert select.select([self._descriptor], [], [], silence)[0], f"no {pattern!r} came after:\n{self.text}"
            self._received += os.read(self._descriptor, 65536)
        return match

    def status(self) -> int:
        """Waits for the prompt."""
        return int(self.until(PROMPT)[1])


@contextlib.contextmanager
def login(lab: Lab, env: Mapping[str, Word] = {}) -> Iterator[Terminal]:
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (50, 200))
    variables = {"TERM": "xterm", "PS1": "[status $?] ", **env}
    shell = "bash", "--norc", "--noediting"  # lab/lab, as the leader of a new session, has taken the terminal for it.
    # The terminal closes first, which hangs up on what still runs there.
    with lab.spawn(*shell, env=variables, stdin=theirs, stdout=theirs, stderr=theirs), open(ours, "rb", 0):
        os.close(theirs)
        terminal = Terminal(ours)
        terminal.status()
        yield terminal
