"""Kubernetes label selectors."""

from collections.abc import Mapping

from hpk.base.records import Json


def selects(selector: Json, labels: Mapping[str, str]) -> bool:
    """An empty selector selects everything."""
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        meets(requirement, labels) for requirement in selector.get("matchExpressions", ())
    )


def meets(requirement: Json, labels: Mapping[str, str]) -> bool:
    value, values = labels.get(requirement["key"]), requirement.get("values", ())
    operator: str = requirement["operator"]
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    try:
        difference = int(value or "") - int(values[0])
    except (ValueError, IndexError):
        return False
    return difference > 0 if operator == "Gt" else difference < 0
