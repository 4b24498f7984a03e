"""The ways in which a caption may name a label: its plural, and a user's synonyms."""

import re
from collections.abc import Iterable

from raycap.errors import InputError
from raycap.files import read_lines
from raycap.locations import Location
from raycap.text.tokenizer import detokenize, tokenize

_IRREGULAR = {
    "bus": ("buses", "busses"),
    "cactus": ("cacti", "cactuses"),
    "child": ("children",),
    "die": ("dice",),
    "foot": ("feet",),
    "fungus": ("fungi",),
    "goose": ("geese",),
    "human": ("humans",),
    "larva": ("larvae",),
    "mouse": ("mice",),
    "octopus": ("octopuses", "octopi"),
    "ox": ("oxen",),
    "person": ("people", "persons"),
    "tooth": ("teeth",),
}
# The first ending that fits gives the plurals. A form that no caption uses does no harm.
_ENDINGS = (
    (r"man$", ("men",)),
    (r"(?<=kni)fe$|(?<=[wl]i)fe$", ("ves",)),
    (r"(?<=l)f$|(?<=ea|oa|ie|ar)f$|(?<=hoo)f$", ("ves", "fs")),
    (r"(?<=[^aeiou])y$", ("ies",)),
    (r"(?<=[sxz])$|(?<=[cs]h)$", ("es",)),
    (r"(?<=o)$", ("s", "es")),
    (r"$", ("s",)),
)


def plurals(word: str) -> tuple[str, ...]:
    if word in _IRREGULAR:
        return _IRREGULAR[word]
    stem, endings = next((word[: fit.start()], new) for old, new in _ENDINGS if (fit := re.search(old, word)))
    return tuple(stem + ending for ending in endings)


class WordForms:
    """Each group of `synonyms` lists phrases that mean the same."""

    def __init__(self, synonyms: Iterable[Iterable[str]] = ()) -> None:
        self._synonyms: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
        for group in synonyms:
            phrases = [tuple(tokenize(text)) for text in group]
            for words in phrases:
                self._synonyms.setdefault(words, []).extend(phrases)

    @classmethod
    def read(cls, path: Location) -> "WordForms":
        """A group on each line, with commas, semicolons or tabs between phrases. `#` starts a comment."""
        groups = []
        for number, line in read_lines(path):
            phrases = [text for text in re.split(r"[,;\t]", line) if tokenize(text)]
            if phrases and not line.lstrip().startswith("#"):
                if len(phrases) < 2:
                    raise InputError(f"{path}, line {number}: one phrase alone; write it as `couch, sofa`.")
                groups.append(phrases)
        return cls(groups)

    def of(self, label: str) -> list[str]:
        """The label and its synonyms, each also with its last word in the plural."""
        own = tuple(tokenize(label))
        if not own:
            raise InputError(f"{label!r} holds no word; give a word or a phrase.")
        phrases = filter(None, (own, *self._synonyms.get(own, ())))
        forms = (detokenize([*first, form]) for *first, last in phrases for form in (last, *plurals(last)))
        return list(dict.fromkeys(forms))
