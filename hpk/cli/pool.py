"""hpk pool"""

import time
from collections.abc import Iterable, Iterator

import click

from hpk.backends.pools.files import (
    NAME,
    OPT_OUT,
    PoolFolder,
    PoolState,
    PoolWish,
    ask_for_pool,
    free_name,
    pool_folders,
)
from hpk.backends.record import JobRecord, read_job
from hpk.base.errors import HpkError
from hpk.base.units import format_duration, format_size
from hpk.cli.sbatch_flags import SbatchCommand
from hpk.cli.ui import note, say, step, table
from hpk.commands.home import Home
from hpk.core.request.job import pool_request
from hpk.model.flags import read_words
from hpk.slurm.allocation import Share
from hpk.state.layout import ClusterFolder, PodFolder


@click.group()
def command() -> None:
    """Hold allocations in which pods start at once."""


@command.command(cls=SbatchCommand)
@click.option("--name", help="The pool's name, for the slurm-job.hpk.io/pool annotation. By default pool1, pool2...")
def start(name: str | None, flags: tuple[str, ...]) -> None:
    """Start a pool, wait until it is ready, and print its name.

    Example: hpk pool start --nodes=2 --cpus-per-task=8 --mem=16G --time=2:00:00
    """
    home = Home.find()
    info = home.running()
    if info.backend != "slurm":
        raise HpkError("pools need Slurm, and this cluster was started with --local")
    taken = [folder.name for folder in _live(home.cluster)]
    name = free_name("pool", taken) if name is None else name.strip().lower()
    if not NAME.fullmatch(name) or name in OPT_OUT:
        raise HpkError(f"{name[:60]!r} cannot name a pool; use up to 40 letters, digits and dashes")
    if name in taken:
        raise HpkError(f"there is a pool called {name} already; see `hpk pool list`")
    wish = PoolWish(name, read_words(flags))
    pool_request(name, wish.flags, info.settings.slurm)  # refuses here what the kubelet could only log
    folder = ask_for_pool(home.cluster, wish)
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
    say(name)


@command.command("list")
def list_() -> None:
    """Show each pool, and how much of it is booked."""
    cluster = Home.find().cluster
    pools = _live(cluster)
    steps = _steps(cluster) if pools else []
    headings = ("NAME", "JOB", "STATE", "NODES", "PODS", "CPUS", "MEMORY", "GPUS", "TIME LEFT")
    table(headings, (_row(folder, [each for each in steps if each.pool == folder.uid]) for folder in pools))


@command.command()
@click.argument("names", nargs=-1)
def stop(names: tuple[str, ...]) -> None:
    """Stop the pools with these names or job ids, or all. Pods that run in them fail."""
    home = Home.find()
    pools = _live(home.cluster)
    wanted = {name.strip().lower() for name in names}
    known = {folder: {folder.name, folder.read_state().job.id} for folder in pools}
    if unknown := wanted.difference(*known.values()):
        raise HpkError(f"there is no pool called {', '.join(sorted(unknown))}; see `hpk pool list`")
    chosen = [folder for folder in pools if not wanted or wanted & known[folder]]
    if not chosen:
        note("There is no pool.")
    for folder in chosen:
        folder.stop.touch()
    for folder in chosen:
        with step(f"Stopping pool {folder.name}"):
            deadline = time.monotonic() + 120
            for _ in _states(home, folder):
                if time.monotonic() > deadline:
                    raise HpkError(f"Slurm has not ended pool {folder.name} yet; hpk goes on trying")


def _live(cluster: ClusterFolder) -> list[PoolFolder]:
    return [folder for folder in pool_folders(cluster) if not folder.read_state().over]


def _states(home: Home, folder: PoolFolder) -> Iterator[PoolState]:
    """Again and again until the pool is over."""
    pause = 0.05
    while not (state := folder.read_state()).over:
        yield state
        time.sleep(pause)
        pause = min(pause * 1.05, 2)
        home.running()


def _wait_until_ready(home: Home, folder: PoolFolder) -> PoolState:
    said = None
    for state in _states(home, folder):
        if state.allocation:
            return state
        if state.job.cause and state.job.cause != said:
            said = state.job.cause
            note(said.message)
    cause = folder.read_state().job.cause
    raise HpkError(cause.message if cause else f"the pool's job ended before it was ready; see {folder.output}")


def _steps(cluster: ClusterFolder) -> list[JobRecord]:
    records = (read_job(PodFolder(path.parent)) for path in cluster.pods.glob("*/job.json"))
    return [record for record in records if record and record.alive]


def _row(folder: PoolFolder, steps: list[JobRecord]) -> tuple[object, ...]:
    state = folder.read_state()
    job, allocation = state.job, state.allocation
    if not allocation:
        return folder.name, job.id or "-", "Waiting", *"------"
    used, held = _sums(share for record in steps for share in record.shares), _sums(allocation.nodes)
    ending = folder.stop.exists() or job.state != "RUNNING" or not allocation.has_time(30, 0, time.time())
    return (
        *(folder.name, job.id, "Ending" if ending else "Ready", job.node, len(steps)),
        f"{used[0] / 1000:g}/{held[0] // 1000}",
        f"{format_size(used[1])}/{format_size(held[1])}",
        f"{used[2]}/{held[2]}",
        format_duration(max(allocation.ends_at - time.time(), 0)) if allocation.ends_at else "unlimited",
    )


def _sums(shares: Iterable[Share]) -> tuple[int, int, int]:
    listed = list(shares)
    return sum(s.millicores for s in listed), sum(s.memory for s in listed), sum(len(s.gpus) for s in listed)
