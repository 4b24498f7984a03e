"""The base of every settings class. Importing settings never imports torch or Ray."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from raycap.locations import location

Share = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Precision = Literal["auto", "float32", "bfloat16"]


@dataclass(frozen=True)
class NamesAPath:
    """Marks a setting whose value is made absolute, so that it means the same to every process."""

    absolute: Callable[[str], object] = location
    is_read_by_workers: bool = False
    """If so, every node of a cluster must see it."""
    unless: str = ""
    """A setting with which this one is no path, but a name."""


S = TypeVar("S", bound="Settings")


class Settings(BaseModel):
    """Immutable and strict about names. The string under a field is its `--help` text."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    def part(self, kind: type[S]) -> S:
        """The settings of `kind` alone, for work that must depend on no others."""
        return kind(**{name: value for name, value in self if name in kind.model_fields})


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under their dotted names."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def nested(flat: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `flatten`, for settings with one level of groups."""
    settings: dict[str, Any] = {}
    for dotted_name, value in flat.items():
        group, _, name = dotted_name.rpartition(".")
        if group:
            settings.setdefault(group, {})[name] = value
        else:
            settings[name] = value
    return settings
