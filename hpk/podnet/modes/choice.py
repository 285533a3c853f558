"""Which network mode a cluster starts in. It never waits for a compute node to find out."""

import contextlib
import subprocess
from typing import Literal

from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.base.python import module_command
from hpk.config.cluster import NetworkChoice
from hpk.config.settings import Settings
from hpk.state.files import read_record, write_record
from hpk.state.layout import ClusterFolder


@frozen
class Finding:
    """Whether a compute node allowed the overlay, when a pod or `hpk doctor` last tried."""

    node: str
    obstacle: str = ""  # why the overlay cannot be had there; empty if it can


def remember(folder: ClusterFolder, finding: Finding) -> None:
    folder.network.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_record(folder.network_finding, finding)


def choose(settings: Settings, folder: ClusterFolder) -> NetworkChoice:
    network = settings.network
    mode, reason = _best(settings, folder) if network.mode == "auto" else (network.mode, "set by network.mode")
    return NetworkChoice(mode=mode, reason=reason, headless=network.services == "headless" or mode == "host")


def local_obstacle() -> str:
    """Why this host does not allow the overlay, or nothing if it does."""
    try:
        done = subprocess.run(
            module_command("hpk.podnet.trial"), capture_output=True, text=True, timeout=60, check=False
        )
    except subprocess.TimeoutExpired:
        return "making a network namespace took over a minute"
    return (done.stdout.strip() or f"the trial ended with status {done.returncode}") if done.returncode else ""


def _best(settings: Settings, folder: ClusterFolder) -> tuple[Literal["overlay", "cni", "host"], str]:
    finding = None
    with contextlib.suppress(HpkError):  # A damaged file counts as none.
        finding = read_record(folder.network_finding, Finding)
    where, obstacle = (f"node {finding.node}", finding.obstacle) if finding else ("this host", local_obstacle())
    if not obstacle:
        return "overlay", f"{where} allows user and network namespaces"
    return "cni" if settings.network.cni else "host", f"{where} does not allow the overlay: {obstacle}"
