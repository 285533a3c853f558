"""What the probe job of `hpk doctor` runs on a compute node. Like the agent, it has only the standard library."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from hpk.base import subids
from hpk.base.filesystems import SHARED_FILESYSTEMS, filesystem_type
from hpk.base.frozen import frozen
from hpk.podnet.fastpath.start import is_default
from hpk.state.files import read_record, write_record
from hpk.tools.paths import Tools

REQUEST_FILE, RESULT_FILE = "question.json", "answer.json"
# Where sites keep scratch space, as runtime.scratch would name it.
_SCRATCH_FOLDERS = (
    *("$SLURM_TMPDIR", "$TMPDIR", "$LOCAL_SCRATCH", "/tmp", "/local", "/local/scratch", "/localscratch", "/lscratch"),
    *("/scratch/local", "/var/tmp", "$SCRATCH", "/scratch/$USER", "/scratch", "/dev/shm"),
)
# The sysctls that close user namespaces, each with the value that does so.
_SWITCHES = {
    "user.max_user_namespaces": "0",
    "kernel.unprivileged_userns_clone": "0",
    "kernel.apparmor_restrict_unprivileged_userns": "1",
}


@frozen
class ProbeRequest:
    tools: str
    folders: tuple[str, ...]  # The node must see these. Each holds a folder whose name is the token.
    token: str
    addresses: tuple[str, ...]
    port: int
    network_trial: tuple[str, ...]


@frozen
class Scratch:
    path: str
    type: str
    free: int | None  # None if the filesystem does not say
    noexec: bool

    @property
    def in_memory(self) -> bool:
        return self.type in ("tmpfs", "ramfs")

    @property
    def shared(self) -> bool:
        return self.type.startswith(SHARED_FILESYSTEMS)

    def has(self, size: int) -> bool:
        return self.free is None or self.free >= size

    @property
    def works(self) -> bool:
        return not self.noexec and self.has(256 << 20)


@frozen
class ProbeResult:
    """A field that is named after a facility holds why it does not work, or nothing if it does."""

    node: str
    system: str
    unseen: tuple[str, ...]
    parent: str
    apptainer_version: str
    apptainer: str
    user_namespaces: str
    network: str
    tun: bool
    fast_path: bool
    fuse: str
    overlay: str
    closed_by: str  # the sysctl that closes user namespaces, as NAME=VALUE
    site_apptainer: bool
    scratch: Scratch  # the one in use
    writable: tuple[Scratch, ...]  # the usual places for it that can be written
    many_users: str = ""


def _run(argv: Sequence[str | Path], cwd: Path | None = None) -> tuple[bool, str]:
    try:
        done = subprocess.run(argv, capture_output=True, text=True, errors="replace", timeout=60, cwd=cwd)
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    lines = (done.stdout + done.stderr).strip().splitlines()
    return not done.returncode, lines[-1][:300] if lines else f"exit status {done.returncode}"


def _obstacle(argv: Sequence[str | Path], cwd: Path | None = None) -> str:
    worked, said = _run(argv, cwd)
    return "" if worked else said


def _mounts(scratch: Path, tools: Tools) -> tuple[str, str]:
    """The obstacles to FUSE and to the kernel's overlay. The mounts and their processes end with their namespaces."""
    for name in ("lower", "upper", "work", "mounted"):
        (scratch / name).mkdir()
    inside = ("unshare", "-Ur", "--mount", "--pid", "--fork")
    fuse = _obstacle([tools.program("mksquashfs"), "lower", "image", "-processors", "1", "-mem", "64M"], scratch)
    fuse = fuse or _obstacle([*inside, tools.program("squashfuse_ll"), "image", "mounted"], scratch)
    try:
        os.setxattr(scratch / "upper", "user.hpk", b"trial")
    except OSError as error:
        return fuse, f"{scratch.parent} takes no user xattrs: {error.strerror}"
    layers = "lowerdir=lower,upperdir=upper,workdir=work,userxattr"
    return fuse, _obstacle([*inside, "mount", "-t", "overlay", "-o", layers, "overlay", "mounted"], scratch)


def _closed_by() -> str:
    for name, value in _SWITCHES.items():
        with contextlib.suppress(OSError):
            if Path("/proc/sys", *name.split(".")).read_text().strip() == value:
                return f"{name}={value}"
    return ""


def _scratch(name: str, folder: Path) -> Scratch:
    status = os.statvfs(folder)
    free = status.f_bavail * status.f_frsize if status.f_blocks else None
    return Scratch(name, filesystem_type(folder), free, bool(status.f_flag & os.ST_NOEXEC))


def _writable() -> Iterator[Scratch]:
    for name in _SCRATCH_FOLDERS:
        folder = Path(os.path.expandvars(name))
        with contextlib.suppress(OSError):
            if folder.is_absolute():
                os.rmdir(tempfile.mkdtemp(prefix="hpk-doctor.", dir=folder))
                yield _scratch(name, folder)


def _call_back(request: ProbeRequest) -> None:
    for address in request.addresses:
        with contextlib.suppress(OSError), socket.create_connection((address, request.port), 3) as connection:
            connection.sendall(request.token.encode())


def main() -> int:
    folder, scratch, parent = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]
    request = read_record(folder / REQUEST_FILE, ProbeRequest)
    assert request
    tools, system = Tools(Path(request.tools)), os.uname()
    _call_back(request)
    fuse, overlay = _mounts(scratch, tools)
    found, version = _run([os.environ["HPK_APPTAINER"], "--version"])
    result = ProbeResult(
        node=os.environ["HPK_NODE"],
        system=f"{system.machine}, Linux {system.release}",
        unseen=(
            *(path for path in request.folders if not Path(path, request.token).exists()),
            *([] if tools.installed() else [request.tools]),
        ),
        parent=os.environ["HPK_PARENT"],
        apptainer_version=version,
        apptainer=_obstacle([*parent, "true"]) if found else version,
        user_namespaces=_obstacle(["unshare", "-Urm", "true"]),
        network=_obstacle(request.network_trial),
        tun=os.access("/dev/net/tun", os.R_OK | os.W_OK),
        fast_path=is_default(),
        fuse=fuse,
        overlay=overlay,
        closed_by=_closed_by(),
        site_apptainer=os.environ["HPK_APPTAINER"] != str(tools.program("apptainer")),
        scratch=_scratch(str(scratch.parent), scratch),
        writable=tuple(_writable()),
        many_users=_obstacle([*subids.command(), "true"]).rpartition(f"{system.nodename}: ")[2],
    )
    write_record(folder / RESULT_FILE, result)
    return 0
