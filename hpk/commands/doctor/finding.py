"""One line of the report of `hpk doctor`."""

from typing import Literal

from hpk.base.errors import HpkError
from hpk.base.frozen import frozen


@frozen
class Finding:
    topic: str
    level: Literal["ok", "limit", "fault"]  # with a limit pods run, but lose something
    text: str
    advice: str = ""
    output: str = ""  # of the user's own commands, which may hold secrets, so that only the user sees it


class FaultError(HpkError):
    """A fault that leaves nothing more to check."""

    def __init__(self, topic: str, text: str, advice: str, output: str = "") -> None:
        super().__init__(text)
        self.finding = Finding(topic, "fault", text, advice, output)
