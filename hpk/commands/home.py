"""$HPK_HOME: a user's settings, tools, images and clusters."""

import codecs
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.config.cluster import ClusterInfo, Handover
from hpk.config.defaults import CLUSTERS, VARIABLES, Defaults, check_rest, exported_in, taken, with_exported
from hpk.config.document import Change, parse_assignment, parse_settings, read_changes, rewrite
from hpk.config.settings import Settings
from hpk.controlplane.folder import create, read_info
from hpk.controlplane.lease import live_owner
from hpk.state.files import write_atomically
from hpk.state.layout import ClusterFolder
from hpk.state.origin import is_copy

MAX_CONFIG = 256 << 10
SITE_CONFIG = Path("/etc/hpk/config.yaml")


@frozen
class Home:
    root: Path
    tools: Path

    @classmethod
    def find(cls) -> Self:
        root = _folder("HPK_HOME") or Path.home() / ".hpk"
        return cls(root, _folder("HPK_TOOLS") or root / "tools")

    @property
    def config(self) -> Path:
        return self.root / "config.yaml"

    @property
    def cluster(self) -> ClusterFolder:
        return ClusterFolder(self.root / "cluster")

    @property
    def runs(self) -> Path:
        return self.root / "runs"

    def joined(self, node: str) -> ClusterFolder:
        return ClusterFolder(self.root / "joined" / node / "cluster")

    @property
    def images(self) -> Path:
        return self.images_for(self._from_files((), find_defaults()))

    def images_for(self, settings: Settings) -> Path:
        return settings.images.folder or self.root / "images"

    def settings(self, assignments: Sequence[str] = (), defaults: Defaults | None = None) -> Settings:
        """From the top: the values of `--set`, config.yaml, the site's file, and Slurm's variables."""
        defaults = defaults or find_defaults()
        return with_exported(self._from_files(assignments, defaults), defaults.exported)

    def remember(self, assignments: Sequence[str]) -> Settings:
        """Write the values of `--set` into config.yaml, unless one is not valid."""
        settings = self.settings(assignments)
        check_files(settings)
        check_rest(settings)
        self.create()
        if assignments:
            write_atomically(
                self.config.resolve(), rewrite(_text(self.config) or "", _changes(assignments)).encode(), durable=True
            )
        return settings

    def adopt(self, settings: Settings, *, as_job: bool) -> list[str]:
        """Keep this shell's defaults for hand-overs between jobs. Returns lines that say what was taken from it."""
        from hpk.slurm.open import read_handover  # It imports asyncio, which most commands do without.

        folder, defaults = self.cluster, find_defaults()
        if folder.control_job.exists():
            before = handover.slurm.cluster if (handover := read_handover(folder)) else ""
            if before != settings.slurm.cluster:
                raise HpkError(
                    f"the control plane's jobs are on {f'the cluster {before}' if before else 'the default cluster'}; "
                    f"set slurm.cluster or {CLUSTERS} as before, or end them with `hpk down`"
                )
        if as_job or folder.control_job.exists():
            create(folder)
            handover = Handover(defaults=defaults, slurm=settings.slurm)
            write_atomically(folder.handover, handover.model_dump_json(indent=1).encode(), durable=True)
        lines = [f"The site's settings are from {defaults.site_file}."] if defaults.site_file else []
        used = taken(self._from_files((), defaults).slurm, defaults.exported) if defaults.exported else {}
        if used:
            lines.append(f"Took {', '.join(f'{name}={value}' for name, value in used.items())} from the environment.")
        for name, value in defaults.exported.items():
            if name not in used and getattr(settings.slurm, VARIABLES[name]) != value:
                lines.append(f"Ignored {name}={value}, since the settings name the {VARIABLES[name]}.")
        return lines

    def create(self) -> None:
        try:
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            problem = "" if os.access(self.root, os.W_OK) else "Permission denied"
        except OSError as error:
            problem = error.strerror or str(error)
        if problem:
            raise HpkError(f"cannot write to {self.root}: {problem}. Set HPK_HOME to a folder that all nodes share.")

    def running(self) -> ClusterInfo:
        info = read_info(self.cluster)
        if not info or not live_owner(self.cluster) or is_copy(self.cluster):  # A copy has the original's lease.
            raise HpkError("the cluster is not running; start it with `hpk up`")
        return info

    def _from_files(self, assignments: Sequence[str], defaults: Defaults) -> Settings:
        """An error names the lowest file that has it."""
        text, changes, site = _text(self.config) or "", _changes(assignments), defaults.site_file
        try:
            below = read_changes(defaults.site_text, site.parent) if site else []
        except HpkError as error:
            raise HpkError(f"{site}: {error}") from error
        try:
            return parse_settings(text, self.root, changes, below)
        except HpkError as error:
            for file, own in ((site, ""), (self.config, text)):
                try:
                    parse_settings(own, self.root, below=below)
                except HpkError as stored:
                    if shared := [part for part in str(stored).split("; ") if part in str(error)]:
                        raise HpkError(f"{file}: {'; '.join(shared)}") from error
            raise


def find_defaults() -> Defaults:
    named = os.environ.get("HPK_SITE_CONFIG", "").strip()
    file = Path(os.path.abspath(os.path.expanduser(named))) if named else SITE_CONFIG
    text = _text(file)
    if named and text is None:
        raise HpkError(f"HPK_SITE_CONFIG names {file}, but there is no such file")
    return Defaults(exported=exported_in(os.environ), site_file=file if text else None, site_text=text or "")


def _text(path: Path) -> str | None:
    """None if there is no such file."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG + 1)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise HpkError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > MAX_CONFIG:
        raise HpkError(f"{path} is larger than {MAX_CONFIG >> 10} KiB")
    try:
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
    except UnicodeError as error:
        raise HpkError(f"{path} is not UTF-8 text: {error}") from error


def check_files(settings: Settings) -> None:
    """Refuse settings that name a missing file. The cluster would start with them, but each pod would fail."""
    for key, path in (("runtime.template", settings.runtime.template), ("images.ca_file", settings.images.ca_file)):
        if path and not path.is_file():
            raise HpkError(f"{key}: there is no file {path}")
    if settings.tools.programs:
        from hpk.tools import own

        own.check(settings.tools.programs)


def _changes(assignments: Sequence[str]) -> list[Change]:
    return [change for assignment in assignments for change in parse_assignment(assignment, Path.cwd())]


def _folder(variable: str) -> Path | None:
    value = os.environ.get(variable, "").strip()
    if ":" in value:
        raise HpkError(f"{variable} cannot hold a colon, since KUBECONFIG and PATH are split there")
    folder = Path(os.path.abspath(os.path.expanduser(value))) if value else None
    if folder and os.path.isfile(folder):
        raise HpkError(f"{variable} must name a folder, but {folder} is a file")
    return folder
