"""Reads what Slurm's programs print. The formats used are the same from 22.05 to 26.05."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import Literal

from hpk.base.frozen import frozen
from hpk.base.units import parse_time
from hpk.slurm.commands import COMPLAINING, NOT_FOUND, Result, plain

# The free text comes last, so a bar or a line break in it cannot shift a field.
QUEUE_FORMAT = "%i|%T|%C|%M|%L|%N|%S|%r|%k|%o"
HISTORY_FORMAT = "JobIDRaw,State,AllocCPUS,ElapsedRaw,NodeList"
# sbatch says this when it cannot queue the job now, and goes on trying for two minutes.
RETRYING = "(?:sleeping and|temporarily disabled,) retrying"

_QUEUE_LINE = re.compile(r"(\d[^|\s]*)\|([A-Z_?]+)\|(\d*)[^|]*\|" + r"([^|]*)\|" * 5 + "(.*)")
_HISTORY_LINE = re.compile(r"(\d+)\|([A-Z_]+)[^|]*\|(\d+)[^|]*\|(\d+)\|(.*)")
_SUBMITTED = re.compile(r"^Submitted batch job ([1-9]\d*)(?: on cluster \S+)?\s*$", re.MULTILINE | re.ASCII)
_NUMBER = re.compile(r"^([1-9]\d{0,9})(?:;\S+)?\s*$", re.MULTILINE | re.ASCII)
_CLUSTER = re.compile(r"^CLUSTER: \S+\n", re.MULTILINE)
_VERDICT = re.compile(r"(?:Batch job submission failed|allocation failure): (.*)")
_OVER = {
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"),
    *("PREEMPTED", "BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY", ""),  # the last for a job that Slurm has forgotten
}
_WAITING = {"PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT", "EXPEDITING"}
_NO_ROOM = re.compile(
    r"(?:Max|Grp)(?:Submit|Jobs|JobCount)|(?:QOS|Association)JobLimit|too many (?:\w+ )?jobs"
    r"|submi\w+ limit (?:reached|exceeded)",
    re.IGNORECASE,
)
_POLICY = "violates accounting/QOS policy"
# These two hold only Slurm's own wording. A site's refusal may say "try again" or "timed out" too.
_BUSY = re.compile(rf"{RETRYING}|Resource temporarily unavailable|Unable to create job record|Requested nodes are busy")
_NO_ANSWER = re.compile(
    r"Socket timed out|Unable to contact slurm|Zero Bytes were|Communication (?:connection|shutdown) failure"
    r"|(?:^|: )(?:Connection (?:refused|reset by peer|timed out)|Broken pipe|No route to host|Network is unreachable)$"
    r"|Transport endpoint|Munge (?:en|de)code|[Pp]rotocol authentication error|[Rr]ate limit exceeded, please retry"
    r"|RPC rate limit|in standby mode|a configuration source|Unexpected message|Message (?:send|receive) failure"
    r"|missing socket error|I/O error writing|Insane message length|[Pp]roblem talking to the database",
    re.MULTILINE,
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
    expected_start: float | None = None  # of a job that waits, in seconds since the epoch, if Slurm has an estimate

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
    """A number that may be a banner's is not taken for the job's id. `possible_ids` has those, to be looked up."""
    if ids := _SUBMITTED.findall(plain(result.out)):
        return Reply("accepted", ids[-1])
    ids = possible_ids(result)
    lines = plain(result.out).strip().split("\n")
    if result.ok and len(ids) == 1 and _NUMBER.match(lines[-1]) and (len(lines) == 1 or not _complains(result)):
        return Reply("accepted", ids[0])
    if result.ok and not _complains(result):
        said = result.complaint if lines != [""] or result.err.strip() else "it printed nothing"
        return Reply("doubt", f"sbatch gave no job id: {said}")
    return _read_failure(result)


def possible_ids(result: Result) -> list[str]:
    return list(dict.fromkeys(_NUMBER.findall(plain(result.out))))


def read_dry_run(result: Result) -> Reply:
    """From `sbatch --test-only`. The text of an acceptance says when and where the job would start."""
    if result.ok and (start := re.search(r"to start at .*", result.err + result.out)):
        return Reply("accepted", start[0])
    return Reply("accepted", "") if result.ok and not _complains(result) else _read_failure(result)


def asks_for_partition(reply: Reply) -> bool:
    """Whether a job was refused for naming no partition. Slurm's message for a wrong account has that word too."""
    return reply.kind == "refused" and bool(re.search(r"(?<!account/)partition|queue", reply.text, re.IGNORECASE))


def _complains(result: Result) -> bool:
    return bool(COMPLAINING.search(plain(f"{result.out}\n{result.err}")))


def _read_failure(result: Result) -> Reply:
    """Where Slurm gives its verdict, that decides, whatever a site has printed around it."""
    text = _NUMBER.sub("", plain(f"{result.out}\n{result.err}"))
    verdicts = _VERDICT.findall(text)
    verdict = verdicts[-1] if verdicts else text
    if _NO_ANSWER.search(verdict):
        return Reply("doubt", result.complaint)
    # Slurm may leave a submit limit unnamed. Any other limit it names, and a site's filter gives its own reason.
    unexplained = _POLICY in verdict and not any("error: " in line and _POLICY not in line for line in text.split("\n"))
    if unexplained or _BUSY.search(verdict) or _NO_ROOM.search(_without_banner(text, verdict, result)):
        return Reply("full", result.complaint)
    return Reply("doubt" if result.code in (None, NOT_FOUND) or not text.strip() else "refused", result.complaint)


def _without_banner(text: str, verdict: str, result: Result) -> str:
    """A banner may warn of too many jobs. It precedes the complaint, or is on the other stream than Slurm's."""
    if verdict != text and verdict in result.err:
        return result.err
    return text[text.rfind("\n", 0, found.start()) + 1 :] if (found := COMPLAINING.search(text)) else text


def without_headers(result: Result) -> Result:
    """With --clusters, the programs name the cluster first, even with --noheader."""
    return Result(result.code, _CLUSTER.sub("", result.out), result.err)


def read_queue(text: str, key_in: Callable[[str], str]) -> list[Row]:
    """`key_in` finds the key in a job's comment and command."""
    rows = []
    for match in filter(None, map(_QUEUE_LINE.fullmatch, text.split("\n"))):
        job, state, cpus, elapsed, left, nodes, start, reason, rest = match.groups()
        times = _seconds(elapsed) or 0, _seconds(left)
        reason, expected = "" if reason == "None" else reason, _moment(start) if state in _WAITING else None
        rows.append(Row(job, state, key_in(rest), int(cpus or 0), *times, nodes, reason, expected))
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


def _moment(text: str) -> float | None:
    """Slurm prints this host's local time, or N/A."""
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        return None
