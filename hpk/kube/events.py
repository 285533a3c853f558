"""The body of an Event."""

from hpk.base.records import Json
from hpk.base.times import timestamp


def event_body(
    about: Json, suffix: str, reason: str, message: str, *, warning: bool, source: Json, when: float
) -> Json:
    """`about` refers to an object of the core API. The Event's name is that object's, with `suffix`."""
    return {
        "metadata": {"name": f"{about['name'][:200].rstrip('.-')}.{suffix}"},
        "involvedObject": {"apiVersion": "v1", **about},
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message,
        "source": source,
        "reportingComponent": source["component"],
        "reportingInstance": source.get("host", ""),
        "firstTimestamp": timestamp(when),
        "lastTimestamp": timestamp(when),
        "count": 1,
    }
