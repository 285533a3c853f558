"""What keeps a restored backup from undoing what has happened since it was made. Every function here blocks.

A pod that is newer than the backup has a folder but no object, which otherwise means that it was deleted. So
`hpk restore` marks every folder as spared, and the kubelet releases those whose pods it finds. A pod that has run and
been removed since has an object but no folder, which otherwise means that it has yet to run. So removals are recorded.
"""

import contextlib
import errno
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from hpk.state import notices
from hpk.state.layout import ClusterFolder, pod_of

_TOPIC = "spared-jobs"
_LISTED = 20
_RECORD_SIZE = 4 << 20  # two such files hold the last 110,000 to 220,000 pods


def spare_all(folder: ClusterFolder) -> None:
    folder.spared.mkdir(mode=0o700, exist_ok=True)
    for path in folder.pods.glob("*"):
        (folder.spared / pod_of(path.name)).touch(0o600)


def uids(folder: ClusterFolder) -> set[str]:
    try:
        return set(os.listdir(folder.spared))
    except FileNotFoundError:
        return set()


def release(folder: ClusterFolder, known: Iterable[str]) -> None:
    for uid in known:
        with contextlib.suppress(OSError):  # The next kubelet tries again.
            (folder.spared / uid).unlink()


def announce(folder: ClusterFolder, jobs: list[str], ended: Iterable[str]) -> None:
    """`jobs` are the ids of those that are alive. The pods that have `ended` lose their plans, which hold Secrets."""
    for plan in (plan for uid in ended for plan in _plans(folder, uid)):
        with contextlib.suppress(OSError):
            plan.unlink()
    if not jobs:
        notices.withdraw(folder, _TOPIC)
        return
    listed = ", ".join(job or "?" for job in jobs[:_LISTED]) + (", ..." if jobs[_LISTED:] else "")
    text = f"{len(jobs)} job(s) that the restored backup does not know are left alone: {listed}."
    notices.post(folder, _TOPIC, f"{text} `scancel` or `hpk down` ends them.")


def require_unused(folder: ClusterFolder, volume: str) -> None:
    """Raise OSError while a spared pod mounts the volume. Kubernetes cannot protect it, as it knows no such pod."""
    for uid in uids(folder):
        for plan in _plans(folder, uid):
            with contextlib.suppress(FileNotFoundError):
                if volume.encode() in plan.read_bytes():
                    raise OSError(errno.EBUSY, f"pod {uid}, which `hpk restore` left alone, still uses the volume")


def _plans(folder: ClusterFolder, uid: str) -> list[Path]:
    """Those of all the pod's terms."""
    return [folder.pod(key).plan for key in (uid, *(path.name for path in folder.pods.glob(f"{uid}.*")))]


def record_removal(folder: ClusterFolder, uid: str) -> None:
    with open(os.open(folder.removed, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab", buffering=0) as file:
        file.write(f"{uid}\n".encode())
        if file.tell() > _RECORD_SIZE:
            folder.removed.replace(folder.removed.with_suffix(".1"))


def bar_reruns(folder: ClusterFolder, restored: Collection[str]) -> None:
    """Give each of these pods that was removed a taken lock, which tells the kubelet that it has run."""
    for path in (folder.removed, folder.removed.with_suffix(".1")):
        with contextlib.suppress(FileNotFoundError):
            for pod in (folder.pod(uid) for uid in path.read_text(errors="replace").split() if uid in restored):
                pod.root.mkdir(mode=0o700, parents=True, exist_ok=True)
                pod.lock.touch(0o600)
