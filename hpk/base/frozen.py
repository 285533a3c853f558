"""`@frozen` defines every immutable record of hpk. It is a frozen dataclass that is cheap to define.

`@dataclass(frozen=True)` compiles six methods for each class, which took a quarter of an agent's start.
This compiles none: all classes share them.
"""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(kind: type[T]) -> type[T]:
    if hasattr(kind, "__post_init__"):
        raise TypeError(f"{kind.__name__} has a __post_init__, which a frozen record never calls")
    kind.__doc__ = kind.__doc__ or kind.__name__  # Without one, dataclass spends time on writing it.
    for method in (_init, _setattr, _delattr, _eq, _hash, _repr):
        setattr(kind, f"_{method.__name__}__", method)
    return dataclasses.dataclass(kind, init=False, repr=False, eq=False)


def _init(self: Any, /, *values: Any, **named: Any) -> None:
    own, fields = self.__dict__, self.__dataclass_fields__
    if len(values) == len(fields) and not named:  # the usual case in hot loops
        own.update(zip(fields, values, strict=True))
        return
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
    return self.__dict__ == other.__dict__ if type(other) is type(self) else NotImplemented


def _hash(self: Any) -> int:
    return hash(tuple(self.__dict__.values()))


def _repr(self: Any) -> str:
    shown = (name for name, field in self.__dataclass_fields__.items() if field.repr)
    fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)
    return f"{type(self).__qualname__}({fields})"
