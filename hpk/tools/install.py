"""Installs the pinned programs. Safe to repeat, to interrupt, and to run twice at once."""

import contextlib
import errno
import fcntl
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.tools import conda
from hpk.tools.lock import Package, Pin, Release, read_lock
from hpk.tools.paths import USER_PROGRAMS, Tools
from hpk.tools.rpath import set_rpath
from hpk.tools.sources import Sources

Progress = Callable[[str], None]
DOWNLOADS_AT_ONCE = 3


def install(root: Path, progress: Progress = lambda text: None) -> Tools:
    """Writes nothing, and needs no network, where the programs are installed already."""
    tools = Tools(root)
    if not tools.installed():
        install_packages(read_lock(), tools.prefix, progress, finish=link_user_programs)
    if not tools.installed():
        raise HpkError(f"cannot read {tools.user_bin}; ask its owner to run: chmod -R a+rX {root}")
    return tools


def install_packages(
    pins: Sequence[Pin], prefix: Path, progress: Progress, finish: Callable[[Path], None] = lambda draft: None
) -> None:
    """Makes `prefix` from the pins' kept files, unless it exists. `finish` may add to it before it appears."""
    root = prefix.parent
    try:
        root.mkdir(parents=True, exist_ok=True)
        with exclusive(root / ".lock", progress):
            if prefix.exists():
                return
            downloads = root / ".downloads"
            downloads.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=downloads, prefix="draft-") as work:
                draft = Path(work, "prefix")
                _assemble(pins, downloads, draft, prefix, progress)
                finish(draft)
                _share(draft)
                draft.rename(prefix)
            shutil.rmtree(downloads, ignore_errors=True)
    except OSError as error:
        raise HpkError(
            f"cannot install hpk's programs in {root}: {error.strerror or error}. "
            "Set HPK_TOOLS to a folder that you can write to, that has 1 GB free, and that compute nodes see"
        ) from error


@contextlib.contextmanager
def exclusive(path: Path, progress: Progress) -> Iterator[None]:
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress("waiting for another install to end")
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            # Lustre can be mounted without locks. Hashes and the final rename still keep a damaged install out.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        yield


def _assemble(pins: Sequence[Pin], downloads: Path, draft: Path, prefix: Path, progress: Progress) -> None:
    for stale in downloads.glob("draft-*"):
        if stale != draft.parent:
            shutil.rmtree(stale, ignore_errors=True)
    sources, pool = Sources(downloads), ThreadPoolExecutor(DOWNLOADS_AT_ONCE)
    pins = sources.resolve(pins)
    try:
        archives = [pool.submit(sources.fetch, pin) for pin in pins]
        for number, (pin, archive) in enumerate(zip(pins, archives, strict=True), 1):
            progress(f"{pin.name} {pin.version} ({number} of {len(pins)})")
            if isinstance(pin, Release):
                _take_program(pin, archive.result(), draft)
            else:
                _unpack(pin, archive.result(), draft, prefix)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _unpack(package: Package, archive: Path, draft: Path, prefix: Path) -> None:
    """The programs find their libraries by $ORIGIN, so the folder can be moved."""
    whole = draft.with_name(package.name)
    conda.ask("extract", archive, whole)
    kept = {pattern: list(whole.glob(pattern)) for pattern in package.keep}  # first: glob misses dangling links
    for pattern, found in kept.items():
        if not found:
            raise HpkError(f"{package.filename} has no {pattern}")
        for path in found:
            target = draft / path.relative_to(whole)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
            if package.absolute_rpath and not target.is_symlink():
                set_rpath(target, prefix)
    shutil.rmtree(whole)


def _take_program(release: Release, download: Path, draft: Path) -> None:
    program = draft / "bin" / release.name
    program.parent.mkdir(parents=True, exist_ok=True)
    if release.member:
        with tarfile.open(download) as archive, program.open("wb") as file:
            content = archive.extractfile(release.member) if release.member in archive.getnames() else None
            if not content:
                raise HpkError(f"{release.url} has no {release.member}")
            shutil.copyfileobj(content, file)
    else:
        shutil.copyfile(download, program)
    program.chmod(0o755)


def link_user_programs(draft: Path) -> None:
    (draft / "user-bin").mkdir()
    for name in USER_PROGRAMS:
        (draft / "user-bin" / name).symlink_to(f"../bin/{name}")


def _share(draft: Path) -> None:
    """Make the programs readable whatever the umask. They are public, and the folder above decides who uses them."""
    for path in (draft, *draft.rglob("*")):
        if not path.is_symlink():
            path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
