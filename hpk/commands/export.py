"""`hpk image export` and `hpk image push`."""

import asyncio
import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

from hpk.base.errors import HpkError
from hpk.base.units import format_size
from hpk.commands.home import Home
from hpk.commands.image import store_with_tools
from hpk.commands.launch import tools_for
from hpk.commands.progress import Bar, step, warn
from hpk.images import export, names, owners
from hpk.images.building.workspace import scratch_base
from hpk.images.push import push
from hpk.model.plan import Image
from hpk.tools.paths import Tools


def export_image(home: Home, name: str, file: Path | None) -> None:
    """To standard output, unless there is a `file`."""
    image = _find(home, name)
    with step(f"Export {name}"), _output(file) as out:
        if file and file.suffix.lower() == ".sif":
            with open(image.path, "rb") as source:
                shutil.copyfileobj(source, out)
        else:
            with _layout(home, image) as layout:
                export.write_archive(layout, None if names.sif_path(name) else names.parse(name), out)


def push_image(home: Home, name: str, target: str) -> str:
    """Returns the name with its digest."""
    reference, bar = names.parse(target), Bar()
    if reference.pinned:
        raise HpkError("the target of a push needs a tag, not a digest; write it like registry.example.org/me/tool:1.0")
    with step(f"Push {reference}"), _layout(home, _find(home, name)) as layout:

        def show(sent: int) -> None:
            bar.show(sent, layout.layer.size, f"{format_size(sent)} of {format_size(layout.layer.size)}")

        asyncio.run(push(layout, reference, home.settings().images, show))
    return str(reference.at(layout.manifest.digest))


def _find(home: Home, name: str) -> Image:
    if image := store_with_tools(home).find(name):
        return image
    raise HpkError(f"there is no image {name}; `hpk image list` shows what there is")


@contextlib.contextmanager
def _layout(home: Home, image: Image) -> Iterator[export.Layout]:
    settings = home.settings()
    unsquashfs = Tools(tools_for(home, settings.tools.programs)).program("unsquashfs")
    with tempfile.TemporaryDirectory(prefix="hpk-export.", dir=scratch_base(settings.runtime.scratch)) as work:
        table = owners.true_table(Path(image.path))
        if table and any(table):
            owners.copy_with(table, Path(image.path), Path(work, "image.sif"))
            image = replace(image, path=f"{work}/image.sif")
        elif not table and image.user.partition(":")[0] not in ("", "0", "root"):
            warn(f"its files all belong to root, so under Docker its user {image.user} cannot change them")
        yield export.write_layout(image, Path(work, "layout"), unsquashfs, compress=True)


@contextlib.contextmanager
def _output(file: Path | None) -> Iterator[IO[bytes]]:
    """A regular file appears whole or not at all."""
    if not file or (file.exists() and not file.is_file()):
        with file.open("wb") if file else contextlib.nullcontext(sys.stdout.buffer) as out:
            yield out
        return
    file = Path(os.path.realpath(file))  # A link stays, and /dev/stdout leads to the file that it was redirected to.
    draft = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        with draft.open("wb") as out:
            yield out
        draft.replace(file)
    except OSError as error:
        raise HpkError(f"cannot export to {file}: {error.strerror or error}") from None
    finally:
        draft.unlink(missing_ok=True)
