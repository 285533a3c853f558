"""What docs/tutorial.md takes from the internet: a base image, and Python packages."""

import shutil
import sys

from tests.images.build import image
from tests.images.root import Root, run

PACKAGE = "uncertainties==3.2.3"  # what the tutorial's Dockerfile installs


@image("python:3.12-slim", Cmd=["python"], Env=["PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels"])
def python(root: Root) -> None:
    """Debian's Python stands in. Its pip finds the package in the image, since the lab has no index."""
    root.debian("bash")
    root.python("pip", warm="import pip._internal.commands.install, pip._internal.resolution.resolvelib.resolver")
    next(root.path.glob("usr/lib/python3.*/EXTERNALLY-MANAGED")).unlink()
    run(sys.executable, "-m", "pip", "download", "--no-deps", "--dest", root / "wheels", PACKAGE)
    for unused in root.path.glob("usr/lib/*/gconv"):  # The test packs and unpacks the image three times.
        shutil.rmtree(unused)
