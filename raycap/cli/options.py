"""Command-line options made from settings classes."""

import argparse
from collections.abc import Callable, Collection
from typing import Any, Literal, NoReturn, TypeAlias, get_args, get_origin

from pydantic.fields import FieldInfo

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


def add_settings(
    parser: Parser,
    kind: type[Settings],
    only: tuple[str, ...] = ("",),
    shown: Collection[str] | None = None,
    sized: Collection[str] = (),
) -> None:
    """An option for each setting whose name starts with one of `only`. Pydantic checks the values.

    With `shown`, --help lists those alone and --help-all every one. The data decides the defaults of `sized`.
    """
    parser.add_argument("--config", metavar="FILE.yaml", help="Settings that replace the preset's.")
    defaults, texts = flatten(kind().model_dump()), {}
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
        default = "by the size of the data" if name in sized else defaults[name]
        ending = "" if default in (None, ()) or name == "preset" else f" [{default}]"
        text = f"{info.description}{ending}".replace("%", "%%")
        action = sections[group].add_argument(
            option_name(name),
            dest=_PREFIX + name,
            default=argparse.SUPPRESS,
            help=text,
            **_reading(info, defaults[name]),
        )
        texts[name] = action
    if shown is not None:
        _shorten_help(parser, sections, [action for name, action in texts.items() if name not in shown])


def _reading(info: FieldInfo, default: object) -> dict[str, Any]:
    choices = get_args(info.annotation) if get_origin(info.annotation) is Literal else ()
    how: dict[str, Any] = {
        "metavar": "|".join(("true", "false") if info.annotation is bool else choices) or "X"
    }
    if type(None) in get_args(info.annotation):
        how["type"] = lambda text: None if text.lower() == "none" else text
    if default is False:
        how |= {"nargs": "?", "const": "true"}
    if default == ():
        how["action"] = "append"
    return how


def _shorten_help(
    parser: Parser, sections: dict[str, argparse._ArgumentGroup], hidden: list[argparse.Action]
) -> None:
    texts: list[tuple[Any, str, str | None]] = [(action, "help", action.help) for action in hidden]
    texts += [(section, "description", section.description) for section in sections.values()]
    for owner, attribute, _ in texts:
        setattr(owner, attribute, argparse.SUPPRESS if attribute == "help" else None)

    class HelpAll(argparse.Action):
        def __call__(self, *arguments: Any, **options: Any) -> None:
            for owner, attribute, text in texts:
                setattr(owner, attribute, text)
            parser.print_help()
            parser.exit()

    parser.add_argument("--help-all", action=HelpAll, nargs=0, help="Show every setting.")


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
