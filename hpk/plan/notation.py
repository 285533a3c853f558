"""Slurm's way to write times."""

from hpk.config.units import parse_duration


def parse_time(text: str) -> int | None:
    """Seconds, or None for no limit. A bare number is minutes. Raises ValueError."""
    clean = text.strip().lower()
    if clean in ("unlimited", "infinite", "-1"):
        return None
    return (int(clean) * 60 if clean.isdigit() else parse_duration(clean)) or None
