"""What a back end knows of a pod's job."""

from typing import Literal

from hpk.base.frozen import frozen
from hpk.model.cause import Cause


@frozen
class Job:
    """Phases only move forward, except that a queued job which never started may be held again.

    held     waits inside hpk: for its turn, for room in the queue, or to try again after a refusal
    queued   Slurm has it, or may have it
    running  Slurm says that it runs, or gives a state that hpk does not know
    ended    none of its processes can still run; this is never a guess from a query that failed
    refused  Slurm will never take it
    """

    phase: Literal["held", "queued", "running", "ended", "refused"]
    id: str = ""  # as squeue or sacct shows it
    state: str = ""  # Slurm's own word, such as PENDING or TIMEOUT
    node: str = ""
    # Why it waits or was refused. Once it has ended or is ending: Slurm's verdict, if Slurm ended it, as one of
    # TimeLimit, Cancelled, Preempted, NodeFailure, OutOfMemory or BudgetExhausted.
    cause: Cause | None = None
    expected_start: float | None = None  # Slurm's estimate while it is queued; the cause's message has it too
    move: bool = False  # The back end wants the allocation back, so a pod that continues should do that now.

    @property
    def suspended(self) -> bool:
        """Its processes are stopped, by `scontrol suspend`, gang scheduling or `scancel --signal=STOP`."""
        return self.phase == "running" and self.state in ("SUSPENDED", "STOPPED")


@frozen
class Holding:
    """What is paid for a pod: the whole of its own job, or its booking in a pool."""

    cpus: float
    gpus: int = 0
    pool: str = ""  # its name
    packed_cpus: int = 0  # all that its pool has, if that is a packed one
    elapsed: int | None = None  # seconds, as Slurm last gave them for a job of its own


@frozen
class Start:
    """How a pod's job began: with a container that runs, or with a failure before any did."""

    owner: str  # the UID of the pod's controller, if it has one
    owner_name: str  # for messages, such as ReplicaSet default/web-5d4f
    node: str  # empty if the failure says nothing about a node
    failure: Cause | None = None
