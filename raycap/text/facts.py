"""What a user knows of each photo, such as its place and year, and how that enters the prompt."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from raycap.errors import InputError
from raycap.settings import Settings
from raycap.text.labels import Phrases
from raycap.text.phrases import holds

Values = Sequence[str]
"""A photo's facts, in the order of the columns. A missing one is empty, or left off the end."""
MOST_REPEATED = 4
"""Each doubles the beams of the search."""
_LONGEST = 300
_FIELD = re.compile(r"\{(\w[\w .:/-]*)\}")
_SENTENCE_END = re.compile(r"(?<=[.!?。])\s+(?![^{]*\})")


def columns_in(prompt: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_FIELD.findall(prompt)))


def as_fact(text: str, place: object) -> str:
    """On one line, so that it cannot pass for another turn."""
    if len(text := unicodedata.normalize("NFC", " ".join(text.split()))) > _LONGEST:
        raise InputError(f"{place}: has a fact of {len(text):,} characters, over {_LONGEST}; shorten it.")
    return text


class Facts(Settings):
    columns: tuple[str, ...] = ()
    """That the prompt names."""
    repeated: tuple[str, ...] = ()
    """Those that every training caption has word for word. The search guarantees them."""

    @classmethod
    def of(cls, prompt: str, photos: Iterable[tuple[Values, Sequence[str]]]) -> "Facts":
        """From each training photo's facts and captions."""
        columns, repeats = columns_in(prompt), dict[str, bool]()
        for values, captions in photos:
            for column, value in zip(columns, values, strict=False):
                if value and repeats.get(column, True):
                    repeats[column] = all(holds(caption, [value]) for caption in captions)
        return cls(columns=columns, repeated=tuple(filter(repeats.get, columns))[:MOST_REPEATED])

    def filled(self, prompt: str, values: Values) -> str:
        """A later sentence whose facts are all missing is left out."""
        if not self.columns:
            return prompt
        known, (first, *others) = dict(zip(self.columns, values, strict=False)), _SENTENCE_END.split(prompt)
        kept = (one for one in others if not columns_in(one) or any(map(known.get, columns_in(one))))
        return _FIELD.sub(lambda found: known.get(found[1], ""), " ".join([first, *kept]))

    def required(self, values: Values) -> tuple[Phrases, ...]:
        pairs = zip(self.columns, values, strict=False)
        return tuple(dict.fromkeys((value,) for column, value in pairs if value and column in self.repeated))

    def values(self, given: Mapping[str, str], place: object) -> Values:
        if unknown := [name for name in given if name not in self.columns]:
            has = (
                f"takes {', '.join(self.columns)}"
                if self.columns
                else "has learnt with no {column} in its prompt"
            )
            raise InputError(f"{place}: has the fact {unknown[0]!r}, and the model {has}; leave it out.")
        return tuple(as_fact(given.get(name, ""), place) for name in self.columns)
