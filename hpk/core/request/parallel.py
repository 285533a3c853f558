"""Pods whose main container runs once for each MPI rank."""

import shlex
from collections.abc import Mapping

from hpk.base.records import Json
from hpk.core.podspec.sources import main_container
from hpk.core.request.annotations import PREFIX
from hpk.core.request.job import JobRequest
from hpk.model.cause import RefusedError
from hpk.model.plan import Parallel

_MAX_FLAGS = 16 << 10
# These would take the ranks' output away from the log, or start them somewhere else.
_RESERVED = {"--output", "-o", "--error", "-e", "--input", "-i", "--pty", "--multi-prog", "--jobid", "--test-only", ":"}


def is_parallel(request: JobRequest) -> bool:
    has_flags = "mpi-flags" in request.annotations or "mpiexec-flags" in request.annotations
    return has_flags or request.resources.tasks > 1 or request.resources.nodes > 1


def parallel_for(pod: Json, request: JobRequest) -> Parallel | None:
    """None for an ordinary pod. Raises RefusedError."""
    given = request.annotations
    once = _choice(given, "launch", "ranks", "once") == "once"
    pod_network = _choice(given, "network", "host", "pod") == "pod"
    if not is_parallel(request):
        return None
    main = next(container for container in pod["spec"]["containers"] if container["name"] == main_container(pod))
    nodes = request.resources.nodes
    borrowed = None if "mpi-flags" in given else given.get("mpiexec-flags")
    if once or (borrowed or "").lower() == "true":  # Other bridges take "true" to mean no launcher.
        return Parallel(main["name"], "once", (), nodes, pod_network, not pod_network)
    if main.get("stdin") or main.get("tty"):
        raise _refusal(f"launch must be once for container {main['name']} to have stdin or tty: ranks have neither")
    # The other containers keep the pod network, and its Services, unless the ranks must be found at the pod's address.
    alone = len(pod["spec"]["containers"]) == 1 and not pod["spec"].get("initContainers")
    host_network = not pod_network and (alone or _listens(main))
    if borrowed is not None:
        return Parallel(main["name"], "mpiexec", _words(borrowed), nodes, pod_network, host_network)
    return Parallel(main["name"], "srun", _srun_flags(given), nodes, pod_network, host_network)


def _listens(container: Json) -> bool:
    probes = (container.get(f"{kind}Probe") or {} for kind in ("startup", "liveness", "readiness"))
    handlers = (*probes, *(container.get("lifecycle") or {}).values())
    dialled = (kind in handler for handler in handlers for kind in ("httpGet", "tcpSocket", "grpc"))
    return bool(container.get("ports")) or any(dialled)


def _srun_flags(given: Mapping[str, str]) -> tuple[str, ...]:
    flags = _words(given.get("mpi-flags", ""))
    if flags and not flags[0].startswith("-"):
        raise _refusal(f"mpi-flags holds options for srun, and {flags[0]!r} is not one")
    for word in flags:
        if (name := word.partition("=")[0] if word.startswith("--") else word[:2]) in _RESERVED:
            raise _refusal(f"mpi-flags cannot hold {name}, since hpk starts the ranks and collects their output")
    return flags


def _choice(given: Mapping[str, str], name: str, default: str, other: str) -> str:
    value = given.get(name, "").lower() or default
    if value not in (default, other):
        raise _refusal(f"{name} must be {default} or {other}, not {given[name][:100]!r}")
    return value


def _words(text: str) -> tuple[str, ...]:
    if len(text) > _MAX_FLAGS or "\0" in text:
        raise _refusal(f"mpi-flags is longer than {_MAX_FLAGS} characters, or holds a NUL")
    try:
        return tuple(shlex.split(text.replace("\\\r\n", " ").replace("\\\n", " ")))
    except ValueError as error:
        raise _refusal(f"mpi-flags cannot be split into words: {error}") from None


def _refusal(message: str) -> RefusedError:
    return RefusedError("InvalidFlags", f"annotation {PREFIX}{message}")
