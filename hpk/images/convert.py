"""The process that turns layers into a SIF file: `python -m hpk.images.convert RECIPE`."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from hpk.base import records
from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.images import flatten, owners, sif
from hpk.images.errors import PullError

_MAX_THREADS = 4  # a login node is shared
_COMPRESSION = {"zstd": ("-Xcompression-level", "3"), "gzip": ("-Xcompression-level", "4"), "lz4": ()}


@frozen
class Recipe:
    layers: tuple[flatten.Layer, ...]
    config: str  # JSON, for sif.Sif.config
    architecture: str
    compression: str
    max_size: int
    sqfstar: str
    output: str
    owners: bool = True  # False if the layers have root's in the place of the true ones


def convert(recipe: Recipe) -> None:
    tree = flatten.survey(recipe.layers, recipe.max_size)
    command = [
        *(recipe.sqfstar, "-quiet", "-no-progress", "-exit-on-error", "-no-xattrs", "-mem", "128M"),
        *("-comp", recipe.compression, *_COMPRESSION[recipe.compression]),
        *("-processors", str(min(len(os.sched_getaffinity(0)), _MAX_THREADS))),
        *owners.PACKER_FLAGS,
        *("-root-mode", f"{tree.root.mode:o}", "-root-time", str(tree.root.mtime)),
        *("-offset", str(sif.SQUASHFS_OFFSET), recipe.output),
    ]
    # The environment is empty because SOURCE_DATE_EPOCH would change the files' times.
    with tempfile.TemporaryFile(dir=Path(recipe.output).parent) as log:
        packer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env={}, bufsize=2**16)
        assert packer.stdin
        try:
            with contextlib.suppress(BrokenPipeError), packer.stdin:
                flatten.write(tree, recipe.layers, recipe.max_size, packer.stdin)
        except BaseException:
            packer.kill()
            raise
        finally:
            code = packer.wait()
        if code:
            log.seek(0)
            said = " ".join(log.read(2000).decode(errors="replace").split())
            raise PullError(f"sqfstar ended with {code}: {said or 'is the disk or quota full, or memory limited?'}")
    sif.finish(Path(recipe.output), recipe.config.encode(), recipe.architecture)
    if recipe.owners:
        owners.set_aside(Path(recipe.output))


def main() -> None:
    os.nice(5)
    try:
        convert(records.loads(Recipe, Path(sys.argv[1]).read_bytes()))
    except MemoryError:
        sys.exit("there is too little memory here: set images.convert_as_job=true")
    except (HpkError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
