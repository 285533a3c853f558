"""The seam between the kubelet and whatever runs a plan: sbatch, steps in an allocation, or local processes."""

from collections.abc import Awaitable, Callable, Collection
from typing import Protocol

from hpk.core.request.job import JobRequest
from hpk.model.job import Job
from hpk.model.site import Site

Prepare = Callable[[], Awaitable[None]]


class Backend(Protocol):
    """The kubelet states wishes, and the back end works toward them and calls `on_change(uid)` when a job changes.

    Every call may be repeated, also after a crash: the back end keeps its record in the pod's folder. No plain
    method waits for Slurm or raises because of it. Pacing, limits, retries and polling are the back end's affair.
    """

    @property
    def site(self) -> Site:
        """The newest that is known."""

    async def start(self, uids: Collection[str]) -> None:
        """Adopt the jobs of the pods that have folders, and learn the site, without waiting long for Slurm."""

    async def run(self) -> None:
        """Work until cancelled. Cancelling leaves jobs running."""

    async def shut_down(self) -> None:
        """Cancel all that is left, pools too, while `run` goes on. Raises HpkError if Slurm does not confirm it."""

    def ensure(self, uid: str, request: JobRequest, *, persist: bool, prepare: Prepare | None = None) -> None:
        """Run the pod's plan, at most once. With `persist`, a refusal holds the job and backs off instead.

        The newest `prepare` is awaited just before each attempt to start the pod. It creates the pod's folder and
        stores the plan, or raises OSError. Until then the folder need not exist.
        """

    def job(self, uid: str) -> Job | None:
        """None if no job was ever wanted."""

    def poll_soon(self, uid: str) -> None:
        """The pod's agent has started, finished or gone silent, so a look at its job is worth while soon."""

    def interrupt(self, uid: str) -> None:
        """Make the agent read its plan now, with SIGUSR1. For when the link is down."""

    def cancel(self, uid: str) -> None:
        """End the job, or see that it never starts. In time its phase becomes `ended`."""

    def forget(self, uid: str) -> None:
        """Drop a job that has ended or was refused."""
