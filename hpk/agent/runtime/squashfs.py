"""Looks into an image's file without mounting it."""

import re
from collections.abc import Sequence

from hpk.agent.runtime.processes import Children, HelperError
from hpk.base.libc import memfd_create
from hpk.model.plan import Image
from hpk.tools.paths import Tools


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


async def unpacked_size(image: Image, tools: Tools, children: Children) -> int:
    """The bytes in all its files. Raises HelperError."""
    command = [str(tools.program("unsquashfs")), "-lln", "-processors", "1", "-offset", str(image.offset), image.path]
    with open(memfd_create("listing"), "r+b") as listing:
        await children.run(command, output=listing.fileno())
        listing.seek(0)
        return sum(int(found[1]) for line in listing if (found := re.match(rb"-\S+ +\S+ +(\d+) ", line)))
