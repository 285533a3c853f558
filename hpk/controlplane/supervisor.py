"""Keeps the components running and answering: `python -m hpk.controlplane.supervisor CLUSTER_DIR LEASE_NUMBER`.

It uses only the standard library, to stay small. SIGUSR1 makes it read its stop request now, and SIGTERM stops it and
leaves the jobs running. It outlives an upgrade of hpk, so the command lines in its configuration must go on working.
"""

import contextlib
import dataclasses
import errno
import fcntl
import logging
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
from dataclasses import field
from pathlib import Path

from hpk.base.backoff import Backoff
from hpk.base.frozen import frozen
from hpk.base.libc import prctl
from hpk.controlplane.diagnosis import SUPERVISOR
from hpk.controlplane.health import Endpoint, Health, endpoints
from hpk.controlplane.lease import BEAT, PAUSE_AFTER, ComponentState, Lease, Stop, StopRequest, this_process
from hpk.state.files import read_record
from hpk.state.layout import ClusterFolder
from hpk.state.volumes import remove_cluster

log = logging.getLogger("supervisor")

SIGNALS = {signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP}
LOG_SIZE = 5 << 20
PR_SET_PDEATHSIG = 1


@frozen
class Component:
    name: str
    argv: tuple[str, ...]
    env: dict[str, str] = field(default_factory=dict)
    inherit: bool = False  # it also gets the supervisor's environment
    after: str = ""  # a socket's path or a local port, which must listen before it starts
    sockets: tuple[str, ...] = ()  # in its working folder; it would not start with those of a killed run there
    grace: float = 10  # from SIGTERM to SIGKILL; 0 for one that has nothing to save
    stays: bool = False  # it runs on while the jobs are ended, so that how they ended can be recorded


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


class Supervised:
    """The process of one component."""

    def __init__(self, component: Component, log_file: Path, folder: Path, endpoint: Endpoint | None = None) -> None:
        self.component = component
        self.health = Health(0, None)
        self._endpoint = endpoint
        self.log = log_file
        self.process: subprocess.Popen[bytes] | None = None
        self.restarts = 0
        self._folder = folder
        self._started = self._due = 0.0
        self._backoff = Backoff(0.1, 10, 2.5)

    def tend(self) -> bool:
        """Start it if its time has come. True if it runs."""
        now = time.monotonic()
        if self.process and self.process.poll() is not None:
            code = self.process.returncode
            self._note(f"ended with status {code}" if code >= 0 else f"was ended by signal {_signal_name(-code)}")
            self._back_off(now)
        if not self.process and now >= self._due and _listens(self.component.after):
            self._started = now
            try:
                self.start()
            except OSError as error:
                self._note(f"could not be started: {error}")
                self._back_off(now)
        return self.process is not None

    def start(self) -> subprocess.Popen[bytes]:
        parent = os.getpid()

        def tie_to_parent() -> None:
            # An etcd that outlived its supervisor would share its files with the next control plane's.
            prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != parent:
                os._exit(1)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())

        for name in self.component.sockets:
            (self._folder / name).unlink(missing_ok=True)
        with self.log.open("ab") as output:
            self.process = subprocess.Popen(
                self.component.argv,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self._folder,
                env={**(os.environ if self.component.inherit else {}), **self.component.env},
                preexec_fn=tie_to_parent,
            )
        self.health.close()
        self.health = Health(self.process.pid, self._endpoint)
        log.info("started %s as process %d", self.component.name, self.process.pid)
        return self.process

    def check(self, elapsed: float) -> None:
        if self.process and (fault := self.health.check(elapsed)):
            self.restart(fault)

    def restart(self, why: str) -> None:
        if self.process:
            self._note(f"{why}, and is restarted")
            self.signal(signal.SIGKILL)  # Each component bears that, and one that hangs would not heed less.
            self.health.close()
            self.health = Health(0, None)

    def signal(self, number: int) -> None:
        if process := self.process:
            process.send_signal(number)

    def stop(self) -> None:
        if not self.process:
            return
        self.process.terminate()
        try:
            self.process.wait(self.component.grace)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self.process = None

    def _note(self, what: str) -> None:
        """It goes into the component's own log too, where it marks the end of a run."""
        log.warning("%s %s", self.component.name, what)
        with contextlib.suppress(OSError), self.log.open("a") as file:
            print(f"{SUPERVISOR}{self.component.name} {what}", file=file)

    def _back_off(self, now: float) -> None:
        if now - self._started > 10:
            self._backoff.reset()
        self.process, self._due = None, now + self._backoff.next()
        self.restarts += 1


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), str(number))


def rotate(path: Path) -> None:
    """A long log is copied and truncated, not renamed, since its process keeps it open."""
    with contextlib.suppress(OSError):
        if path.stat().st_size > LOG_SIZE:
            with contextlib.suppress(OSError):  # on a full disk, making room matters more
                shutil.copyfile(path, f"{path}.1")
            os.truncate(path, 0)


def _listens(address: str) -> bool:
    if not address:
        return True
    with socket.socket(socket.AF_INET if address.isdigit() else socket.AF_UNIX) as probe:
        probe.settimeout(1)
        return probe.connect_ex(("127.0.0.1", int(address)) if address.isdigit() else address) == 0


