"""Frozen dataclasses to and from JSON, with the standard library alone.

Unknown fields are ignored and missing ones take their defaults, so a field with a default can be added to a
record without a new format version. A module that defines records must not use `from __future__ import annotations`,
since decoding reads the fields' types.
"""

import dataclasses
import functools
import json
import types
from collections.abc import Callable
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin

from hpk.base.errors import HpkError

T = TypeVar("T")
Json = dict[str, Any]


class BadRecordError(HpkError):
    """The data is cut short, or is not the record that was expected."""


def stored_as(key: str, default: T) -> T:
    """The default of a field whose key in JSON is not its name, because a release has stored or sent it so."""
    return dataclasses.field(default=default, metadata={"key": key})


def to_json(record: Any) -> Json:
    return cast(Json, json.loads(dumps(record)))


def from_json(kind: type[T], data: Any) -> T:
    try:
        return cast(T, _decoder(cast(Any, kind))(data))
    except (TypeError, ValueError, AttributeError) as error:
        raise BadRecordError(f"not a valid {kind.__name__}: {error}") from error


def dumps(record: Any) -> bytes:
    return json.dumps(record, separators=(",", ":"), default=_object_of).encode()


def loads(kind: type[T], text: bytes) -> T:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadRecordError(f"not a valid {kind.__name__}: {error}") from error
    return from_json(kind, data)


def prepare(*kinds: Any) -> None:
    """Work out now how to decode these records, for a process whose forks would each do it again."""
    for kind in kinds:
        _decoder(kind)


def _object_of(record: Any) -> Json:
    """json calls this for each record that it meets, and walks all else itself, which is much the faster way."""
    return {key: getattr(record, field.name) for key, field in _fields(record.__class__).items()}


@functools.cache
def _fields(kind: Any) -> dict[str, "dataclasses.Field[Any]"]:
    """By their keys in JSON."""
    return {field.metadata.get("key", field.name): field for field in dataclasses.fields(kind)}


@functools.cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return lambda value: value
    if dataclasses.is_dataclass(kind):
        build = cast(Callable[..., Any], kind)
        fields = {key: (field.name, _decoder(cast(Any, field.type))) for key, field in _fields(cast(Any, kind)).items()}
        return lambda data: build(
            **{fields[key][0]: fields[key][1](value) for key, value in data.items() if key in fields}
        )
    if origin in (Union, types.UnionType):
        (present,) = (_decoder(argument) for argument in arguments if argument is not types.NoneType)
        return lambda value: None if value is None else present(value)
    if origin is tuple and arguments[-1] is ...:
        item = _decoder(arguments[0])
        return lambda values: tuple(item(value) for value in _expect(values, list))
    if origin is tuple:
        items = [_decoder(argument) for argument in arguments]
        return lambda values: tuple(item(value) for item, value in zip(items, _expect(values, list), strict=True))
    if origin is dict:
        item = _decoder(arguments[1])
        return lambda values: {key: item(value) for key, value in values.items()}
    if origin is Literal:
        return lambda value: arguments[arguments.index(value)]
    return lambda value: _expect(value, int | float if kind is float else kind)


def _expect(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"expected {getattr(kind, '__name__', kind)}, found {type(value).__name__}")
    return value
