"""The arguments of a command that is not a job, made from a flat settings class.

Such a command has no preset or config file below its options, so argparse itself fills in the defaults
and checks the values. A job's options are in `options`.
"""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from raycap.engine.request import option_name
from raycap.errors import InputError
from raycap.locations import Location, location
from raycap.settings import Settings

S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class Argument:
    """Marks a setting with what its type does not say about the command line."""

    metavar: str | None = None
    """What stands for its value in --help."""
    parse: Callable[[str], object] | None = None
    """Converts and checks the text. Without it, the value stays text."""
    is_positional: bool = False


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


Positional = Annotated[str, Argument(is_positional=True)]
FileName = Annotated[str | None, Argument("FILE")]
Count = Annotated[int | None, Argument(parse=positive)]
Device = Literal["auto", "cpu", "cuda"]


def add_arguments(
    parser: argparse.ArgumentParser,
    settings_class: type[Settings],
    groups: Mapping[str, argparse._ArgumentGroup] | None = None,
) -> None:
    """An argument for each setting. `groups` has the parser's group for those that belong to one."""
    groups = groups or {}
    for name, info in settings_class.model_fields.items():
        marks = [mark for mark in info.metadata if isinstance(mark, Argument)]
        argument = marks[0] if marks else Argument()
        spelling = name if argument.is_positional else option_name(name)
        group = groups.get(name, parser)
        group.add_argument(spelling, help=info.description, **_how_to_read(info, argument))


def parsed_settings(settings_class: type[S], arguments: argparse.Namespace) -> S:
    values = {name: getattr(arguments, name) for name in settings_class.model_fields}
    try:
        return settings_class(**values)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise InputError(f"{option_name(str(first['loc'][0]))} {problem}.") from None


def output_file(text: str, suffixes: set[str] | frozenset[str]) -> Location:
    """The file that --out names, if it has one of the suffixes."""
    path = location(text)
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"{path}: give --out a file name that ends in {' or '.join(sorted(suffixes))}.")
    return path


def _how_to_read(info: FieldInfo, argument: Argument) -> dict[str, Any]:
    """The keywords of `add_argument`."""
    if info.annotation is bool:
        return {"action": "store_true"}

    how = {"metavar": argument.metavar, "type": argument.parse, "choices": _choices(info.annotation)}
    is_repeated = get_origin(info.annotation) is tuple
    if argument.is_positional:
        return how | {"nargs": "+" if is_repeated else None}
    if is_repeated:
        return how | {"action": "append", "default": []}
    if info.is_required():
        return how | {"required": True}
    return how | {"default": info.default}


def _choices(annotation: object) -> tuple[str, ...] | None:
    """The values of a `Literal`, which may be optional."""
    for candidate in (annotation, *get_args(annotation)):
        if get_origin(candidate) is Literal:
            return get_args(candidate)
    return None
