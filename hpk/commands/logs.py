"""`hpk logs`: reads the logs of the control plane's components."""

import os
import time
from collections.abc import Iterator

from hpk.base.errors import HpkError
from hpk.state.layout import ClusterFolder

ALIASES = {"kube-apiserver": "apiserver", "kube-controller-manager": "controller-manager", "scheduler": "controllers"}


def log_lines(folder: ClusterFolder, component: str | None, tail: int | None, *, follow: bool) -> Iterator[str]:
    paths = {path.stem: path for path in sorted(folder.logs.glob("*.log"))}
    if not paths:
        raise HpkError("there are no logs yet; start the cluster with `hpk up`")
    if component:
        name = ALIASES.get(component.strip().lower(), component.strip().lower())
        if name not in paths:
            raise HpkError(f"there is no component {component!r}; choose from {', '.join(paths)}")
        paths = {name: paths[name]}
    elif tail is None:
        tail = 20
    offsets = dict.fromkeys(paths, 0)
    while True:
        for name, path in paths.items():
            with path.open("rb") as file:
                rotated = os.fstat(file.fileno()).st_size < offsets[name]
                start = file.seek(0 if rotated else offsets[name])
                lines = [line for line in file if line.endswith(b"\n") or not follow]
            offsets[name] = start + sum(map(len, lines))
            for line in lines if tail is None else lines[max(len(lines) - tail, 0) :]:
                yield ("" if component else f"{name}: ") + line.decode(errors="replace").rstrip("\n")
        if not follow:
            return
        tail = None
        time.sleep(0.5)
