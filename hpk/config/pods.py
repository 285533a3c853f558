"""Settings for the Node and for every pod."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from hpk.config.base import Duration, Section, Size

_HOST = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*"
_LABEL = r"[A-Za-z0-9](?:[-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?"


def _node_name(text: str) -> str:
    if len(text) > 63 or not re.fullmatch(_HOST, text.lower()):
        raise ValueError(f"{text!r:.80} cannot name a Node; use up to 63 letters, digits, dashes and dots")
    return text.lower()


def _labels(labels: dict[str, str]) -> dict[str, str]:
    """The API server would refuse the Node, and the cluster would not start."""
    for key, value in labels.items():
        if not re.fullmatch(rf"(?:(?=.{{,253}}/){_HOST}/)?{_LABEL}", key) or not re.fullmatch(f"(?:{_LABEL})?", value):
            raise ValueError(f"{f'{key}={value}'!r:.80} is not a label; write it like example.org/site=north-1")
    return labels


def _variables(variables: dict[str, str]) -> dict[str, str]:
    for name, value in variables.items():
        if not re.fullmatch(r"[!-<>-~]+", name) or "\0" in value:
            raise ValueError(f"{name!r:.80} cannot be a variable; write the map like {{NAME: value}}")
    return variables


class NodeSettings(Section):
    name: Annotated[str, AfterValidator(_node_name)] = "hpk-kubelet"
    """The name of the Node."""
    labels: Annotated[dict[str, str], AfterValidator(_labels)] = Field(default_factory=dict)
    """Labels to add to the Node."""


class PodSettings(Section):
    env: Annotated[dict[str, str], AfterValidator(_variables)] = Field(default_factory=dict)
    """Variables to add to every container. A pod's own variables win."""
    log_size: Size = Field(default=10 << 20, ge=4096)
    """The size at which a container's log rotates."""
    log_files: int = Field(default=5, ge=2)
    """How many log files each run of a container keeps."""
    keep_finished: Duration = 7 * 86400
    """How long a finished pod's logs are kept, if the pod is not deleted before."""
    shutdown_grace: Duration = 10
    """The longest grace period that `hpk down` gives a pod."""
    file_lag: Duration = 60
    """The longest that a file may take to appear on another node."""
