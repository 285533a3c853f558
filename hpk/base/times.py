"""Times as the Kubernetes API writes them."""

from datetime import UTC, datetime


def timestamp(seconds: float, *, micro: bool = False) -> str:
    precision = "microseconds" if micro else "seconds"
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec=precision).replace("+00:00", "Z")


def seconds_of(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()
