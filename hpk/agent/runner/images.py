"""The images that a forker keeps mounted, so that its pods share one mount and what the kernel has cached of it."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

from hpk.agent.runtime.node import linux
from hpk.agent.runtime.rootfs import fuse_options, mount_name
from hpk.model.plan import Image
from hpk.tools.paths import Tools

KEPT = 8
_PATIENCE = 10  # seconds for squashfuse to mount an image


class SharedImages:
    """A mount lasts while a pod uses it, also after the forker has dropped it or has ended."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._mounted: dict[Path, None] = {}  # the one that was used last comes last
        self._failed: set[Path] = set()

    def offer(self, image: Image, tools: Tools) -> None:
        """If this fails, the pod's agent mounts or unpacks the image itself, and names any trouble."""
        with contextlib.suppress(OSError):
            target = self.folder / mount_name(image)
            if target in self._failed:
                return
            if not os.path.ismount(target):
                self._drop(target)
                self._mount(image, target, tools)
            self._mounted.pop(target, None)
            self._mounted[target] = None
            for old in list(self._mounted)[:-KEPT]:
                self._drop(old)

    def _mount(self, image: Image, target: Path, tools: Tools) -> None:
        self.folder.mkdir(0o700, exist_ok=True)
        target.mkdir(exist_ok=True)
        # It stays in the foreground, and so in the job's process tree.
        command = tools.program("squashfuse_ll"), "-f", "-o", fuse_options(image), image.path, target
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env={})
        deadline = time.monotonic() + _PATIENCE
        while not os.path.ismount(target):
            if server.poll() is not None or time.monotonic() > deadline:
                server.kill()
                self._failed.add(target)
                return
            time.sleep(0.002)

    def _drop(self, target: Path) -> None:
        self._mounted.pop(target, None)
        with contextlib.suppress(OSError):
            linux.unmount(target)
