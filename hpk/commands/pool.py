"""Starts, lists and stops pools. It only writes and reads the pools' folders; the kubelet does the rest."""

import contextlib
import math
import time
from collections.abc import Collection, Iterator

from hpk.backends.pools import files
from hpk.backends.pools.files import PoolSpec, PoolState, read_state
from hpk.backends.record import JobRecord, is_over, read_job
from hpk.base.backoff import Backoff
from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.base.records import BadRecordError
from hpk.base.units import format_duration, format_size
from hpk.commands.home import Home
from hpk.commands.progress import note, step, warn
from hpk.core.request.annotations import PREFIX
from hpk.core.request.job import pool_request
from hpk.model.flags import Flags
from hpk.state.files import read_record
from hpk.state.layout import ClusterFolder, PoolFolder


@frozen
class PoolSummary:
    name: str
    state: PoolState
    ending: bool
    steps: list[JobRecord]


def start_pool(home: Home, name: str | None, flags: Flags) -> str:
    """Returns the pool's name once it is ready."""
    info = home.running()
    if info.backend != "slurm":
        raise HpkError("pools need Slurm, and this cluster was started with --local")
    taken = [folder.name for folder in _live(home.cluster)]
    name = files.free_name("pool", taken) if name is None else name.strip().lower()
    if not files.NAME.fullmatch(name) or name in files.OPT_OUT:
        raise HpkError(f"{name[:60]!r} cannot name a pool; use up to 40 letters, digits and dashes")
    if name in taken:
        raise HpkError(f"there is a pool called {name} already; see `hpk pool list`")
    pool_request(name, flags, info.settings.slurm)  # This refuses bad flags, which the kubelet could only log.
    folder = files.new_pool_folder(home.cluster, name)
    files.ask_for_pool(folder, PoolSpec(name, flags))
    try:
        with step(f"Starting pool {name}"):
            state = _wait_until_ready(home, folder)
    except BaseException:
        folder.stop.touch()
        raise
    assert state.allocation
    nodes = state.allocation.nodes
    cpus, memory = sum(node.millicores for node in nodes) // 1000, format_size(sum(node.memory for node in nodes))
    idle = format_duration(info.settings.pools.idle)
    note(f"Job {state.job.id} holds {cpus} CPUs and {memory} on {state.job.node}. It ends after {idle} without pods.")
    if (state.allocation.time_limit or math.inf) <= (needed := info.settings.slurm.time // 2):
        warn(
            f"a pod that states no time needs {format_duration(needed)}, which is half of slurm.time. To run in this "
            f"pool it needs a shorter activeDeadlineSeconds, or the annotation {PREFIX}pool: {name}"
        )
    return name


def list_pools(cluster: ClusterFolder) -> Iterator[PoolSummary]:
    pools = _live(cluster)
    records = [read_job(cluster.pod(path.name)) for path in cluster.pods.glob("*")] if pools else []
    for folder in pools:
        state = read_state(folder)
        has_time = state.allocation and state.allocation.has_time(30, 0, time.time())
        ending = folder.stop.exists() or not (state.job.state == "RUNNING" or state.job.suspended) or not has_time
        steps = [record for record in records if record and record.alive and record.pool == folder.uid]
        yield PoolSummary(folder.name, state, ending, steps)


def stop_pools(home: Home, names: Collection[str]) -> None:
    pools = _live(home.cluster)
    wanted = {name.strip().lower() for name in names}
    known = {folder: {folder.name, read_state(folder).job.id} for folder in pools}
    if unknown := wanted.difference(*known.values()):
        raise HpkError(f"there is no pool called {', '.join(sorted(unknown))}; see `hpk pool list`")
    chosen = [folder for folder in pools if wanted & known[folder] or not (wanted or _is_owned(folder))]
    if not chosen:
        note("There are only hpk's own pools, which end with their pods." if pools else "There is no pool.")
    for folder in chosen:
        folder.stop.touch()
    for folder in chosen:
        with step(f"Stopping pool {folder.name}"):
            deadline = time.monotonic() + 120
            for _ in _states(home, folder):
                if time.monotonic() > deadline:
                    raise HpkError(f"Slurm has not ended pool {folder.name} yet; hpk goes on trying")


def _live(cluster: ClusterFolder) -> list[PoolFolder]:
    return [folder for folder in files.pool_folders(cluster) if not is_over(read_state(folder).job)]


def _is_owned(folder: PoolFolder) -> bool:
    with contextlib.suppress(BadRecordError):
        return bool((spec := read_record(folder.spec, PoolSpec)) and spec.group)
    return False


def _states(home: Home, folder: PoolFolder) -> Iterator[PoolState]:
    """Yields the pool's state at intervals, until the pool is over."""
    pauses = Backoff(0.05, 2, 1.05)
    while not is_over((state := read_state(folder)).job):
        yield state
        time.sleep(pauses.next())
        home.running()


def _wait_until_ready(home: Home, folder: PoolFolder) -> PoolState:
    said = None
    for state in _states(home, folder):
        if state.allocation:
            return state
        if state.job.cause and state.job.cause != said:
            said = state.job.cause
            note(said.message)
    cause = read_state(folder).job.cause
    raise HpkError(cause.message if cause else f"the pool's job ended before it was ready; see {folder.output}")
