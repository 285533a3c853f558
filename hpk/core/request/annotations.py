"""The annotations that steer a pod's job: ours, and the spellings of other bridges."""

import difflib
from collections.abc import Mapping

from hpk.base.frozen import frozen
from hpk.model.cause import Cause, RefusedError
from hpk.model.flags import FlagError, Flags, merge_flags, parse_flags, read_words

PREFIX = "slurm-job.hpk.io/"
JOB_ID = f"{PREFIX}id"
_ONE_FLAG = ("partition", "account", "qos", "time", "constraint")
_NAMES = (
    "flags",
    *_ONE_FLAG,
    "gang",
    "mpi-flags",
    "mpiexec-flags",
    "launch",
    "network",
    "fast-path",
    "users",
    "fabric",
    "pool",
    "flavor",
    "continue",
    "id",
    "ends-at",
)
# Other bridges' spellings, with the lowest precedence first.
# Their mpi-flags are options for the host's mpiexec, where ours are for srun.
_BORROWED = {
    "slurm-job/flags": "flags",
    "slurm-job.knoc.io/flags": "flags",
    "slurm-job.knoc.io/mpi-flags": "mpiexec-flags",
    "slurm-job.vk.io/flags": "flags",
    "slurm-job.vk.io/mpi-flags": "mpiexec-flags",
    "slurm-job.vk.io/flavor": "flavor",
    "slurm.hpk.io/flags": "flags",
}
_SPELLINGS = _BORROWED | {PREFIX + name: name for name in _NAMES}
_OTHER_BRIDGES = ("slurm-job.knoc.io/", "slurm-job.vk.io/", "slurm-job/", "interlink.eu/")
_INSTEAD = {
    "image-root": "write the image's whole path, or use the images.mirrors setting",
    "pre-exec": "use an init container, or the runtime.prologue setting",
    "singularity-mounts": "use hostPath volumes",
    "enroot-mounts": "use hostPath volumes",
}


@frozen
class Annotations:
    values: dict[str, str]  # by short name, whatever the spelling
    flags: Flags
    warnings: tuple[Cause, ...]


def read_annotations(pod: Mapping[str, str], namespace: Mapping[str, str]) -> Annotations:
    """The pod's annotations override its Namespace's. Raises RefusedError."""
    values: dict[str, str] = {}
    layers: list[Flags] = []
    warnings: list[Cause] = []
    for given, owner in ((namespace, "the Namespace's annotation"), (pod, "annotation")):
        # `flags` comes after the annotations for single flags, so it wins over them.
        for key in sorted((key for key in _SPELLINGS if key in given), key=lambda key: _SPELLINGS[key] == "flags"):
            name, value = _SPELLINGS[key], given[key].lstrip("\ufeff").strip()
            values[name] = value
            try:
                layers.append(_flags(name, value))
            except FlagError as error:
                raise RefusedError("InvalidFlags", f"{owner} {key}: {error}") from None
        unknown = (key for key in given if key not in _SPELLINGS)
        warnings += (
            Cause("IgnoredAnnotation", f"{owner} {key} is ignored; {advice}")
            for key in unknown
            if (advice := _advice(key))
        )
    return Annotations(values, merge_flags(*layers), tuple(warnings[:10]))


def _flags(name: str, value: str) -> Flags:
    if name == "flags":
        return parse_flags(value)
    return read_words([f"--{name}={value}"]) if name in _ONE_FLAG and value else {}


def _advice(key: str) -> str:
    """What to write instead of an unknown annotation. Empty if it is not meant for a Slurm bridge."""
    prefix, _, name = key.partition("/")
    if not key.startswith(_OTHER_BRIDGES) and not (prefix.endswith(".hpk.io") and prefix.startswith("slurm")):
        return ""
    near = difflib.get_close_matches(name.lower(), _NAMES, n=1, cutoff=0.7)
    if near:
        return f"did you mean {PREFIX}{near[0]}?"
    ours = f"hpk reads {PREFIX}flags, {PREFIX}mpi-flags and {', '.join(_ONE_FLAG)} under the same prefix"
    return f"{_INSTEAD[name]}; {ours}" if name in _INSTEAD else ours
