"""What the site's modules have set for containers, which is how centres supply their own MPI to an image.

The batch script hides Apptainer's variables from the parent, which they would spoil, by putting a prefix before them.
"""

import csv
import os
import re
from collections.abc import Iterator, Mapping

from hpk.agent.runtime.interface import NotReadyError
from hpk.agent.runtime.node.paths import Bind
from hpk.model.plan import Container

_HIDDEN = ("HPK_SITE_SINGULARITY", "HPK_SITE_APPTAINER")  # the later wins, as in Apptainer
_TUNING = (
    *("FI_", "OFI_", "UCX_", "UCC_", "PSM2_", "PSM3_", "CXI_", "RDMAV_", "IBV_", "MLX5_"),
    *("NCCL_", "RCCL_", "GLOO_", "NVSHMEM_", "HCOLL_", "SHARP_", "MPICH_", "MV2_", "MVP_"),
)
_LIBRARIES = "/.singularity.d/libs"


def site_binds(job: Mapping[str, str]) -> list[Bind]:
    """`job` is the job's environment. Raises NotReadyError."""
    given = _hidden(job, "_")
    binds = [*_binds(given.get("BINDPATH", "")), *_binds(given.get("BIND", "")), *_mounts(given.get("MOUNT", ""))]
    binds += (Bind(path, f"{_LIBRARIES}/{os.path.basename(path)}", True) for path in _items(given, "CONTAINLIBS"))
    for bind in binds:
        if not (os.path.isabs(bind.source) and os.path.isabs(bind.target) and os.path.exists(bind.source)):
            message = f"runtime.prologue asks Apptainer to bind {bind.source!r} at {bind.target!r}"
            raise NotReadyError(
                "CreateContainerError", f"{message}, which needs absolute paths and a source that exists"
            )
    return list({bind.target: bind for bind in binds}.values())


def with_site_variables(container: Container, job: Mapping[str, str]) -> dict[str, str]:
    """The site's variables win over the image's, and the pod's own over both. Search paths are joined instead."""
    site = {name: value for name, value in job.items() if name.startswith(_TUNING)} | _hidden(job, "ENV_")
    of_image = set(container.image.env if container.image else ())
    own = {name: value for name, value in container.env.items() if f"{name}={value}" not in of_image}
    libraries = _LIBRARIES if _items(_hidden(job, "_"), "CONTAINLIBS") else ""
    before, after = f"{site.pop('PREPEND_PATH', '')}:{site.pop('PATH', '')}", site.pop("APPEND_PATH", "")
    paths = {
        "PATH": _joined(before, container.env.get("PATH", ""), after),
        "LD_LIBRARY_PATH": _joined(
            site.pop("LD_LIBRARY_PATH", ""), container.env.get("LD_LIBRARY_PATH", ""), libraries
        ),
    }
    return container.env | site | own | {name: value for name, value in paths.items() if value}


def _hidden(job: Mapping[str, str], kind: str) -> dict[str, str]:
    prefixes = (prefix + kind for prefix in _HIDDEN)
    return {name.removeprefix(each): value for each in prefixes for name, value in job.items() if name.startswith(each)}


def _items(given: Mapping[str, str], name: str) -> list[str]:
    return list(filter(None, map(str.strip, given.get(name, "").split(","))))


def _binds(text: str) -> Iterator[Bind]:
    """From SOURCE[:TARGET[:OPTIONS]], with commas between both the binds and one bind's options."""
    for item in filter(None, map(str.strip, re.split(r",(?!(?:ro|rw|nosuid|nodev|noexec)\b)", text))):
        source, target, options = [*item.split(":", 2), "", ""][:3]
        yield Bind(source, target or source, "ro" in options.split(","))


def _mounts(text: str) -> Iterator[Bind]:
    """From lines in the form of Docker's --mount."""
    for fields in filter(None, csv.reader(text.splitlines())):
        named = {key: value for key, _, value in (field.strip().partition("=") for field in fields)}
        source, target = named.get("source") or named.get("src"), named.get("destination") or named.get("dst")
        yield Bind(source or "", target or named.get("target", ""), "ro" in named or "readonly" in named)


def _joined(*paths: str) -> str:
    """A module may write $LD_LIBRARY_PATH for the image's own value, which is kept in any case."""
    folders = (folder for path in paths for folder in path.split(":") if folder and "$" not in folder)
    return ":".join(dict.fromkeys(folders))
