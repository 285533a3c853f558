"""What `hpk image` does with the image store of a home."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence

from hpk.base.records import BadRecordError
from hpk.commands.home import Home
from hpk.commands.launch import ensure_tools, tools_for
from hpk.commands.progress import Bar, step
from hpk.images.store import ImageStore
from hpk.model.plan import Image, Plan
from hpk.state.files import read_record

_REDRAW = 0.2  # seconds


def open_store(home: Home) -> ImageStore:
    return ImageStore(home.images, home.tools, home.settings())


def store_with_tools(home: Home, *, convert_here: bool = False) -> ImageStore:
    home.create()
    ensure_tools(home)
    settings = home.settings(["images.convert_as_job=false"] if convert_here else [])
    return ImageStore(home.images, tools_for(home, settings.tools.programs), settings)


async def pull_images(store: ImageStore, names: Sequence[str], show_id: Callable[[str], None]) -> None:
    for name in names:
        show_id((await pull_image(store, name)).id)


async def pull_image(store: ImageStore, name: str) -> Image:
    with step(f"Pull {name}"):
        pull, bar = asyncio.create_task(store.pull(name)), Bar()
        while (await asyncio.wait([pull], timeout=_REDRAW))[1]:
            if progress := store.progress(name):
                bar.show(progress.done, progress.total, str(progress))
        return pull.result()


def images_in_use(home: Home) -> set[str]:
    """The image files that the pods of any cluster in this home have."""
    paths: set[str] = set()
    for file in (*home.root.glob("*/pods/*/plan.json"), *home.root.glob("*/*/pods/*/plan.json")):
        with contextlib.suppress(BadRecordError):
            if plan := read_record(file, Plan):
                paths.update(plan.image_files())
    return paths
