"""The seam between the kubelet and whatever runs a plan: sbatch, steps in an allocation, or local processes."""

from collections.abc import Awaitable, Callable, Collection
from typing import Protocol

from hpk.core.request.job import JobRequest
from hpk.model.job import Holding, Job, Start
from hpk.model.site import Site

Prepare = Callable[[], Awaitable[None]]


class Backend(Protocol):
    """The kubelet says what it wants. The back end works toward that, and calls `on_change(uid)` when a job changes.

    Every call may be repeated, also after a crash: the back end keeps its record in the pod's folder. No plain
    method waits for Slurm or the disk, or raises because of them. The back end sees to pacing, retries and polling.
    A pod's later jobs come under keys of their own (hpk.core.terms), and to the back end each is just another `uid`.
    """

    @property
    def site(self) -> Site:
        """What is known of the site so far."""

    async def start(self, uids: Collection[str]) -> None:
        """Adopt the jobs of the pods that have folders, and learn the site, without waiting long for Slurm."""

    async def run(self) -> None:
        """Work until cancelled. Cancelling leaves jobs running."""

    async def shut_down(self) -> None:
        """Cancel all that is left, pools too, while `run` goes on. Raises HpkError if Slurm does not confirm it."""

    def ensure(self, uid: str, request: JobRequest, *, persist: bool, prepare: Prepare | None = None) -> None:
        """Run the pod's plan, at most once. With `persist`, a refusal holds the job and backs off instead.

        A changed request counts while the pod is held. With `persist`, it also replaces a job that can never start.
        The newest `prepare` is awaited just before each attempt to start the pod. It creates the pod's folder and
        stores the plan, or raises OSError. Until then the folder need not exist.
        """

    def disband(self, group: str) -> None:
        """No pod will come to this gang soon, so its job need not wait for any. A new request takes that back."""

    def job(self, uid: str) -> Job | None:
        """None if no job was ever wanted. While a record cannot be read after a restart, the job counts as queued."""

    def holding(self, uid: str) -> Holding | None:
        """None until the pod has a booking, or a poll has seen its job run, and again once Slurm has dropped it."""

    def is_booked(self, uid: str) -> bool:
        """Whether the pod has a booking in a pool, and so no job of its own."""

    def rebook(self, uid: str, request: JobRequest) -> None:
        """Make the booking of a pod that is not parallel suit the request. Raises RefusedError if it cannot grow."""

    def ends_at(self, uid: str) -> float | None:
        """When the allocation that the pod runs in reaches its time limit, if that is known."""

    def gang_grace(self, uid: str) -> int:
        """The longest grace period among the members of the gang whose job the pod runs in, or else 0."""

    def note_start(self, start: Start) -> None:
        """Failures make the owner's pods back off and steer others clear of the node. A success undoes both."""

    def poll_soon(self, uid: str) -> None:
        """The pod's agent has started, finished or gone silent, so its job has probably changed."""

    def interrupt(self, uid: str) -> None:
        """Make the agent read its plan now, with SIGUSR1. For when the link is down."""

    def cancel(self, uid: str) -> None:
        """End the job, or see that it never starts. In time its phase becomes `ended`."""

    def forget(self, uid: str) -> None:
        """Drop a job that has ended or was refused. By then the back end has stopped writing to the pod's folder."""
