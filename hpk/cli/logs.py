"""`hpk logs`."""

import os
import time

import click

from hpk.base.errors import HpkError
from hpk.cli.ui import say
from hpk.commands.home import Home

ALIASES = {"kube-apiserver": "apiserver", "kube-controller-manager": "controller-manager", "scheduler": "controllers"}


@click.command()
@click.argument("component", required=False)
@click.option("-f", "--follow", is_flag=True, help="Go on printing new lines.")
@click.option("-n", "--tail", type=click.IntRange(0), help="How many lines. Default: all of one component, 20 of each.")
def command(component: str | None, follow: bool, tail: int | None) -> None:
    """Show the log of one component, or the end of each one's.

    The components are etcd, apiserver, controller-manager, coredns, controllers, kubelet and supervisor.
    For a pod's log, use `kubectl logs`.
    """
    paths = {path.stem: path for path in sorted(Home.find().cluster.logs.glob("*.log"))}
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
                say(("" if component else f"{name}: ") + line.decode(errors="replace").rstrip("\n"))
        if not follow:
            return
        tail = None
        time.sleep(0.5)