class Supervisor:
    def __init__(self, lease: Lease, config: SupervisorConfig) -> None:
        self._lease, self._config = lease, config
        self._endpoints = endpoints(lease.cluster) if lease.cluster.info.exists() else {}
        if config.parent:  # This etcd's data lies beside its socket, so it must never be restarted for a lost socket.
            self._endpoints.pop("etcd", None)
        self._held = -1  # a descriptor of the folder of sockets
        self._children = [self._child(component) for component in config.components]
        self._owner = dataclasses.replace(this_process(), job=config.job, api=config.api)
        self._recorded = False
        self._request = StopRequest()
        self._renew_at = config.renew_at
        self._beaten = time.monotonic()

    def run(self) -> None:
        self._lease.beat()
        self._lease.record(self._owner)
        for watch in (self._keep_beating, self._freeze_when_cut_off):
            threading.Thread(target=watch, daemon=True).start()
        self._stop(*self._serve())

    def _serve(self) -> tuple[Stop, str]:
        rotated = checked = time.monotonic()
        while True:
            with contextlib.suppress(OSError):
                self._request = self._lease.stop_request() or self._request
            if self._request.stop:
                return self._request.stop, ""
            if 0 < self._request.deadline <= time.time():
                return "drain", "it reached the end of cluster.lifetime"
            if self._orphaned():
                return "drain", "its `hpk run` was killed"
            if time.time() >= self._renew_at:
                self._renew()
            if problem := self._keep_sockets_folder():
                return "drain" if self._config.parent else "keep", problem
            # Time in which this process did not run, or in which it froze the components, is not their fault.
            elapsed, checked = min(time.monotonic() - checked, BEAT), time.monotonic()
            if checked - self._beaten < PAUSE_AFTER:
                for child in self._children:
                    child.check(elapsed)
            waiting = [child for child in self._children if not child.tend()]
            self._publish()
            if time.monotonic() - rotated > 60:
                rotated = time.monotonic()
                for path in self._lease.cluster.logs.glob("*.log"):
                    rotate(path)
            pause = BEAT if not waiting else 0.2 if any(child.restarts for child in self._children) else 0.02
            received = signal.sigtimedwait(SIGNALS, pause)
            if received and received.si_signo in (signal.SIGTERM, signal.SIGINT):
                return "drain" if self._config.parent else "keep", "its supervisor was told to end"

    def _stop(self, how: Stop, reason: str) -> None:
        log.info("stopping (%s): %s", how, reason or "as requested")
        self._owner, self._recorded = dataclasses.replace(self._owner, stopping=True), False
        self._publish()
        for child in reversed(self._children):
            if not child.component.stays:
                child.stop()
        if how == "drain" and not run_to_end(self._child(self._config.drain)):
            how, reason = "keep", "it could not end all jobs"
        for child in reversed(self._children):
            child.stop()
        shutil.rmtree(self._config.sockets, ignore_errors=True)
        _close_log()
        self._owner, self._recorded = dataclasses.replace(self._owner, ended=how, reason=reason), False
        self._publish()
        if self._orphaned():
            remove_cluster(self._lease.cluster)

    def _keep_sockets_folder(self) -> str:
        """Sites clean /tmp. Make the folder again if it is gone, and say what is wrong if that cannot be done."""
        path = self._config.sockets
        try:
            with contextlib.suppress(FileExistsError):
                os.mkdir(path, 0o700)
            found = os.lstat(path)
            if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
                return f"someone else has taken its folder {path}"
            if self._held >= 0 and os.path.samestat(found, os.fstat(self._held)):
                return ""
            former, self._held = self._held, os.open(path, os.O_RDONLY)
        except OSError as error:  # /tmp may be full for a moment.
            log.warning("cannot make %s again: %s", path, error)
            return ""
        with contextlib.suppress(OSError):
            fcntl.flock(self._held, fcntl.LOCK_SH | fcntl.LOCK_NB)  # systemd-tmpfiles leaves a locked folder alone.
        if former >= 0:
            os.close(former)
            for child in self._children:
                if isinstance(self._endpoints.get(child.component.name), str):
                    child.restart(f"has lost the folder {path}")
        return ""

    def _orphaned(self) -> bool:
        return self._config.parent not in (0, os.getppid())

    def _renew(self) -> None:
        try:
            self._renew_at = float(subprocess.check_output(self._config.renew, timeout=120))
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
            child.component.name: ComponentState(
                child.process.pid if child.process else 0, child.restarts, child.health.responding
            )
            for child in self._children
        }
        if components != self._owner.components or not self._recorded:
            self._owner, self._recorded = dataclasses.replace(self._owner, components=components), False
            with contextlib.suppress(OSError):  # the next round tries again
                self._lease.record(self._owner)
                self._recorded = True

    def _keep_beating(self) -> None:
        while True:
            time.sleep(BEAT)
            began = time.monotonic()
            try:
                self._lease.beat()
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ESTALE):
                    self._signal_all(signal.SIGKILL)
                    shutil.rmtree(self._config.sockets, ignore_errors=True)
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

    def _child(self, component: Component) -> Supervised:
        log_file, sockets = self._lease.cluster.log(component.name), Path(self._config.sockets)
        return Supervised(component, log_file, sockets, self._endpoints.get(component.name))


def run_to_end(child: Supervised) -> bool:
    """True if it succeeds within its grace."""
    try:
        return child.start().wait(child.component.grace) == 0
    except (OSError, subprocess.TimeoutExpired) as error:
        log.error("%s", error)
        child.signal(signal.SIGKILL)
        return False


def _close_log() -> None:
    """Once the lease has ended the state folder may be removed, which NFS does not allow while a file in it is open."""
    with open(os.devnull, "wb") as null:
        for descriptor in (1, 2):
            os.dup2(null.fileno(), descriptor)


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    lease = Lease(ClusterFolder(Path(sys.argv[1])), int(sys.argv[2]))
    config = read_record(lease.files.supervisor_config, SupervisorConfig)
    if config:
        Supervisor(lease, config).run()


if __name__ == "__main__":
    main()
