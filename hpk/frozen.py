"""Frozen dataclasses that are cheap to define.

`@dataclass(frozen=True)` compiles six methods for each class, which took a quarter of an agent's start.
This compiles none: all classes share them.
"""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(kind: type[T]) -> type[T]:
    kind.__doc__ = kind.__doc__ or kind.__name__  # or dataclass would inspect the signature to write one
    for method in (_init, _setattr, _delattr, _eq, _hash, _repr):
        setattr(kind, f"_{method.__name__}__", method)
    return dataclasses.dataclass(kind, init=False, repr=False, eq=False)


def _values(record: Any) -> tuple[Any, ...]:
    return tuple([getattr(record, name) for name in record.__dataclass_fields__])


def _init(self: Any, /, *values: Any, **named: Any) -> None:
    own, fields = self.__dict__, self.__dataclass_fields__
    for place, (name, field) in enumerate(fields.items()):
        if place < len(values):
            own[name] = values[place]
        elif name in named:
            own[name] = named.pop(name)
        elif field.default is not dataclasses.MISSING:
            own[name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            own[name] = field.default_factory()
        else:
            raise TypeError(f"{type(self).__name__} lacks its field {name!r}")
    if extra := [*values[len(fields) :], *named]:
        raise TypeError(f"{type(self).__name__} has no place for {extra[0]!r}")


def _setattr(self: Any, name: str, value: Any) -> None:
    raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")


def _delattr(self: Any, name: str) -> None:
    raise dataclasses.FrozenInstanceError(f"cannot delete field {name!r}")


def _eq(self: Any, other: Any) -> Any:
    return _values(self) == _values(other) if type(other) is type(self) else NotImplemented


def _hash(self: Any) -> int:
    return hash(_values(self))


def _repr(self: Any) -> str:
    fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.__dataclass_fields__)
    return f"{type(self).__qualname__}({fields})"
