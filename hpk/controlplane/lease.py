"""The lease: which control plane owns a state folder. It uses no file locks, which shared filesystems may lack or fake.

Each start takes the next number under `owners/` by renaming a folder to it, which only one can do, and removes the
older ones. An owner that finds its folder gone has been replaced, and dies. Other hosts see from its heartbeat that it
lives, and stop it through its stop request. These files are rewritten in place: opening a file shows its newest
contents even on NFS, where a renamed one can lag by a minute, and it works on a full disk.
"""

import contextlib
import dataclasses
import os
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import field
from pathlib import Path
from typing import Literal, TypeVar

from hpk.base import records
from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.state.files import read_record
from hpk.state.layout import ClusterFolder, LeaseFolder
from hpk.state.lifetime import lease_numbers

BEAT = 2.0
PAUSE_AFTER = 8.0  # an owner that has not written its heartbeat for this long freezes its components
LEASE_SECONDS = 12.0  # and after this long another may take over
CLOCK_SKEW = 360.0  # Slurm itself fails when clocks differ by more
FILE_SIZE = 2048  # fixed, since another host may have the size in its cache

T = TypeVar("T")
Stop = Literal["", "drain", "keep"]  # end the jobs, or leave them running


@frozen
class ComponentState:
    pid: int = 0  # 0 while it does not run
    restarts: int = 0
    responding: bool = True


@frozen
class Owner:
    host: str
    machine: str  # the boot and the PID namespace in which `pid` has a meaning
    pid: int
    birth: str  # tells the process from a later one with its pid
    since: float
    job: str = ""  # the Slurm job of `hpk up --as-job`
    api: tuple[str, int] | None = None
    components: dict[str, ComponentState] = field(default_factory=dict)
    stopping: bool = False
    ended: Stop = ""
    reason: str = ""  # why it ended, if nobody asked it to


@frozen
class StopRequest:
    stop: Stop = ""
    deadline: float = 0  # when to drain; 0 for never


class OwnedError(HpkError):
    """Another control plane has the folder."""


class Lease:
    def __init__(self, cluster: ClusterFolder, number: int) -> None:
        self.cluster, self.number, self.files = cluster, number, cluster.lease(number)

    def owner(self) -> Owner | None:
        return _read(self.files.owner, Owner)

    def record(self, owner: Owner) -> None:
        _overwrite(self.files.owner, records.dumps(owner))

    def release(self, ended: Stop) -> None:
        with contextlib.suppress(OSError):
            self.record(dataclasses.replace(self.owner() or this_process(), ended=ended))

    def stop_request(self) -> StopRequest | None:
        return _read(self.files.stop_request, StopRequest)

    def set_stop_request(self, request: StopRequest) -> None:
        _overwrite(self.files.stop_request, records.dumps(request))

    def beat(self) -> None:
        """Raises FileNotFoundError once another has taken over."""
        _overwrite(self.files.heartbeat, repr(time.time()).encode())

    @contextlib.contextmanager
    def beating(self) -> Iterator[None]:
        """Keep the lease during long work, in a process that is not a supervisor."""
        done = threading.Event()

        def keep_beating() -> None:
            while not done.wait(BEAT):
                with contextlib.suppress(OSError):
                    self.beat()

        threading.Thread(target=keep_beating, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def alive(self, *, sure: bool = False) -> bool:
        """For an owner on another host, this can wait LEASE_SECONDS for a beat. `sure` allows for skewed clocks."""
        owner = self.owner()
        if owner and owner.ended:
            return False
        if owner and is_local(owner):
            return _birth(owner.pid) == owner.birth
        if owner and owner.api and self._api_answers(owner.api):
            return True
        first = self.heartbeat()
        age = time.time() - first
        end = time.monotonic() + (
            0 if age > CLOCK_SKEW else LEASE_SECONDS if sure else min(LEASE_SECONDS, LEASE_SECONDS - age)
        )
        while time.monotonic() < end:
            time.sleep(0.2)
            if (owner := self.owner()) and owner.ended:
                return False
            if self.heartbeat() != first:
                return self.files.root.exists()
        return False

    def heartbeat(self) -> float:
        try:
            return float(self.files.heartbeat.read_bytes())
        except (FileNotFoundError, ValueError):
            return 0

    def _api_answers(self, address: tuple[str, int]) -> bool:
        import ssl  # the supervisor never needs it

        try:
            tls = ssl.create_default_context(cafile=self.cluster.certificate("ca"))
            with socket.create_connection(address, 2) as plain, tls.wrap_socket(plain, server_hostname="kubernetes"):
                return True
        except OSError:
            return False


def newest_lease(folder: ClusterFolder) -> Lease | None:
    numbers = lease_numbers(folder)
    return Lease(folder, max(numbers)) if numbers else None


def live_owner(folder: ClusterFolder) -> Owner | None:
    lease = newest_lease(folder)
    return lease.owner() if lease and lease.alive() else None


def take(folder: ClusterFolder, request: StopRequest, job: str = "") -> Lease:
    """Become the owner, or raise OwnedError."""
    last = newest_lease(folder)
    if last and last.alive(sure=True):
        raise OwnedError(f"another control plane uses {folder.root}")
    lease = Lease(folder, last.number + 1 if last else 1)
    draft = LeaseFolder(folder.leases / f".{os.urandom(4).hex()}")
    draft.root.mkdir(mode=0o700, parents=True)
    try:
        draft.owner.write_bytes(records.dumps(dataclasses.replace(this_process(), job=job)).ljust(FILE_SIZE))
        draft.stop_request.write_bytes(records.dumps(request).ljust(FILE_SIZE))
        draft.heartbeat.write_text(repr(time.time()).ljust(FILE_SIZE))
        with contextlib.suppress(OSError):
            draft.root.rename(lease.files.root)
        won = not draft.root.exists()
    finally:
        shutil.rmtree(draft.root, ignore_errors=True)
    numbers = lease_numbers(folder)
    if not won or max(numbers) != lease.number:  # a slow start can win a number that was used and removed
        raise OwnedError(f"another control plane has just taken {folder.root}")
    for number in set(numbers) - {lease.number}:
        shutil.rmtree(folder.lease(number).root, ignore_errors=True)
    return lease


def this_process() -> Owner:
    return Owner(socket.gethostname(), _machine(), os.getpid(), _birth(os.getpid()), time.time())


def is_local(owner: Owner) -> bool:
    return owner.host == socket.gethostname() and owner.machine == _machine()


def _machine() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")


def _birth(pid: int) -> str:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return ""
    return "" if fields[0] in b"ZX" else fields[19].decode()


def _read(path: Path, kind: type[T]) -> T | None:
    for _ in range(3):  # the file may be read while it is being rewritten
        try:
            return read_record(path, kind)
        except records.BadRecordError:
            time.sleep(0.01)
    return None


def _overwrite(path: Path, data: bytes) -> None:
    with open(os.open(path, os.O_WRONLY), "wb") as file:
        file.write(data.ljust(FILE_SIZE))
