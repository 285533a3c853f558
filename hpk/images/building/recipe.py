"""Finds the file that says what to build, and tells which kind it is."""

import codecs
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from hpk.base.errors import HpkError
from hpk.base.frozen import frozen

Kind = Literal["dockerfile", "definition", "conda", "pip"]
_USUAL_NAMES = (
    *("Dockerfile", "dockerfile", "Containerfile", "*.def", "Apptainer", "Singularity"),
    *("environment.yml", "environment.yaml", "requirements.txt"),
)
_MAX_SIZE = 2**20


@frozen
class Recipe:
    kind: Kind
    file: Path
    text: str
    context: Path
    arguments: Mapping[str, str]

    def failure(self, line: int | None, step: str, cause: str) -> HpkError:
        return HpkError(f"{self.file}, line {line}: {step:.300}\n{cause}" if line else f"{self.file}: {cause}")


def read_recipe(context: Path, file: Path | None, arguments: Mapping[str, str]) -> Recipe:
    """`context` may be the file itself."""
    if not file and context.is_file():
        context, file = context.parent, context
    if not context.is_dir():
        raise HpkError(f"the context, {context}, is not a folder")
    if file and not file.exists() and (context / file).exists():
        file = context / file
    file = file or _find(context)
    text = _read(file)
    return Recipe(_kind(file, text), file, text, context.resolve(), arguments)


def _find(context: Path) -> Path:
    for pattern in _USUAL_NAMES:
        match sorted(context.glob(pattern)):
            case [file]:
                return file
            case [first, second, *_]:
                raise HpkError(f"{context} has both {first.name} and {second.name}; choose one with -f")
    raise HpkError(f"{context} has no Dockerfile, *.def, environment.yml or requirements.txt; name a file with -f")


def _read(file: Path) -> str:
    try:
        with file.open("rb") as opened:
            data = opened.read(_MAX_SIZE + 1)
        if len(data) > _MAX_SIZE:
            raise HpkError(f"{file} is larger than {_MAX_SIZE >> 20} MiB")
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes `pip freeze >FILE`
        return data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise HpkError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeError as error:
        raise HpkError(f"{file} is not UTF-8 text: {error}") from None


def _kind(file: Path, text: str) -> Kind:
    if file.suffix.lower() in (".yml", ".yaml"):
        return "conda"
    if re.search(r"^[ \t]*bootstrap[ \t]*:", text, re.IGNORECASE | re.MULTILINE) and not re.search(
        r"^FROM[ \t]+[^:\s]", text, re.MULTILINE
    ):
        return "definition"
    is_dockerfile = re.search(r"^[ \t]*FROM[ \t]", text, re.IGNORECASE | re.MULTILINE)
    return "pip" if file.suffix.lower() in (".txt", ".in") and not is_dockerfile else "dockerfile"
