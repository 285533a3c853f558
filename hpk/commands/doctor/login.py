"""The checks of the host that `hpk doctor` runs on: the home, and the limits that a control plane would be under."""

import contextlib
import fcntl
import resource
import shutil
import tempfile
from pathlib import Path

from hpk.base.filesystems import filesystem_type
from hpk.base.units import format_duration, format_size
from hpk.commands.doctor.finding import Finding
from hpk.commands.home import Home

GIB = 1 << 30
# The least that the control plane is known to start with.
ADDRESS_SPACE, MEMORY, TASKS, FILES = 2 * GIB, 600 << 20, 64, 1024
AS_JOB = "Run the control plane with `hpk up --as-job`."


def check_home(home: Home) -> Finding:
    usage = shutil.disk_usage(home.root)
    text = f"{home.root} ({filesystem_type(home.root)}, {format_size(usage.free)} free)"
    try:
        with tempfile.TemporaryFile(dir=home.root) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        advice = "etcd needs flock, if only within one host (Lustre's localflock will do). Move HPK_HOME."
        return Finding("Home", "fault", f"cannot lock a file in {text}: {error.strerror}", advice)
    if usage.free < GIB:
        advice = "Tools, etcd and a few images need over 1Gi. Make room, or move HPK_HOME."
        return Finding("Home", "limit", text, advice)
    if usage.total <= 25 * GIB and home.images.is_relative_to(home.root):
        advice = "A few large images would fill it. Set images.folder and volumes.folder to project storage."
        return Finding("Home", "limit", text, advice)
    return Finding("Home", "ok", text)


def own_limits() -> dict[str, int]:
    """This process's limits, by the names that people know them by. Those that are unlimited are left out."""
    kinds = {"v": resource.RLIMIT_AS, "t": resource.RLIMIT_CPU, "u": resource.RLIMIT_NPROC, "n": resource.RLIMIT_NOFILE}
    limits = {f"ulimit -{letter}": resource.getrlimit(kind)[0] for letter, kind in kinds.items()}
    with contextlib.suppress(OSError):
        limits |= cgroup_limits(Path("/proc/self/cgroup").read_text(), Path("/sys/fs/cgroup"))
    return {name: value for name, value in limits.items() if 0 <= value < 1 << 60}


def cgroup_limits(membership: str, root: Path) -> dict[str, int]:
    """The lowest limits on memory and tasks of a process's cgroups and their ancestors, in version 1 or 2."""
    files = {"memory.max": "memory", "memory.limit_in_bytes": "memory", "pids.max": "tasks"}
    limits: dict[str, int] = {}
    for _, controllers, path in (line.split(":", 2) for line in membership.splitlines()):
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            for file, name in files.items():
                with contextlib.suppress(OSError, ValueError):
                    value = int((root / controllers / folder / file).read_text())
                    limits[name] = min(value, limits.get(name, value))
    return limits


def check_limits(limits: dict[str, int]) -> Finding:
    """Whether the control plane does start under them is left to the trial pod."""
    least = {"ulimit -v": ADDRESS_SPACE, "memory": MEMORY, "ulimit -u": TASKS, "tasks": TASKS, "ulimit -n": FILES}
    units = {"ulimit -v": format_size, "memory": format_size, "ulimit -t": format_duration}

    def show(name: str, value: int) -> str:
        return f"{name} {units.get(name, str)(value)}"

    notable = {name: value for name, value in limits.items() if name in units or value < 4096}
    text = ", ".join(show(*limit) for limit in notable.items()) or "none that matter"
    if low := [show(name, value) for name, value in least.items() if limits.get(name, value) < value]:
        return Finding("Login limits", "limit", text, f"The control plane may need {' and '.join(low)}. {AS_JOB}")
    advice = []
    if "ulimit -t" in limits:
        advice.append(f"A part of the control plane that has used that CPU time is ended and restarted. {AS_JOB}")
    if limits.get("memory", 2 * GIB) < 2 * GIB:
        advice.append("That leaves little memory to convert images with. Set images.convert_as_job=true.")
    return Finding("Login limits", "limit" if advice else "ok", text, " ".join(advice))
