"""The base of every settings class. Importing settings never imports torch or Ray."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

Share = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Precision = Literal["auto", "float32", "bfloat16"]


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
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat
