"""The report: all that an agent says of its pod. Each one is whole, and replaces the one before."""

from hpk.base.frozen import frozen
from hpk.model.cause import Cause
from hpk.model.plan import Resources


@frozen
class Run:
    """One run of a container. Times are seconds since the epoch."""

    attempt: int  # the restart count
    image_name: str
    image_id: str
    started_at: float
    finished_at: float | None = None
    exit_code: int = 0
    reason: str = ""
    message: str = ""
    stopped: bool = False  # It ended after the agent had asked it to.


@frozen
class ContainerReport:
    name: str
    run: Run | None = None  # the newest, running or not
    previous: Run | None = None
    waiting: Cause | None = None  # why no new run has begun, such as CrashLoopBackOff
    started: bool = False  # its postStart hook and startup probe have passed
    ready: bool = False
    in_hook: bool = False  # it runs, but its postStart hook has not ended
    cpu_seconds: float = 0  # of the runs that have ended, as far as the command waited for its processes
    peak_memory: int = 0  # bytes of the largest process of those runs
    resources: Resources | None = None  # those in force; None from an agent that cannot resize
    resize_error: str = ""  # why the plan's are not


@frozen
class Event:
    number: int
    warning: bool
    reason: str
    message: str
    container: str = ""


@frozen
class Report:
    sequence: int  # grows with each change; the kubelet ignores an older report
    job_id: str
    node: str
    started_at: float
    host_ip: str = ""
    pod_ip: str = ""  # empty until the network is up
    network: str = ""  # what other pods need to reach this one; only hpk.podnet reads it
    initialized: bool = False
    containers: tuple[ContainerReport, ...] = ()
    events: tuple[Event, ...] = ()  # the newest few
    failure: Cause | None = None  # fails the pod whatever its exit codes: DeadlineExceeded, Evicted, TimeLimit...
    doubtful: bool = False  # Slurm or the kernel may have had a hand in how it ended, so ask for the verdict
    finished: bool = False  # nothing runs, and nothing will
    term: int = 0  # as in the plan
    ends_at: int = 0  # the job's time limit, as the agent reckons it
    stuck: Cause | None = None  # why nothing ran, if the failure is RELEASED

    def container(self, name: str) -> ContainerReport:
        return next((entry for entry in self.containers if entry.name == name), ContainerReport(name))


# Reasons of a failure that came from outside the pod.
TIME_LIMIT = "TimeLimit"  # the early warning of the job's time limit, which is SIGUSR2
TERMINATED = "Terminated"  # SIGTERM from Slurm, whose verdict then says why
SHUTDOWN = "Shutdown"  # `hpk down`

# Reasons for which a job ends, and the pod goes on in another.
CONTINUING = "Continuing"  # hpk moves it ahead of the time limit
RELEASED = "Released"  # Nothing useful ran, so the agent gave the allocation back.

IMAGE_MISSING = "ImageMissing"  # why a container waits whose image's file has gone; the kubelet pulls it again
SCRATCH_PURGED = "ScratchPurged"  # the failure of a pod whose files on the node were removed under it

DEADLINE = Cause("DeadlineExceeded", "Pod was active on the node longer than the specified deadline")
