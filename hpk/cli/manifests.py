"""Reading and applying the manifests of `hpk run`."""

import asyncio
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from hpk.base.errors import HpkError
from hpk.base.records import Json

MAX_PIPED = 64 << 20
Source = str | bytes  # a path or a URL for kubectl, or the content of a pipe, which can be read only once


def source_of(manifest: str) -> Source:
    path = manifest if os.path.exists(manifest) else os.path.expanduser(manifest.strip())
    if "://" in path or os.path.isfile(path) or os.path.isdir(path):
        return path
    if path != "-" and not os.path.exists(path):
        raise HpkError(f"there is no manifest {path}")
    with click.open_file(path, "rb") as pipe:
        content: bytes = pipe.read(MAX_PIPED + 1)
    if len(content) > MAX_PIPED:
        raise HpkError(f"the manifest {path} is larger than {MAX_PIPED >> 20} MiB")
    return content


async def apply(kubectl: Path, sources: Sequence[Source], scratch: Path, environment: dict[str, str]) -> list[Json]:
    """Returns the objects as they were stored."""
    argv = [str(kubectl), "apply", "--output=json", *_file_flags(sources, scratch)]
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*argv, env=environment, stdout=pipe, stderr=pipe)
    output, errors = await process.communicate()
    if process.returncode:
        raise HpkError(f"cannot apply the manifests: {errors.decode(errors='replace').strip()}")
    click.echo(errors, nl=False, err=True)
    applied = json.loads(output)
    return list(applied["items"]) if applied["kind"] == "List" else [applied]


def _file_flags(sources: Sequence[Source], scratch: Path) -> Iterator[str]:
    for number, source in enumerate(sources):
        path = source if isinstance(source, str) else str(scratch / f"manifest-{number}.yaml")
        if isinstance(source, bytes):
            Path(path).write_bytes(source)
        quoted = path.replace('"', '""')  # kubectl splits the value at commas, unless it is quoted as in CSV
        yield f'--filename="{quoted}"'
