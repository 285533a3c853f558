"""Looks into an image's file without mounting it."""

import re
from collections.abc import Sequence
from pathlib import Path

from hpk.agent.runtime.node import linux
from hpk.agent.runtime.processes import Children, HelperError
from hpk.base.libc import memfd_create
from hpk.model.plan import Image
from hpk.tools.paths import Tools

LARGEST_IN_MEMORY = 128 << 20


async def read_image(
    image: Image, flags: Sequence[str], paths: Sequence[str], tools: Tools, children: Children
) -> bool:
    """Run unsquashfs on some paths, and say whether it succeeded."""
    words = ["-no-xattrs", "-no-wildcards", "-follow", "-processors", "1", "-offset", str(image.offset), *flags]
    try:
        await children.run([tools.program("unsquashfs"), *words, image.path, *paths])
    except HelperError:
        return False
    return True


async def would_fill_memory(image: Image, folder: Path, tools: Tools, children: Children) -> bool:
    """Whether unpacking the image there would take much of the job's memory. Raises HelperError."""
    if not linux.is_in_memory(folder):
        return False
    command = [str(tools.program("unsquashfs")), "-lln", "-processors", "1", "-offset", str(image.offset), image.path]
    with open(memfd_create("listing"), "r+b") as listing:
        await children.run(command, output=listing.fileno())
        listing.seek(0)
        size = sum(int(found[1]) for line in listing if (found := re.match(rb"-\S+ +\S+ +(\d+) ", line)))
    return size > LARGEST_IN_MEMORY
