"""What a container's root is made of on a node without user namespaces.

As a rule it is an unpacked copy of the image. On a scratch folder that is in memory, a large copy would use up the
job's memory, so Apptainer mounts the image itself, and only a few of its paths are unpacked.
"""

import os
from pathlib import Path

from hpk.agent.runtime.processes import Children
from hpk.agent.runtime.rootfs import unpack
from hpk.agent.runtime.squashfs import read_image, would_fill_memory
from hpk.model.plan import Container, Image
from hpk.tools.paths import Tools


async def fill_root(
    container: Container, image: Image, root: Path, tools: Tools, children: Children
) -> tuple[str, ...] | None:
    """None if `root` has the whole image. Otherwise, its folders that are to be bound over the mounted image."""
    if not await would_fill_memory(image, root.parent, tools, children):
        await unpack(image, root, tools, children)
        return None
    root.mkdir()
    writable = [] if container.security.read_only_root else ["/tmp"]
    await read_image(image, ["-force", "-dest", str(root)], ["etc/passwd", "etc/group"], tools, children)
    if shared := [*writable, *(image.volumes or ())]:
        await read_image(image, ["-force", "-dest", str(root)], shared, tools, children)
    working_dir = os.path.join("/", container.working_dir)
    if working_dir != "/" and not await read_image(image, ["-match", "-ls"], [working_dir], tools, children):
        shared.append(working_dir)
    return tuple(shared)
