"""What `hpk image` does with the image store of a home."""

import contextlib
import time
from collections.abc import Callable, Sequence

from hpk.base.records import BadRecordError
from hpk.base.units import format_size
from hpk.commands.home import Home
from hpk.commands.launch import ensure_tools, tools_for
from hpk.commands.progress import detail, step
from hpk.images.store import ImageStore
from hpk.model.plan import Plan
from hpk.state.files import read_record

_PROGRESS_INTERVAL = 2  # seconds


def open_store(home: Home) -> ImageStore:
    return ImageStore(home.images, home.tools, home.settings())


def store_with_tools(home: Home) -> ImageStore:
    home.create()
    ensure_tools(home)
    settings = home.settings()
    return ImageStore(home.images, tools_for(home, settings.tools.programs), settings)


async def pull_images(store: ImageStore, names: Sequence[str], show_id: Callable[[str], None]) -> None:
    for name in names:
        with step(f"Pull {name}"):
            image = await store.pull(name, progress=_progress())
        show_id(image.id)


def images_in_use(home: Home) -> set[str]:
    """The image files that the pods of any cluster in this home have."""
    paths: set[str] = set()
    for file in (*home.root.glob("*/pods/*/plan.json"), *home.root.glob("*/*/pods/*/plan.json")):
        with contextlib.suppress(BadRecordError):
            if plan := read_record(file, Plan):
                paths.update(container.image.path for container in plan.containers if container.image)
    return paths


def _progress() -> Callable[[int, int], None]:
    shown = start = time.monotonic()

    def show(done: int, total: int) -> None:
        nonlocal shown
        if time.monotonic() - shown > _PROGRESS_INTERVAL or (done == total and shown > start):
            shown = time.monotonic()
            detail(f"{format_size(done)} of {format_size(total)}" + ("; converting" if done == total else ""))

    return show
