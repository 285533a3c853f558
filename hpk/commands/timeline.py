"""Draws each pod's waits and runs on a timeline, as SVG, for `hpk usage --plot`."""

import math
from collections.abc import Iterator, Sequence
from datetime import datetime
from html import escape

from hpk.base.units import format_duration
from hpk.core.usage.journal import DAY, Stay

LEFT, WIDTH, RIGHT, TOP, BOTTOM = 270, 760, 40, 58, 34
ROW, MOST_HEIGHT = 16, 1280  # Beyond that height the rows grow thinner, and lose their names.
COLOURS = {
    "waiting": "#c8c8c8",
    "running": "#0072b2",
    "succeeded": "#009e73",
    "failed": "#d55e00",
    "stopped": "#cc79a7",
}
_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, DAY, 2 * DAY, 7 * DAY)
_STOPPED = ("Deleted", "Shutdown", "")


def timeline(waits: Sequence[tuple[Stay, float]]) -> str:
    """`waits` has at least one stay, each with the time at which its wait began."""
    waits = sorted(waits, key=lambda each: (each[1], each[0].started))
    names = {stay.uid: f"{stay.namespace}/{stay.name}" for stay, _ in waits}
    rows, row = {uid: place for place, uid in enumerate(names)}, min(ROW, MOST_HEIGHT / len(names))
    newest = {stay.uid: stay for stay, _ in waits}
    first = waits[0][1]
    last = max(first + 1, *(stay.until for stay, _ in waits))
    left, bottom = LEFT if row == ROW else RIGHT, TOP + row * len(rows)
    span = LEFT + WIDTH - left

    def x(moment: float) -> float:
        return round(left + span * (max(moment, first) - first) / (last - first), 1)

    def bar(stay: Stay, start: float, end: float, kind: str, tip: str) -> str:
        y, height = TOP + row * rows[stay.uid], row * 0.75 if row > 4 else row
        place = f'x="{x(start)}" y="{y:.2f}" width="{max(x(end) - x(start), 1):.1f}" height="{height:.2f}"'
        title = escape(f"{names[stay.uid]}: {tip} {format_duration(end - start)}")
        return f'<rect {place} fill="{COLOURS[kind]}"><title>{title}</title></rect>'

    began = datetime.fromtimestamp(first).astimezone()
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        _text(left, 20, f"{len(rows)} pods, from {began:%Y-%m-%d %H:%M %Z}", 'font-size="14" font-weight="bold"'),
    ]
    for place, (kind, colour) in enumerate(COLOURS.items()):
        parts.append(f'<rect x="{left + 110 * place}" y="31" width="12" height="12" fill="{colour}"/>')
        parts.append(_text(left + 110 * place + 17, 41, kind))
    for moment, label in _ticks(first, last):
        parts.append(f'<path d="M{x(moment)} {TOP - 4}V{bottom + 4}" stroke="#e6e6e6"/>')
        parts.append(_text(x(moment), bottom + 18, label, 'text-anchor="middle"'))
    for stay, waited in waits:
        if waited < stay.started:
            parts.append(bar(stay, waited, stay.started, "waiting", "waited"))
        parts.append(
            bar(
                stay,
                stay.started,
                stay.until,
                _kind(stay, newest[stay.uid]),
                f"job {stay.job}, {stay.result or 'Running'},",
            )
        )
    for uid, name in names.items() if row == ROW else ():
        short = name if len(name) <= 38 else f"{name[:22]}…{name[-15:]}"
        parts.append(_text(left - 8, TOP + row * rows[uid] + 10, short, 'text-anchor="end"'))
    size = f'width="{LEFT + WIDTH + RIGHT}" height="{math.ceil(bottom + BOTTOM)}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    return "\n".join((head, *parts, "</svg>\n"))


def _kind(stay: Stay, newest: Stay) -> str:
    if stay is not newest:  # The pod went on in another job.
        return "stopped"
    if not stay.over:
        return "running"
    return "succeeded" if stay.result == "Succeeded" else "stopped" if stay.result in _STOPPED else "failed"


def _text(x: float, y: float, text: str, more: str = "") -> str:
    return f'<text x="{x}" y="{y}" {more}>{escape(text)}</text>'


def _ticks(first: float, last: float) -> Iterator[tuple[float, str]]:
    """At most ten round local times."""
    step = next((step for step in _STEPS if (last - first) / step < 10), math.ceil((last - first) / 9 / DAY) * DAY)
    offset = datetime.fromtimestamp(first).astimezone().utcoffset()
    shift = offset.total_seconds() if offset else 0
    form = "%H:%M:%S" if step < 60 else "%H:%M" if last - first < DAY else "%b %d %H:%M" if step < DAY else "%b %d"
    for count in range(math.ceil((first + shift) / step), math.floor((last + shift) / step) + 1):
        yield count * step - shift, datetime.fromtimestamp(count * step - shift).strftime(form)
