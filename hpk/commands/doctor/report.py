"""The report of `hpk doctor --json`, which is meant to be sent to a site's support, and so holds no secrets."""

import importlib.metadata
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hpk.base.records import Json
from hpk.commands.doctor.finding import Finding
from hpk.config.settings import Settings
from hpk.model.flags import Flags, join_flags

HIDDEN = "(hidden)"
# Only what is named here is shown, so that a new setting or a site's own flag is hidden until someone has thought.
_SETTINGS = {
    "slurm": {"account", "partition", "qos", "time", "memory", "memory_form", "gpu_type", "gpu_form", "mpi"},
    "runtime": {"apptainer", "scratch", "parent", "users"},
    "network": {"mode", "fast_path", "pod_cidr", "service_cidr"},
    "images": {"compression", "convert_as_job"},
}
_FLAGS = re.compile(r"account|partition|qos|reservation|constraint|signal|gres|exclu.*|(time|mem|node|ntask|[cg]pu).*")
_SECRET_NAME = re.compile(r"token|secret|passw|key|jwt|credential|auth", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"""(\w+)=("[^"]*"|'[^']*'|[^\s,;'"]+)""")
_SECRET_SHAPE = re.compile(r"(?<=://)[^/\s]+(?=@)|\beyJ[\w-]+\.[\w-]+\.[\w-]+")
_SHORTEST = 6  # Shorter values, such as 1 or true, would blank out ordinary words.


def public_flags(flags: Flags) -> str:
    return join_flags({name: value if not value or _FLAGS.fullmatch(name) else "..." for name, value in flags.items()})


def make_report(
    findings: Sequence[Finding], settings: Settings, facts: Json, environment: Mapping[str, str]
) -> dict[str, Any]:
    report = {
        "ok": all(finding.level != "fault" for finding in findings),
        "hpk": importlib.metadata.version("hpk"),
        "login_node": {"name": platform.node(), "system": platform.platform(), "python": platform.python_version()},
        "findings": [{key: getattr(each, key) for key in ("topic", "level", "text", "advice")} for each in findings],
        "settings": settings.model_dump(mode="json", include=_SETTINGS),
        **facts,
    }
    secrets = sorted(
        {each for each in _secrets(settings, environment) if len(each) >= _SHORTEST}, key=len, reverse=True
    )
    return {key: _scrub(value, secrets) for key, value in report.items()}


def _secrets(settings: Settings, environment: Mapping[str, str]) -> Iterator[str]:
    """What Slurm or a job may have repeated in a message."""
    yield from (value for name, value in environment.items() if _SECRET_NAME.search(name))
    yield from settings.pods.env.values()
    flags = " ".join(
        (settings.slurm.flags, settings.images.convert_flags, *(each.flags for each in settings.slurm.routes))
    )
    for text in (settings.runtime.prologue, settings.slurm.rest_token_command, flags.replace("--export=", " ")):
        for name, value in _ASSIGNMENT.findall(text):
            if _SECRET_NAME.search(name):
                yield value.strip("'\"")


def _scrub(value: Any, secrets: Sequence[str]) -> Any:
    if isinstance(value, dict):
        return {key: _scrub(item, secrets) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_scrub(item, secrets) for item in value]
    if not isinstance(value, str):
        return value
    for secret in secrets:
        value = value.replace(secret, HIDDEN)
    return _SECRET_SHAPE.sub(HIDDEN, value)
