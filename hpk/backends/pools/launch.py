"""Writes what a booked pod needs to start, and makes the order for the runner on its node. Every function blocks."""

from dataclasses import replace

from hpk.backends.record import JobRecord
from hpk.backends.script import write_forker, write_job
from hpk.base.python import PACKAGE
from hpk.config.cluster import ClusterInfo
from hpk.core.request.job import JobRequest
from hpk.core.request.parallel import is_parallel
from hpk.model.plan import Plan
from hpk.model.runner import FORKED, Order
from hpk.model.variables import JobVariables
from hpk.slurm import srun
from hpk.slurm.allocation import Allocation, Booking
from hpk.state.files import read_record, write_atomically
from hpk.state.layout import PodFolder, PoolFolder

_STARTER = PACKAGE / "templates/step.sh"


def write_launch(
    folder: PodFolder, info: ClusterInfo, request: JobRequest, record: JobRecord, allocation: Allocation
) -> Order:
    """Raises OSError, or HpkError if the site's template is faulty."""
    bookings, first = record.bookings, record.bookings[0]
    write_job(folder, info, request, record)
    if request.resources.tasks > 1:
        write_atomically(folder.hosts, "".join(f"{each.node}\n" * each.tasks for each in bookings).encode())
    command = "bash", str(_STARTER), str(folder.script)
    variables = _variables(request, allocation, bookings)
    if info.settings.pools.launch == "step":
        gpus = next(len(node.gpus) for node in allocation.nodes if node.node == first.node)
        shape = srun.overlapping(request.name, gpus if first.gpus else 0, info.settings.slurm)
        step = "srun", *srun.on_node(first.node), *shape, *command
        return Order(folder.uid, record.ticket, True, step, variables.environment())
    variables = replace(variables, job_id=f"{allocation.job_id}{FORKED}{record.ticket}")
    forker = write_forker(PoolFolder(folder.cluster, record.pool), info) if can_fork(folder, info, request) else ""
    return Order(folder.uid, record.ticket, False, command, variables.environment(), str(forker))


def can_fork(folder: PodFolder, info: ClusterInfo, request: JobRequest) -> bool:
    """Whether a forker's keeper can do all that the pod's own script would."""
    runtime = info.settings.runtime
    usual_parent = runtime.parent in ("auto", "unshare") and not runtime.template and not info.settings.network.cni
    if not usual_parent or request.resources.gpus or request.resources.tasks > 1 or is_parallel(request):
        return False
    plan = read_record(folder.plan, Plan)
    return not (plan and plan.many_users)


def _variables(request: JobRequest, allocation: Allocation, bookings: tuple[Booking, ...]) -> JobVariables:
    """What the agent and templates/step.sh read."""
    warning_at, tasks = round(allocation.warning_at(request.grace) or 0), request.resources.tasks
    variables = JobVariables(warning_at=warning_at, step_gpus=" ".join(map(str, bookings[0].gpus)))
    if tasks == 1:
        return variables
    nodes = ",".join(booking.node for booking in bookings)
    return replace(variables, step_ranks=tasks, step_nodes=nodes, step_node_count=len(bookings))
