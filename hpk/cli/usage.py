"""`hpk usage`."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import click

from hpk.base.errors import HpkError
from hpk.base.records import Json
from hpk.base.units import format_duration, format_size
from hpk.cli.ui import say, table
from hpk.commands.home import Home
from hpk.commands.timeline import timeline
from hpk.commands.usage import parse_since, read_summary, report_of

MOST_ROWS = 20
_COST = ("CORE-HOURS", "GPU-HOURS")


@click.command("usage")
@click.option("--since", metavar="TIME", help="Count only from then: a duration such as 2h or 7d, or a date.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON with every row, for scripts.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), metavar="FILE.svg", help="Draw a timeline.")
def command(since: str | None, as_json: bool, plot: Path | None) -> None:
    """Show what pods have cost, and suggest better requests."""
    if plot and plot.suffix.lower() != ".svg":
        raise HpkError(f"--plot writes SVG, so the file's name must end in .svg: {plot}")
    start = 0 if since is None else parse_since(since)
    summary = read_summary(Home.find().cluster, start)
    report = report_of(summary, start)
    if as_json:
        say(json.dumps(report, indent=2))
    elif report["core_hours"] or report["workloads"]:
        _show(report)
    else:
        say("No pod has run" + (" in that time." if since else " yet."))
    if plot and not summary.waits:
        raise HpkError("there is no pod to draw")
    if plot:
        plot.expanduser().write_text(timeline(summary.waits), encoding="utf-8")


def _show(report: Json) -> None:
    say(f"Used: {_hours(report['core_hours'])} core-hours and {_hours(report['gpu_hours'])} GPU-hours")
    cores, gpus = _cost(report["unbooked"])
    if (cores, gpus) != ("0", "0"):
        say(f"Of those, {cores} and {gpus} went to unbooked room in pools, and to the start and end of jobs.")
    group = ("PODS", *_COST, "MEAN WAIT", "CPU USE")
    _rows(("NAMESPACE", *group), report["namespaces"], lambda item: (item["namespace"], *_group(item)))
    _rows(
        ("NAMESPACE", "WORKLOAD", *group),
        report["workloads"],
        lambda item: (item["namespace"], item["workload"], *_group(item)),
    )
    headings = ("NAMESPACE", "POD", "RESULT", *_COST, "WAITED", "RAN", "CPU USED/ASKED", "MEMORY USED/ASKED")
    _rows(headings, report["pods"], _pod)
    if suggestions := report["suggestions"]:
        say("\nSuggestions:")
        for each in suggestions[:MOST_ROWS]:
            say(f"  {each['workload']} in {each['namespace']}: {each['text']}.")


def _rows(headings: Sequence[str], items: list[Json], row: Callable[[Json], Sequence[object]]) -> None:
    if items:
        say()
        table(headings, map(row, items[:MOST_ROWS]))
    if len(items) > MOST_ROWS:
        say(f"and {len(items) - MOST_ROWS} cheaper ones, which --json lists")


def _group(item: Json) -> tuple[object, ...]:
    use = "-" if item["cpu_use"] is None else f"{item['cpu_use']:.0%}"
    return item["pods"], *_cost(item), format_duration(item["queue_seconds"] / max(item["pods"], 1)), use


def _pod(pod: Json) -> tuple[object, ...]:
    cpu = "-" if pod["cpu_used"] is None else f"{pod['cpu_used']:.2f}", f"{pod['cpu_request']:g}"
    memory = (format_size(pod[key]) if pod[key] else "-" for key in ("peak_memory", "memory_request"))
    times = format_duration(pod["queue_seconds"]), format_duration(pod["run_seconds"])
    return pod["namespace"], pod["name"], pod["result"] or "-", *_cost(pod), *times, "/".join(cpu), "/".join(memory)


def _cost(item: Json) -> tuple[str, str]:
    return _hours(item["core_hours"]), _hours(item["gpu_hours"])


def _hours(hours: float) -> str:
    return "0" if not hours else "<0.001" if hours < 0.001 else f"{hours:.3f}" if hours < 1 else f"{hours:.1f}"
