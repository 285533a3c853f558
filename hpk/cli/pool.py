"""hpk pool"""

import time
from collections.abc import Sequence

import click

from hpk.base.units import format_duration, format_size
from hpk.cli.options import SbatchCommand
from hpk.cli.ui import say, table
from hpk.commands.home import Home
from hpk.commands.pool import PoolSummary, list_pools, start_pool, stop_pools
from hpk.model.flags import read_words
from hpk.slurm.allocation import Booking


@click.group()
def command() -> None:
    """Hold allocations in which pods start at once."""


@command.command(cls=SbatchCommand)
@click.option("--name", help="The pool's name, for the slurm-job.hpk.io/pool annotation. By default pool1, pool2...")
def start(name: str | None, flags: tuple[str, ...]) -> None:
    """Start a pool, wait until it is ready, and print its name.

    Example: hpk pool start --nodes=2 --cpus-per-task=8 --mem=16G --time=2:00:00
    """
    say(start_pool(Home.find(), name, read_words(flags)))


@command.command("list")
def list_() -> None:
    """Show each pool, and how much of it is booked."""
    headings = ("NAME", "JOB", "STATE", "NODES", "PODS", "CPUS", "MEMORY", "GPUS", "TIME LEFT")
    table(headings, map(_row, list_pools(Home.find().cluster)))


@command.command()
@click.argument("names", nargs=-1)
def stop(names: tuple[str, ...]) -> None:
    """Stop the pools with these names or job ids, or all but hpk's own. Pods that run in them fail."""
    stop_pools(Home.find(), names)


def _row(pool: PoolSummary) -> tuple[object, ...]:
    job, allocation = pool.state.job, pool.state.allocation
    if not allocation:
        return pool.name, job.id or "-", "Waiting", *"------"
    used, held = _sums([booking for step in pool.steps for booking in step.bookings]), _sums(allocation.nodes)
    return (
        *(
            pool.name,
            job.id,
            "Ending" if pool.ending else "Suspended" if job.suspended else "Ready",
            job.node,
            len(pool.steps),
        ),
        f"{used[0] / 1000:g}/{held[0] // 1000}",
        f"{format_size(used[1])}/{format_size(held[1])}",
        f"{used[2]}/{held[2]}",
        format_duration(max(allocation.ends_at - time.time(), 0)) if allocation.ends_at else "unlimited",
    )


def _sums(parts: Sequence[Booking]) -> tuple[int, int, int]:
    return sum(p.millicores for p in parts), sum(p.memory for p in parts), sum(len(p.gpus) for p in parts)
