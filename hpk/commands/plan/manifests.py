"""Reads manifests as kubectl does, without a cluster."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from hpk.base.errors import HpkError
from hpk.base.records import Json
from hpk.commands.run import MAX_PIPED, source_of

_MOST_VALUES = 5_000_000  # A few lines of aliases can stand for billions.
_SUFFIXES = (".yaml", ".yml", ".json")


class _Loader(yaml.CSafeLoader):
    """Most scalars stay text, since PyYAML would read the time 4:00:00 as a number, and fail on a plain `=`."""


_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE|yes|Yes|YES|no|No|NO",
    "int": "[-+]?(?:0|[1-9][0-9]{0,18})",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})\\Z"), None)


def read_objects(manifest: str) -> Iterator[Json]:
    """From a file, a folder, or `-` for stdin. Lists are unpacked, and fields that are null are left out."""
    source = source_of(manifest)
    if isinstance(source, bytes):
        yield from parse_objects(source, "stdin" if manifest.strip() == "-" else manifest)
        return
    if "://" in source:
        raise HpkError(f"hpk plan reads no URLs; try `curl -sL {source} | hpk plan -f -`")
    path = Path(source)
    files = sorted(each for each in path.iterdir() if each.suffix in _SUFFIXES) if path.is_dir() else [path]
    if path.is_dir() and (path / "Chart.yaml").exists():
        raise HpkError(f"{path} is a chart; try `helm template {path} | hpk plan -f -`")
    for file in files:
        if file.stat().st_size > MAX_PIPED:
            raise HpkError(f"the manifest {file} is larger than {MAX_PIPED >> 20} MiB")
        yield from parse_objects(file.read_bytes(), str(file))


def parse_objects(data: bytes, origin: str) -> list[Json]:
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8")
        text = re.sub("(?m)^\ufeff", "", text)  # Files that were joined with cat have one each.
        budget = iter(range(_MOST_VALUES))
        return [each for document in _documents(text) for each in _unpacked(_without_nulls(document, budget), origin)]
    except UnicodeError as error:
        raise HpkError(f"{origin} is not UTF-8 text: {error}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = ". Pass a chart through `helm template` first" if "{{" in text else ""
        raise HpkError(f"{origin}{line} is not valid YAML: {error.problem}{advice}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise HpkError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from None
    except (RecursionError, OverflowError):
        raise HpkError(f"{origin} is nested too deeply, or its aliases stand for too much") from None


def _documents(text: str) -> list[Any]:
    """jq prints one JSON object after another, which is no YAML."""
    documents, decoder, blank = [], json.JSONDecoder(), re.compile(r"\s*")
    try:
        at = 0
        while (at := blank.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            document, at = decoder.raw_decode(text, at)
            documents.append(document)
    except json.JSONDecodeError:
        return list(yaml.load_all(text, _Loader))
    return documents


def _without_nulls(value: Any, budget: Iterator[int]) -> Any:
    if next(budget, None) is None:
        raise OverflowError
    if isinstance(value, dict):
        return {str(key): _without_nulls(item, budget) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item, budget) for item in value if item is not None]
    return value


def _unpacked(document: Any, origin: str, kind: str = "", version: str = "") -> Iterator[Json]:
    """The API server leaves the kind out of the items of a list such as PodList."""
    if document is None or document == {} or (isinstance(document, dict) and document.keys() == {"Pulled", "Digest"}):
        return  # helm prints the last of these before a chart from an OCI registry.
    if not isinstance(document, dict) or not isinstance(kind := document.get("kind", kind), str) or not kind:
        raise HpkError(f"{origin} holds something that is no Kubernetes object, as it has no kind: {document!r:.80}")
    version = str(document.get("apiVersion", version))
    if kind.endswith("List") and isinstance(items := document.get("items"), list):
        for item in items:
            yield from _unpacked(item, origin, kind.removesuffix("List"), version)
    else:
        yield document | {"kind": kind, "apiVersion": version}
