"""The ways in which a caption may name a label: its plural, and a user's synonyms."""

import re
import unicodedata
from collections.abc import Container, Iterable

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


def both_numbers(noun: str, known: Container[str]) -> tuple[str, ...]:
    """The singular and then the plurals, from either of them in lower case."""
    stems = [noun[:-1], noun[:-2], f"{noun[:-3]}y"] if re.search(r"[^sui]s$", noun) else []
    fitting = [stem for stem in stems if noun in plurals(stem)]
    singular = next((stem for stem in fitting if stem in known), [*fitting, noun][0])
    return singular, *plurals(singular)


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

    def as_written(self, label: str) -> list[str]:
        """The same, with the label's own capitals and signs. A proper name's plural only adds to it."""
        text, others = " ".join(unicodedata.normalize("NFC", label).split()), self.of(label)
        last = re.search(r"(?:(?<![^ -])[A-Za-z]*[a-z])?$", text)
        assert last
        word, many = last[0].lower(), []
        for form in plurals(word) if word else ():
            if form.startswith(word):
                many.append(text + form.removeprefix(word))
            elif last[0].islower():
                many.append(text[: last.start()] + form)
        own = set(WordForms().of(label))
        return [text, *many, *(form for form in others if form not in own)]
