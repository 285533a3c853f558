"""hpk plan"""

import json
import math
from collections.abc import Iterable

import click

from hpk.base.errors import HpkError
from hpk.base.records import Json
from hpk.base.units import format_size
from hpk.cli.options import set_option
from hpk.cli.ui import say, table
from hpk.commands.home import Home
from hpk.commands.plan.costs import PackedPool, Workload
from hpk.commands.plan.estimate import Estimate, plan_manifests
from hpk.commands.progress import warn
from hpk.model.flags import flag_words, join_flags


@click.command()
@click.option(
    "-f",
    "--filename",
    "manifests",
    multiple=True,
    required=True,
    help="A manifest or a folder of them, or - for stdin.",
)
@click.option("-n", "--namespace", default="default", help="The namespace of objects that name none.")
@set_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(manifests: tuple[str, ...], namespace: str, assignments: tuple[str, ...], as_json: bool) -> None:
    """Show the sbatch flags and the cost of manifests. Nothing is created, and no cluster need run.

    Example: helm template CHART | hpk plan -f -
    """
    plan = plan_manifests(Home.find(), manifests, namespace.strip(), assignments)
    if as_json:
        say(json.dumps(_as_json(plan), indent=2))
    else:
        _print(plan)
        for note in plan.notes:
            warn(note)
    if plan.problems:
        raise HpkError("these would not run, and are not counted:\n  " + "\n  ".join(plan.problems))


def _print(plan: Estimate) -> None:
    if not plan.workloads:
        say("No workload would make a pod.")
        return
    table(("WORKLOAD", "PODS", "RUNS AS", "CPUS", "GPUS", "CORE-HOURS", "SBATCH FLAGS"), map(_row, plan.workloads))
    if plan.pools:
        say()
        table(("PACKED POOL", "PODS", "CPUS", "BOOKED", "SBATCH FLAGS"), map(_pool_row, plan.pools))
    say()
    daily, once = ([each for each in plan.workloads if each.daily is wanted] for wanted in (True, False))
    say(f"Each day: {'' if all(each.endless for each in daily) else 'up to '}{_in_words(daily)}.")
    if once:
        say(f"Once: up to {_in_words(once)}, if each pod runs to its time limit.")


def _row(each: Workload) -> tuple[object, ...]:
    pools = ", ".join(each.pools) if len(each.pools) < 4 else f"{len(each.pools)} pools"
    cost = f"{'' if each.endless else 'up to '}{_figure(_hours([each])[0])} {'a day' if each.daily else 'once'}"
    runs_as = f"packed in {pools}" if pools else "one job" if each.gang else "a job each" if each.pods.count else "-"
    label = f"{each.kind} {each.namespace}/{each.name}"
    return label, each.pods.count, runs_as, _figure(each.cpus), _figure(each.gpus), cost, join_flags(each.flags)


def _pool_row(pool: PackedPool) -> tuple[object, ...]:
    booked = f"{pool.booked.millicores}m, {format_size(pool.booked.memory)}"
    return pool.name, pool.pods, pool.cpus, booked, join_flags(pool.flags)


def _hours(workloads: Iterable[Workload]) -> tuple[float, float]:
    """Core-hours and GPU-hours. A job without a time limit makes them infinite."""
    pairs = [(each.cpus and each.cpus * each.hours, each.gpus and each.gpus * each.hours) for each in workloads]
    return sum(cores for cores, _ in pairs), sum(gpus for _, gpus in pairs)


def _in_words(workloads: list[Workload]) -> str:
    cores, gpus = _hours(workloads)
    return f"{_figure(cores)} core-hours" + (f" and {_figure(gpus)} GPU-hours" if gpus else "")


def _figure(number: float) -> str:
    return "unlimited" if number == math.inf else f"{number:.2f}".rstrip("0").rstrip(".")


def _costs(workloads: list[Workload]) -> Json:
    """null stands for no limit."""
    return {
        f"{unit}_hours_{period}": None if hours == math.inf else round(hours, 3)
        for period, daily in (("per_day", True), ("once", False))
        for unit, hours in zip(("core", "gpu"), _hours(each for each in workloads if each.daily is daily), strict=True)
    }


def _as_json(plan: Estimate) -> Json:
    workloads = [
        {"kind": each.kind, "namespace": each.namespace, "name": each.name, "pods": each.pods.count}
        | {"packed": bool(each.pools), "gang": bool(each.gang), "pools": each.pools, "flags": flag_words(each.flags)}
        | {"cpus": round(each.cpus, 3), "gpus": round(each.gpus, 3), **_costs([each])}
        for each in plan.workloads
    ]
    pools = [
        {"name": each.name, "pods": each.pods, "cpus": each.cpus, "gpus": each.gpus, "flags": flag_words(each.flags)}
        for each in plan.pools
    ]
    totals = _costs(plan.workloads)
    return {"workloads": workloads, "pools": pools, **totals, "notes": plan.notes, "problems": plan.problems}
