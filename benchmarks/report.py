"""Results as JSON, as a Markdown table and as a chart."""

import dataclasses
import json
import math
from pathlib import Path
from xml.sax.saxutils import escape

from benchmarks.measure import Row, Sample
from hpk.base.records import Json

Results = dict[str, list[Row]]  # by benchmark

_WIDTH, _LEFT, _BAR, _GROUP = 720, 90, 480, 76


def load(folder: Path) -> Results:
    def row(fields: Json) -> Row:
        samples = {key: Sample(**fields[key]) for key in ("measured", "baseline") if fields[key]}
        return Row(**fields | samples)

    path = folder / "results.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    return {name: list(map(row, rows)) for name, rows in stored.items()}


def save(folder: Path, results: Results) -> None:
    rows = [row for group in results.values() for row in group]
    plain = {name: list(map(dataclasses.asdict, group)) for name, group in results.items()}
    (folder / "results.json").write_text(json.dumps(plain, indent=1) + "\n")
    (folder / "results.md").write_text(table(rows))
    (folder / "chart.svg").write_text(chart(rows))


def table(rows: list[Row]) -> str:
    lines = [["Measurement", "hpk", "Baseline", "Ratio", "Target", "Met"], ["---"] * 6]
    for row in rows:
        ratio = f"{row.measured.median / row.baseline.median:.2f}" if row.baseline and row.baseline.median else ""
        verdict = {True: "yes", False: "no", None: ""}[row.met]
        lines.append(
            [row.name, _cell(row.measured, row.unit), _cell(row.baseline, row.unit), ratio, row.target, verdict]
        )
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def chart(rows: list[Row]) -> str:
    """The times that have a baseline. Each pair has its own scale."""
    pairs = [(row.name, row.measured, row.baseline) for row in rows if row.baseline and row.unit == "s"]
    shapes = []
    for index, (name, measured, baseline) in enumerate(pairs):
        top, scale = 24 + index * _GROUP, _BAR / max(measured.high, baseline.high)
        shapes.append(f'<text x="10" y="{top}" font-weight="bold">{escape(name.replace("`", ""))}</text>')
        shapes += _bar(top + 8, "hpk", "#326ce5", measured, scale)
        shapes += _bar(top + 30, "bare Slurm", "#9aa5b1", baseline, scale)
    height = 34 + len(pairs) * _GROUP
    shapes.append(
        f'<text x="10" y="{height - 14}" fill="#555">Medians; lines join the quartiles. Shorter is better.</text>'
    )
    size = f'width="{_WIDTH}" height="{height}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([start, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def _bar(top: int, label: str, colour: str, sample: Sample, scale: float) -> list[str]:
    low, high = _LEFT + sample.low * scale, _LEFT + sample.high * scale
    return [
        f'<text x="10" y="{top + 14}">{label}</text>',
        f'<rect x="{_LEFT}" y="{top}" width="{sample.median * scale:.0f}" height="18" fill="{colour}"/>',
        f'<path d="M{low:.0f} {top + 9}H{high:.0f}" stroke="black"/>',
        f'<text x="{high + 8:.0f}" y="{top + 14}">{_number(sample.median)} s</text>',
    ]


def _cell(sample: Sample | None, unit: str) -> str:
    if sample is None:
        return ""
    spread = f" ({_number(sample.low)} to {_number(sample.high)})" if len(sample.values) > 1 else ""
    return f"{_number(sample.median)} {unit}{spread}"


def _number(value: float) -> str:
    """Three figures, or all that stand before the point."""
    decimals = max(2 - math.floor(math.log10(abs(value))), 0) if value else 0
    return f"{value:,.{min(decimals, 3)}f}"
