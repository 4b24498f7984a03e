"""What the name of a column says of its content."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

Role = Literal["photo", "caption", "label", "split"]

_OF = "(?:image|img|photo|picture)"
NOTES = r"(comment|description)s?\d*"
"""Columns that hold captions in some tables, and remarks in others."""
NAMES: dict[Role, tuple[str, ...]] = {
    "photo": (
        rf"({_OF}|file)(file)?(name|path|src|url)?|path",
        rf"{_OF}?id|name|key",
    ),
    "caption": (
        rf"{_OF}?(caption|sentence)s?(str|text)?\d*|conversations|messages",
        r"texts?\d*",
        rf"{_OF}?alt(ernative)?(text)?",
        r"prompts?\d*",
        NOTES,
    ),
    "label": (
        rf"{_OF}?((label|tag|keyword|object)s?|class(es)?|categor(y|ies)|species)(names?)?\d*",
        r"commonname|breed|choices?",
        r"scientificname|(tag|label)list",
    ),
    "split": (r"(split|set|subset)(name)?",),
}
"""For each role, patterns from the plainest to the vaguest. They match a name in its `plain` form."""


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


@lru_cache(maxsize=4096)
def rank(name: str, role: Role) -> int | None:
    """0 for the plainest names of the role. A nested column, such as `data.image`, goes by its last part."""
    spellings = {plain(name), plain(name.rpartition(".")[2])}
    for place, pattern in enumerate(NAMES[role]):
        if any(re.fullmatch(pattern, spelling) for spelling in spellings):
            return place
    return None


def role_of(name: str) -> Role | None:
    return next((role for role in NAMES if rank(name, role) is not None), None)


def is_header(cells: Iterable[str]) -> bool:
    roles = set(map(role_of, cells))
    return "photo" in roles and bool(roles & {"caption", "label"})
