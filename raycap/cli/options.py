"""Command-line options made from settings classes."""

import argparse
from collections.abc import Callable
from typing import Any, Literal, NoReturn, TypeAlias, get_args, get_origin

from raycap.errors import InputError
from raycap.recipes.request import Request, option_name, setting_fields
from raycap.runs.folder import flatten
from raycap.settings import Settings

Commands: TypeAlias = "argparse._SubParsersAction[Parser]"
_PREFIX = "setting:"


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, and takes no abbreviations, which a new option would break."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; --help lists the options.")


def add_command(commands: Commands, name: str, run: Callable[[argparse.Namespace], None]) -> Parser:
    parser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run)
    return parser


def add_settings(parser: Parser, kind: type[Settings], only: tuple[str, ...] = ("",)) -> None:
    """An option for each setting whose name starts with one of `only`. Pydantic checks the values."""
    parser.add_argument("--config", metavar="FILE.yaml", help="Settings that replace the preset's.")
    defaults = flatten(kind().model_dump())
    sections: dict[str, argparse._ArgumentGroup] = {}
    for name, info in setting_fields(kind):
        if not name.startswith(only):
            continue
        group = name.rpartition(".")[0]
        if group not in sections:
            about = (
                kind.model_fields[group].description
                if group
                else "Values in brackets are the laptop preset's."
            )
            sections[group] = parser.add_argument_group(group or "settings", about)
        choices = get_args(info.annotation) if get_origin(info.annotation) is Literal else ()
        choices = ("true", "false") if info.annotation is bool else choices
        shown = "" if defaults[name] is None or name == "preset" else f" [{defaults[name]}]"
        flag: dict[str, Any] = {"nargs": "?", "const": "true"} if defaults[name] is False else {}
        sections[group].add_argument(
            option_name(name),
            dest=_PREFIX + name,
            default=argparse.SUPPRESS,
            type=(lambda text: None if text.lower() == "none" else text)
            if type(None) in get_args(info.annotation)
            else str,
            **flag,
            metavar="|".join(choices) or "X",
            help=f"{info.description}{shown}".replace("%", "%%"),
        )


def request(arguments: argparse.Namespace, **more: object) -> Request:
    given = {
        name.removeprefix(_PREFIX): value
        for name, value in vars(arguments).items()
        if name.startswith(_PREFIX)
    }
    return Request(given | more, arguments.config, arguments.out)


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)
