"""$HPK_HOME: a user's settings, tools, images and clusters."""

import codecs
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.config.cluster import ClusterInfo
from hpk.config.document import Change, parse_assignment, parse_settings, rewrite
from hpk.config.settings import Settings
from hpk.controlplane.folder import read_info
from hpk.controlplane.lease import live_owner
from hpk.state.files import write_atomically
from hpk.state.layout import ClusterFolder

MAX_CONFIG = 256 << 10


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
        return self.images_for(self.settings())

    def images_for(self, settings: Settings) -> Path:
        return settings.images.folder or self.root / "images"

    def settings(self, assignments: Sequence[str] = ()) -> Settings:
        """What config.yaml says, with the values of `--set` on top."""
        text, changes = self._text(), _changes(assignments)
        try:
            return parse_settings(text, self.root, changes)
        except HpkError as error:
            try:
                parse_settings(text, self.root)
            except HpkError as stored:
                if str(stored) in str(error):
                    raise HpkError(f"{self.config}: {error}") from error
            raise

    def remember(self, assignments: Sequence[str]) -> Settings:
        """Write the values of `--set` into config.yaml, unless one is not valid."""
        settings = self.settings(assignments)
        check_files(settings)
        self.create()
        if assignments:
            write_atomically(self.config.resolve(), rewrite(self._text(), _changes(assignments)).encode(), durable=True)
        return settings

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
        if not info or not live_owner(self.cluster):
            raise HpkError("the cluster is not running; start it with `hpk up`")
        return info

    def _text(self) -> str:
        try:
            with self.config.open("rb") as file:
                data = file.read(MAX_CONFIG + 1)
        except FileNotFoundError:
            return ""
        if len(data) > MAX_CONFIG:
            raise HpkError(f"{self.config} is larger than {MAX_CONFIG >> 10} KiB")
        try:
            wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            return data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
        except UnicodeError as error:
            raise HpkError(f"{self.config} is not UTF-8 text: {error}") from error


def check_files(settings: Settings) -> None:
    """Refuse settings that name a missing file. The cluster would start with them, but each pod would fail."""
    for key, path in (("runtime.template", settings.runtime.template), ("images.ca_file", settings.images.ca_file)):
        if path and not path.is_file():
            raise HpkError(f"{key}: there is no file {path}")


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
