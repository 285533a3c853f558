"""Reads what Slurm's programs print. The formats used are the same from 22.05 to 26.05."""

import re
from collections.abc import Callable
from typing import Literal

from hpk.base.frozen import frozen
from hpk.base.units import parse_time
from hpk.slurm.commands import NOT_FOUND, Result

# The free text comes last, so a bar or a line break in it cannot shift a field.
QUEUE_FORMAT = "%i|%T|%C|%M|%L|%N|%r|%k|%o"
HISTORY_FORMAT = "JobIDRaw,State,AllocCPUS,ElapsedRaw,NodeList"
RETRYING = "retrying"  # sbatch says this when it cannot queue the job now, and goes on trying for two minutes

_QUEUE_LINE = re.compile(r"(\d[^|\s]*)\|([A-Z_?]+)\|(\d*)[^|]*\|([^|]*)\|([^|]*)\|([^|]*)\|([^|]*)\|(.*)")
_HISTORY_LINE = re.compile(r"(\d+)\|([A-Z_]+)[^|]*\|(\d+)[^|]*\|(\d+)\|(.*)")
_ACCEPTED = re.compile(r"^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?\s*$", re.MULTILINE)
_OVER = {
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"),
    *("PREEMPTED", "BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY", ""),  # the last for a job that Slurm has forgotten
}
_WAITING = {"PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT", "EXPEDITING"}
_NO_ROOM = re.compile(
    rf"(?:Max|Grp)(?:Submit|Jobs|JobCount)|(?:QOS|Association)JobLimit|{RETRYING}|too many jobs"
    r"|temporarily (?:unavailable|unable|disabled)|nodes are busy|submi\w+ limit (?:reached|exceeded)",
    re.IGNORECASE,
)
_POLICY = "violates accounting/QOS policy"
_NAMED_LIMIT = re.compile(r"error: (?:Assoc|QOS|Max)[A-Z]\w+\s*$", re.MULTILINE)
_NO_ANSWER = re.compile(
    r"timed out|unable to contact|zero bytes|connection (?:refused|reset|fail|clos)|communications? |transport endpoint"
    r"|broken pipe|munge|authentication error|rate limit|standby mode|configuration source|unexpected message"
    r"|message (?:send|receive) failure|missing socket|I/O error writing|no route to host|network is unreachable"
    r"|insane message|try again",
    re.IGNORECASE,
)


@frozen
class Row:
    """One of the user's jobs."""

    id: str
    state: str
    key: str = ""  # the pod's UID or the pool's key; empty for a job that is not this cluster's
    cpus: int = 0
    elapsed: int = 0
    left: int | None = None  # seconds to the time limit
    nodes: str = ""
    reason: str = ""

    @property
    def over(self) -> bool:
        return self.state in _OVER

    @property
    def waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def summary(self) -> str:
        """The state, with the nodes or the reason for waiting, as squeue shows them to people."""
        return f"{self.state} {self.nodes or f'({self.reason or None})'}"


@frozen
class Reply:
    """What came of a submission. After `doubt` the job may or may not exist; after `full` it is worth trying later."""

    kind: Literal["accepted", "doubt", "full", "refused"]
    text: str  # the job's id, or Slurm's message


@frozen
class Unreachable:
    message: str


def read_submission(result: Result) -> Reply:
    if ids := _ACCEPTED.findall(result.out):
        return Reply("accepted", ids[-1])
    if _NO_ROOM.search(result.err) or (_POLICY in result.err and not _NAMED_LIMIT.search(result.err)):
        return Reply("full", result.complaint)
    if result.code in (None, 0, NOT_FOUND) or not result.err.strip() or _NO_ANSWER.search(result.err):
        return Reply("doubt", "sbatch gave no job id" if result.ok else result.complaint)
    return Reply("refused", result.complaint)


def read_queue(text: str, key_in: Callable[[str], str]) -> list[Row]:
    """`key_in` finds the key in a job's comment and command."""
    rows = []
    for match in filter(None, map(_QUEUE_LINE.fullmatch, text.split("\n"))):
        job, state, cpus, elapsed, left, nodes, reason, rest = match.groups()
        reason = "" if reason == "None" else reason
        rows.append(
            Row(job, state, key_in(rest), int(cpus or 0), _seconds(elapsed) or 0, _seconds(left), nodes, reason)
        )
    return rows


def read_history(text: str) -> list[Row]:
    matches = filter(None, map(_HISTORY_LINE.fullmatch, text.split("\n")))
    return [
        Row(job, state, cpus=int(cpus), elapsed=int(elapsed), nodes="" if nodes == "None assigned" else nodes)
        for job, state, cpus, elapsed, nodes in (match.groups() for match in matches)
    ]


def _seconds(text: str) -> int | None:
    if text == "UNLIMITED":
        return None
    try:
        return parse_time(text) or 0
    except ValueError:  # NOT_SET, or INVALID, which is also what time past the limit shows as
        return 0 if text == "INVALID" else None
