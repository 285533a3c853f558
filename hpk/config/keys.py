"""From keys and values as people type them to the shape that the settings' models expect."""

import difflib
import os
import re
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from hpk.base.errors import HpkError
from hpk.config.settings import Settings

Key = tuple[str, ...]
_SWITCHES = {"true": "on", "yes": "on", "false": "off", "no": "off"}


def all_fields(model: type[BaseModel] = Settings, prefix: Key = ()) -> Iterator[tuple[Key, FieldInfo]]:
    for name, field in model.model_fields.items():
        if section := model_of(field.annotation):
            yield from all_fields(section, (*prefix, name))
        else:
            yield (*prefix, name), field


def choices(annotation: Any) -> list[Any]:
    """The types that a value may have, with unions and annotations taken apart."""
    if get_origin(annotation) is Annotated:
        return choices(get_args(annotation)[0])
    if get_origin(annotation) in (Union, types.UnionType):
        return [choice for argument in get_args(annotation) for choice in choices(argument)]
    return [annotation]


def model_of(annotation: Any) -> type[BaseModel] | None:
    return next((kind for kind in choices(annotation) if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def resolve(dotted: str, annotation: Any = Settings, prefix: Key = ()) -> tuple[Key, Any]:
    """The path and the type of a key. All that follows the name of a map is one key of that map, dots and all."""
    if model := model_of(annotation):
        word, dot, rest = dotted.partition(".")
        fields = {field.alias or name: field for name, field in model.model_fields.items()}
        for name, field in fields.items():
            if _fold(name) == _fold(word):
                path = (*prefix, name)
                return resolve(rest, field.annotation, path) if dot else (path, field.annotation)
        raise _unknown(prefix, dotted, list(fields))
    if (entry := _entry_type(annotation)) and dotted.strip():
        return (*prefix, dotted.strip()), entry
    raise _unknown(prefix, dotted, [])


def flatten(path: Key, annotation: Any, value: Any, base: Path) -> Iterator[tuple[Key, Any]]:
    """Each single setting in a value. Relative paths start at `base`."""
    if not model_of(annotation):
        yield path, _clean(path, annotation, value, base)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from flatten(*resolve(str(key), annotation, path), item, base)
    elif value is not None:
        example = ".".join(next(all_fields(model_of(annotation) or Settings, path))[0])
        raise HpkError(f"{'.'.join(path) or 'the top level'} holds keys such as {example}, not the value {value!r}")


def _clean(path: Key, annotation: Any, value: Any, base: Path) -> Any:
    kinds = choices(annotation)
    if isinstance(value, dict) and model_of(annotation):
        fields = [(resolve(str(key), annotation, path), item) for key, item in value.items()]
        return {key[-1]: _clean(key, kind, item, base) for (key, kind), item in fields}
    if isinstance(value, dict):
        return {str(key).strip(): "" if item is None else item for key, item in value.items()}
    if isinstance(value, list):
        item_type = next((get_args(kind)[0] for kind in kinds if get_origin(kind) in (tuple, list)), Any)
        return [_clean(path, item_type, item, base) for item in value]
    if not isinstance(value, str):
        return value
    value = value.strip()
    for word in (word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)):
        if str(word).lower() in (value.lower(), _SWITCHES.get(value.lower())):
            return word
    if Path in kinds and str not in kinds:
        return _absolute(path, value, base) if value else None
    return value


def _absolute(path: Key, text: str, base: Path) -> str:
    expanded = os.path.expandvars(os.path.expanduser(text))
    if unset := re.search(r"^~[^/]*|\$\{?\w+\}?", expanded):
        raise HpkError(f"{'.'.join(path)}: {unset[0]} in {text!r} has no value here")
    return os.path.normpath(base / expanded)


def _entry_type(annotation: Any) -> Any:
    return next((get_args(kind)[1] for kind in choices(annotation) if get_origin(kind) is dict), None)


def _fold(word: str) -> str:
    return re.sub(r"[-_\s]", "", word).lower()


def _unknown(prefix: Key, dotted: str, siblings: list[str]) -> HpkError:
    typed = ".".join((*prefix, dotted.strip()))
    known = [".".join(key) for key, _ in all_fields()]
    if "." not in dotted:
        known += [".".join((*prefix, name)) for name in siblings]

    def likeness(key: str) -> float:
        pairs = (key, typed), (key.rpartition(".")[2], typed.rpartition(".")[2])  # a right name in a wrong section
        return sum(difflib.SequenceMatcher(None, _fold(one), _fold(other[:200])).ratio() for one, other in pairs)

    return HpkError(f"unknown setting {typed!r}; the nearest known one is {max(known, key=likeness)}")
