"""Argo's two images, from the static programs in $ARGO_DIR. Like the published ones, they have no shell."""

import shutil
from pathlib import Path

from tests.images.build import Recipe, image
from tests.images.root import Root


def argo_image(folder: Path, program: str, user: str = "") -> Recipe:
    @image(f"quay.io/argoproj/{program}:v4.1.2", folder / program, Entrypoint=[program], User=user)
    def fill(root: Root) -> None:
        shutil.rmtree(root / "busybox")
        root.copy(folder / program, f"/bin/{program}")

    return fill
