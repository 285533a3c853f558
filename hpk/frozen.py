"""Frozen dataclasses that are cheap to define.

`@dataclass(frozen=True)` compiles six methods for each class, which took a quarter of an agent's start.
This compiles one, and shares the rest.
"""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(kind: type[T]) -> type[T]:
    kind.__doc__ = kind.__doc__ or kind.__name__  # or dataclass would inspect the signature to write one
    for method in (_setattr, _delattr, _eq, _hash, _repr):
        setattr(kind, f"_{method.__name__}__", method)
    return dataclasses.dataclass(kind, repr=False, eq=False)


def _values(record: Any) -> tuple[Any, ...]:
    return tuple([getattr(record, name) for name in record.__dataclass_fields__])


def _setattr(self: Any, name: str, value: Any) -> None:
    if name in self.__dict__ or name not in self.__dataclass_fields__:  # __init__ sets each field, once
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")
    self.__dict__[name] = value


def _delattr(self: Any, name: str) -> None:
    raise dataclasses.FrozenInstanceError(f"cannot delete field {name!r}")


def _eq(self: Any, other: Any) -> Any:
    return _values(self) == _values(other) if type(other) is type(self) else NotImplemented


def _hash(self: Any) -> int:
    return hash(_values(self))


def _repr(self: Any) -> str:
    fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.__dataclass_fields__)
    return f"{type(self).__qualname__}({fields})"
