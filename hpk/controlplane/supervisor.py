"""Keeps the components running: `python -m hpk.controlplane.supervisor CLUSTER_DIR CLAIM`.

It imports only the standard library, to stay small. SIGUSR1 makes it read its request now, and SIGTERM stops it and
leaves the jobs running.
"""

import contextlib
import dataclasses
import errno
import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from hpk.base.frozen import frozen
from hpk.controlplane.child import Child, Component, rotate
from hpk.controlplane.owner import BEAT, PAUSE_AFTER, Lease, Process, Stop, StopRequest, this_process
from hpk.state.files import read_record
from hpk.state.layout import ClusterFolder
from hpk.state.volumes import remove_cluster

log = logging.getLogger("supervisor")

SIGNALS = {signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP}


@frozen
class SupervisorConfig:
    components: tuple[Component, ...]  # in the order of starting; they stop in reverse
    sockets: str  # the components' working folder, removed at the end
    drain: Component  # ends all jobs
    renew: tuple[str, ...]  # renews certificates, and prints when that is next due
    renew_at: float
    api: tuple[str, int] | None = None
    job: str = ""
    parent: int = 0  # the process that a temporary cluster belongs to; if that is killed, the cluster removes itself


def duties_file(claim: Lease) -> Path:
    return claim.root / "duties.json"


class Supervisor:
    def __init__(self, claim: Lease, duties: SupervisorConfig) -> None:
        self._claim, self._duties = claim, duties
        self._children = [self._child(component) for component in duties.components]
        self._owner = dataclasses.replace(this_process(), job=duties.job, api=duties.api)
        self._recorded = False
        self._orders = StopRequest()
        self._renew_at = duties.renew_at
        self._beaten = time.monotonic()

    def run(self) -> None:
        self._claim.beat()
        self._claim.record(self._owner)
        for watch in (self._keep_beating, self._freeze_when_cut_off):
            threading.Thread(target=watch, daemon=True).start()
        self._stop(*self._serve())

    def _serve(self) -> tuple[Stop, str]:
        rotated = time.monotonic()
        while True:
            with contextlib.suppress(OSError):
                self._orders = self._claim.stop_request() or self._orders
            if self._orders.stop:
                return self._orders.stop, ""
            if 0 < self._orders.deadline <= time.time():
                return "drain", "it reached the end of cluster.lifetime"
            if self._orphaned():
                return "drain", "its `hpk run` was killed"
            if time.time() >= self._renew_at:
                self._renew()
            waiting = [child for child in self._children if not child.tend()]
            self._publish()
            if time.monotonic() - rotated > 60:
                rotated = time.monotonic()
                for path in self._claim.cluster.logs.glob("*.log"):
                    rotate(path)
            pause = BEAT if not waiting else 0.2 if any(child.restarts for child in self._children) else 0.02
            received = signal.sigtimedwait(SIGNALS, pause)
            if received and received.si_signo in (signal.SIGTERM, signal.SIGINT):
                return "drain" if self._duties.parent else "keep", "its supervisor was told to end"

    def _stop(self, how: Stop, reason: str) -> None:
        log.info("stopping (%s): %s", how, reason or "as ordered")
        self._owner, self._recorded = dataclasses.replace(self._owner, stopping=True), False
        self._publish()
        for child in reversed(self._children):
            if not child.component.stays:
                child.stop()
        if how == "drain" and not run_to_end(self._child(self._duties.drain)):
            how, reason = "keep", "it could not end all jobs"
        for child in reversed(self._children):
            child.stop()
        shutil.rmtree(self._duties.sockets, ignore_errors=True)
        self._owner, self._recorded = dataclasses.replace(self._owner, ended=how, reason=reason), False
        self._publish()
        if self._orphaned():
            remove_cluster(self._claim.cluster)

    def _orphaned(self) -> bool:
        return self._duties.parent not in (0, os.getppid())

    def _renew(self) -> None:
        try:
            self._renew_at = float(subprocess.check_output(self._duties.renew, timeout=120))
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            log.error("cannot renew the certificates: %s", error)
            self._renew_at = time.time() + 60
            return
        log.info("renewed the certificates; restarting the components that hold them")
        for child in reversed(self._children):
            if child.component.name != "etcd":
                child.stop()

    def _publish(self) -> None:
        components = {
            child.component.name: Process(child.process.pid if child.process else 0, child.restarts)
            for child in self._children
        }
        if components != self._owner.components or not self._recorded:
            self._owner, self._recorded = dataclasses.replace(self._owner, components=components), False
            with contextlib.suppress(OSError):  # the next round tries again
                self._claim.record(self._owner)
                self._recorded = True

    def _keep_beating(self) -> None:
        while True:
            time.sleep(BEAT)
            began = time.monotonic()
            try:
                self._claim.beat()
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ESTALE):
                    self._signal_all(signal.SIGKILL)
                    shutil.rmtree(self._duties.sockets, ignore_errors=True)
                    log.error("the state folder is gone, or another control plane has taken it")
                    os._exit(1)
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # freezing would hide a full disk, not cure it
                    continue
            self._beaten = began

    def _freeze_when_cut_off(self) -> None:
        """Another host may take over from a silent owner, so this etcd must not write until it is known that none did.

        This has a thread of its own, which touches no file, since any other may hang on the filesystem.
        """
        frozen = False
        while True:
            time.sleep(BEAT)
            cut_off = time.monotonic() - self._beaten > PAUSE_AFTER
            if cut_off or frozen:
                self._signal_all(signal.SIGSTOP if cut_off else signal.SIGCONT)
            frozen = cut_off

    def _signal_all(self, number: int) -> None:
        for child in self._children:
            child.signal(number)

    def _child(self, component: Component) -> Child:
        return Child(component, self._claim.cluster.logs, Path(self._duties.sockets))


def run_to_end(child: Child) -> bool:
    """True if it succeeds within its grace."""
    try:
        return child.start().wait(child.component.grace) == 0
    except (OSError, subprocess.TimeoutExpired) as error:
        log.error("%s", error)
        child.signal(signal.SIGKILL)
        return False


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    claim = Lease(ClusterFolder(Path(sys.argv[1])), int(sys.argv[2]))
    duties = read_record(duties_file(claim), SupervisorConfig)
    if duties:
        Supervisor(claim, duties).run()


if __name__ == "__main__":
    main()
