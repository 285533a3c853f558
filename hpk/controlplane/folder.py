"""Making a state folder, and reading what the last start left in it."""

import errno
import os
import shutil
import tempfile

from pydantic import ValidationError

from hpk.base.errors import HpkError
from hpk.config.cluster import ClusterInfo
from hpk.state.files import write_atomically
from hpk.state.layout import FORMAT, ClusterFolder

ETCD_ROOM = 64 << 20
_WITHOUT_ROOM = "The API may be down until there is room; pods run on."


def check_format(folder: ClusterFolder) -> None:
    try:
        text = folder.format.read_text(errors="replace").strip()
    except FileNotFoundError:
        return
    if not (text.isascii() and text.isdigit()):
        raise HpkError(f"{folder.format} is damaged: it should hold a version number, such as {FORMAT}")
    if int(text) > FORMAT:
        raise HpkError(
            f"{folder.root} has format {text}, from a newer hpk; this one reads up to {FORMAT}. "
            "Upgrade hpk, or set HPK_HOME to another folder."
        )


def create(folder: ClusterFolder) -> None:
    check_format(folder)
    for path in (folder.root.parent, folder.root, folder.pki, folder.logs, folder.pods):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.root.chmod(0o700)
    if not folder.format.exists():
        write_atomically(folder.format, f"{FORMAT}\n".encode(), durable=True)


def lack_of_room(folder: ClusterFolder) -> str:
    """Says that the disk is full, or nothing. It writes a file, since a quota shows only then, and no log can tell."""
    try:
        with tempfile.TemporaryFile(dir=folder.root, buffering=0) as file:
            for _ in range(4):
                file.write(os.urandom(16 << 10))
            os.fsync(file.fileno())
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return f"The disk or quota of {folder.root} is full ({error.strerror}). {_WITHOUT_ROOM}"
    if shutil.disk_usage(folder.root).free < ETCD_ROOM:
        return f"The disk of {folder.root} is nearly full. {_WITHOUT_ROOM}"
    return ""


def cluster_id(folder: ClusterFolder) -> str:
    """The id has a file of its own, so that the cluster still knows its jobs if cluster.json is damaged."""
    path = folder.id
    if not path.exists() or not path.read_text().strip():
        previous = previous_info(folder)
        write_atomically(path, (previous.id if previous else os.urandom(4).hex()).encode(), durable=True)
    return path.read_text().strip()


def settle_etcd(folder: ClusterFolder, *, copy: bool) -> None:
    """With `copy`, etcd gets new files, on which a host that crashed or was cut off holds no lock and no descriptor."""
    new, old = folder.etcd.with_suffix(".new"), folder.etcd.with_suffix(".old")
    if new.exists() and not folder.etcd.exists():  # the last start died between the two renames
        new.rename(folder.etcd)
    for leftover in (new, old):
        shutil.rmtree(leftover, ignore_errors=True)
    if copy and folder.etcd.exists():
        try:
            shutil.copytree(folder.etcd, new, ignore=shutil.ignore_patterns("*.tmp"), copy_function=_copy_durably)
        except OSError:  # no room; the old files serve too, once the filesystem has dropped the locks
            shutil.rmtree(new, ignore_errors=True)
            return
        folder.etcd.rename(old)
        new.rename(folder.etcd)
        shutil.rmtree(old, ignore_errors=True)


def _copy_durably(source: str, target: str) -> None:
    with open(shutil.copy(source, target), "rb") as file:
        os.fsync(file.fileno())


def read_info(folder: ClusterFolder) -> ClusterInfo | None:
    """None if the cluster was never started."""
    check_format(folder)
    try:
        return ClusterInfo.model_validate_json(folder.info.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError as error:
        problem = error.errors()[0]["msg"]
        raise HpkError(f"{folder.info} is damaged ({problem}); `hpk up` writes it again") from error


def previous_info(folder: ClusterFolder) -> ClusterInfo | None:
    """As `read_info`, but a damaged file counts as none, since a start writes it again."""
    check_format(folder)
    try:
        return read_info(folder)
    except HpkError:
        return None
