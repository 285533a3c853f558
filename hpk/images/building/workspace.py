"""The folder on scratch in which a user builds, one build at a time, and the running of a builder in it.

cache/    Buildah's layers, which let the next build reuse unchanged steps
work/     everything else; emptied after each build
"""

import collections
import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.images import space
from hpk.images.building import as_root
from hpk.state.files import remove_tree
from hpk.tools.install import exclusive
from hpk.tools.paths import Tools

# Cleaners of /tmp remove single files, commonly after ten days, which would damage a cached layer unnoticed.
_CACHE_LIFE = 7 * 86400
_PROXIES = ("http_proxy", "https_proxy", "ftp_proxy", "no_proxy")
_REMEMBERED_LINES = 1000


class BuilderError(HpkError):
    def __init__(self, lines: Sequence[str]) -> None:
        super().__init__(next((line for line in reversed(lines) if line.strip()), "the builder was killed"))
        self.lines = lines  # the end of its output


def scratch_base(configured: str) -> Path:
    """As in a job. On a login node, a variable of runtime.scratch may have no value, or its folder may not exist."""
    for text in (configured, "$SLURM_TMPDIR", "$TMPDIR"):
        folder = os.path.expandvars(text)
        if folder.startswith("/") and "$" not in folder:
            with contextlib.suppress(OSError):
                os.makedirs(folder, exist_ok=True)
                if os.access(folder, os.W_OK):
                    return Path(folder)
    return Path("/tmp")


@frozen
class Workspace:
    root: Path
    tools: Tools
    show: Callable[[str], None]  # takes each line of a builder's output

    @property
    def cache(self) -> Path:
        return self.root / "cache"

    @property
    def work(self) -> Path:
        return self.root / "work"

    def run(
        self,
        command: Sequence[str | Path],
        variables: Mapping[str, str | Path],
        *,
        folder: Path | None = None,
        watch: Callable[[str], None] | None = None,
    ) -> str:
        """Returns the last line of the output, which `watch` gets as it comes. The builder sees no user's settings."""
        proxies = {name: value for name, value in os.environ.items() if name.lower() in _PROXIES}
        path = f"{self.tools.runtime_bin}:{os.environ.get('PATH', os.defpath)}"
        kept = {
            name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONPATH") if name in os.environ
        }  # for Python
        own = {"PATH": path, "HOME": self.work, "TMPDIR": self.work, "XDG_RUNTIME_DIR": self.work, **variables}
        lines = collections.deque[str](maxlen=_REMEMBERED_LINES)
        with subprocess.Popen(
            [*as_root.command(self.tools.prefix / "lib/libseccomp.so.2"), *command],
            env=proxies | kept | {name: str(value) for name, value in own.items()},
            cwd=folder or self.work,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as builder:
            assert builder.stdout
            try:
                for line in builder.stdout:
                    lines.append(line.rstrip("\n"))
                    if watch:
                        watch(lines[-1])
                builder.wait()
            finally:
                builder.kill()
        if builder.returncode:
            raise BuilderError(lines)
        return lines[-1] if lines else ""


@contextlib.contextmanager
def open_workspace(base: Path, tools: Tools, show: Callable[[str], None], *, fresh: bool) -> Iterator[Workspace]:
    """With `fresh`, the cache is emptied."""
    if subprocess.run(["unshare", "-Urm", "true"], capture_output=True, check=False).returncode:
        raise HpkError("building needs user namespaces, which this node does not allow; try --as-job")
    workspace = Workspace(base / f"hpk-build.{os.uname().nodename}.{os.getuid()}", tools, show)
    workspace.root.mkdir(mode=0o700, exist_ok=True)
    found = workspace.root.lstat()
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise HpkError(f"{workspace.root} is not a private folder of yours; set TMPDIR to build elsewhere")
    with exclusive(workspace.root / "lock", lambda _: show("Waiting for another build on this node to end")):
        born = workspace.cache / "born"
        if fresh or not born.exists() or born.stat().st_mtime < time.time() - _CACHE_LIFE:
            remove_tree(workspace.cache)
            workspace.cache.mkdir()
            born.touch()
        remove_tree(workspace.work)
        workspace.work.mkdir()
        try:
            yield workspace
        except (HpkError, OSError) as error:
            if space.is_full(error) and str(base) in str(error):
                remove_tree(workspace.cache)
                raise HpkError(f"{error}\nThe build ran in {base}. Set runtime.scratch to a larger folder.") from None
            raise
        finally:
            remove_tree(workspace.work)
