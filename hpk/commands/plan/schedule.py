"""How often a CronJob's schedule fires."""

import re
from datetime import date, timedelta

from hpk.base.units import parse_duration

_SHORT = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_NAMES = {
    name: str(number)
    for first, names in ((1, "jan feb mar apr may jun jul aug sep oct nov dec"), (0, "sun mon tue wed thu fri sat"))
    for number, name in enumerate(names.split(), first)
}
_RANGES = ((0, 59), (0, 23), (1, 31), (1, 12), (0, 6))
_PART = re.compile(r"(?:[*?]|(\d{1,2})(?:-(\d{1,2}))?)(?:/([1-9]\d{0,3}))?", re.ASCII)
_DAYS = [date(2001, 1, 1) + timedelta(number) for number in range(28 * 365 + 7)]  # The calendar repeats after these.


def runs_a_day(schedule: str) -> float:
    """On average. Raises ValueError."""
    text = re.sub(r"^(?:cron_)?tz=\S+\s+", "", schedule.strip().lower())
    if text.startswith("@every "):
        return 86400 / max(parse_duration(text.removeprefix("@every ")), 1)
    fields = re.sub(r"[a-z]+", lambda name: _NAMES.get(name[0], name[0]), _SHORT.get(text, text)).split()
    found = [_values(field, *limits) for field, limits in zip(fields, _RANGES, strict=False)]
    if len(fields) != len(_RANGES) or not all(found):
        raise ValueError(f"{schedule!r:.80} is not a schedule such as '0 3 * * *'")
    minutes, hours, days, months, weekdays = found
    # As in cron, a day needs to match only one of the two fields for days, unless either is a star.
    matches = all if {"*", "?", "*/1"} & {fields[2], fields[4]} else any
    fired = sum(day.month in months and matches((day.day in days, day.isoweekday() % 7 in weekdays)) for day in _DAYS)
    return len(minutes) * len(hours) * fired / len(_DAYS)


def _values(field: str, least: int, most: int) -> set[int]:
    """Empty if the field is not valid."""
    values: set[int] = set()
    for part in field.split(","):
        if not (match := _PART.fullmatch(part)):
            return set()
        first, last = int(match[1] or least), int(match[2] or (most if match[3] else match[1] or most))
        if not least <= first <= last <= most:
            return set()
        values.update(range(first, last + 1, int(match[3] or 1)))
    return values
