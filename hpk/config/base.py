"""What all sections of the settings have in common."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from hpk.base.units import parse_duration, parse_size


class Section(BaseModel):
    """Keys are spelled as the fields are. A field's docstring is its entry in docs/settings.md."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True)


def _size(value: object) -> object:
    return parse_size(value) if isinstance(value, str) else value


def _duration(value: object) -> object:
    return parse_duration(value) if isinstance(value, str) else value


SIZE, DURATION = BeforeValidator(_size), BeforeValidator(_duration)
Size = Annotated[int, Field(ge=0), SIZE]  # bytes
Duration = Annotated[int, Field(ge=0), DURATION]  # seconds
