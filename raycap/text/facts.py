"""What a user knows of each photo, such as its place and year, and how that enters the prompt."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from pydantic import Field

from raycap.errors import InputError
from raycap.settings import Settings
from raycap.text.labels import Phrases
from raycap.text.phrases import capitalised, finder, folded, holds

Values = Sequence[str]
"""A photo's facts, in the order of the columns. A missing one is empty, or left off the end."""
MOST_REPEATED = 4
"""The most facts that a search must put into a caption. Each doubles the number of its beams."""
_MOST_CHARACTERS = 300
# Shares of the captions whose photos have a value.
_OF_A_STATED_ATTRIBUTE = 0.8
_WITH_A_SECOND_VALUE = 0.1
_OF_A_KIND = 0.4
_FIELD = re.compile(r"\{(\w[\w .:/-]*)\}")
# The look-ahead keeps a full stop inside a {field} from ending a sentence.
_SENTENCE_END = re.compile(r"(?<=[.!?。])\s+(?![^{]*\})")


def columns_in(prompt: str) -> tuple[str, ...]:
    """Return the names of the prompt's `{column}` fields, in order and without repeats."""
    return tuple(dict.fromkeys(_FIELD.findall(prompt)))


def as_fact(text: str, place: object) -> str:
    """Put a fact on one line, so that it cannot pass for another turn of the chat.

    `place` says where the fact came from, for the error if it is too long.
    """
    fact = unicodedata.normalize("NFC", " ".join(text.split()))
    if len(fact) > _MOST_CHARACTERS:
        raise InputError(
            f"{place}: has a fact of {len(fact):,} characters, over {_MOST_CHARACTERS}; shorten it."
        )
    return fact


class _Use(NamedTuple):
    """A caption, and its photo's value in some column."""

    value: str
    caption: str


def _is_written_in_small_letters(uses: Iterable[_Use]) -> bool:
    """A caption's start says nothing, and neither does a value that has no capital."""
    in_small_letters = []
    for value, caption in uses:
        if value != value.lower():
            for match in finder(frozenset([value])).finditer(folded(caption)):
                written = caption[match.start() : match.end()]
                if match.start() or " " in written:
                    in_small_letters.append(
                        written.islower() or (not match.start() and written[1:].islower())
                    )
    return 2 * sum(in_small_letters) > len(in_small_letters)


def _shared_last_word(counts: Counter[str]) -> str:
    """Of several values that many photos have. A value itself, as the "Blue" of "Navy Blue", is no kind."""
    values_ending_in = defaultdict(list)
    for value in counts:
        values_ending_in[value.rpartition(" ")[2]].append(value)
    for word, values in values_ending_in.items():
        is_common = sum(counts[value] for value in values) > _OF_A_KIND * counts.total()
        if is_common and len(values) > 1 and folded(word) not in map(folded, counts):
            return word
    return ""


class Attribute(Settings):
    """A column whose values repeat, so that a model can read it from a photo."""

    values: tuple[str, ...]
    """As the table mostly spells them."""
    kind: str = ""
    """The word that many values end in, as "Shoes". It stands in for an unknown value."""
    is_in_prompt: bool = True
    """False where no caption has taught the adapter to take it from there."""
    stands_alone: bool = True
    """False where the user's captions often have a second value, as in "black shoes with white soles"."""

    @classmethod
    def of(cls, cells: Iterable[str], uses: Sequence[_Use]) -> "Attribute":
        spellings: dict[str, str] = {}
        counts = Counter(filter(None, cells))
        for cell, _ in counts.most_common():
            spellings.setdefault(folded(cell), cell)
        values = finder(frozenset(spellings))
        with_several = sum(len(set(values.findall(folded(use.caption)))) > 1 for use in uses)
        return cls(
            values=tuple(sorted(spellings.values())),
            kind=_shared_last_word(counts),
            is_in_prompt=bool(uses),
            stands_alone=with_several <= _WITH_A_SECOND_VALUE * len(uses),
        )

    def index_of(self, cell: str) -> int:
        """In any case. -1 if it is no value."""
        return self._indices.get(folded(cell), -1)

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {folded(value): index for index, value in enumerate(self.values)}


class Facts(Settings):
    columns: tuple[str, ...] = ()
    """The columns that the prompt names, the attributes, and those that the template names."""
    repeated: tuple[str, ...] = ()
    """The columns whose value the training captions have word for word. The search guarantees them."""
    lower_case: tuple[str, ...] = ()
    """The columns whose values the captions write in small letters, whatever the table has."""
    attributes: dict[str, Attribute] = Field(default={})

    @classmethod
    def of(
        cls,
        columns: Sequence[str],
        photos: Sequence[tuple[Values, Sequence[str]]],
        attributes: Collection[str] = (),
    ) -> "Facts":
        """Find how the captions use each column, from all photos' values and captions."""
        repeated, lower_case, described = [], [], {}
        for index, column in enumerate(columns):
            filled = [
                (values[index], captions) for values, captions in photos if any(values[index : index + 1])
            ]
            uses = [_Use(value, caption) for value, captions in filled for caption in captions]
            held = sum(holds(use.caption, [use.value]) for use in uses)
            if column in attributes:
                described[column] = Attribute.of((value for value, _ in filled), uses)
            needed = _OF_A_STATED_ATTRIBUTE * len(uses) if column in attributes else max(len(uses), 1)
            if held >= needed:
                repeated.append(column)
            if _is_written_in_small_letters(uses):
                lower_case.append(column)
        return cls(
            columns=tuple(columns),
            repeated=tuple(repeated[:MOST_REPEATED]),
            lower_case=tuple(lower_case),
            attributes=described,
        )

    def with_columns(self, more: Iterable[str]) -> "Facts":
        return self.model_copy(update={"columns": tuple(dict.fromkeys([*self.columns, *more]))})

    def worded(self, values: Values) -> dict[str, str]:
        """Return a photo's value in each column, in the case that the captions give it."""
        given = {column: attribute.kind for column, attribute in self.attributes.items()}
        given |= {column: value for column, value in zip(self.columns, values, strict=False) if value}
        return {
            column: given.get(column, "").lower() if column in self.lower_case else given.get(column, "")
            for column in self.columns
        }

    def filled(self, prompt: str, values: Values) -> str:
        """Put a photo's facts into the prompt. After the first, a sentence that lacks all its facts goes."""
        if not self.columns:
            return prompt
        value_of = self.worded(values)
        first_sentence, *later_sentences = _SENTENCE_END.split(prompt)
        sentences = [first_sentence]
        for sentence in later_sentences:
            columns = value_of.keys() & columns_in(sentence)
            if not columns or any(value_of[column] for column in columns):
                sentences.append(sentence)
        parts = [_FIELD.sub(lambda field: value_of.get(field[1], field[0]), " ".join(sentences))]
        for column, attribute in self.attributes.items():
            if value_of[column] and attribute.is_in_prompt and column not in columns_in(prompt):
                parts.append(f"{capitalised(column)}: {value_of[column]}.")
        return " ".join(parts)

    def required(self, values: Values) -> tuple[Phrases, ...]:
        """Return the facts that a photo's caption must hold, each as a constraint with one phrase."""
        worded = self.worded(values)
        return tuple(dict.fromkeys((worded[column],) for column in self.repeated if worded[column]))

    def barred(self, values: Values) -> frozenset[str]:
        """Return all values of an unknown attribute, and the other values of one that stands alone."""
        worded = self.worded(values)
        barred = [
            value
            for column, attribute in self.attributes.items()
            if attribute.stands_alone or attribute.index_of(worded[column]) < 0
            for value in attribute.values
        ]
        # A photo that is "Navy Blue" must still be allowed its "Blue".
        values_of_the_photo = " / ".join(worded.values())
        return frozenset(value for value in barred if not holds(values_of_the_photo, [value]))

    def values(self, given: Mapping[str, str], place: object) -> Values:
        """Put facts that are given by name into the order of the columns, and refuse unknown names."""
        for name in given:
            if name not in self.columns:
                raise self._unknown_fact(name, place)
        return tuple(as_fact(given.get(column, ""), place) for column in self.columns)

    def _unknown_fact(self, name: str, place: object) -> InputError:
        if self.columns:
            reason = f"takes {', '.join(self.columns)}"
        else:
            reason = "has no attribute, and no {column} in its prompt or template"
        return InputError(f"{place}: has the fact {name!r}, and the model {reason}; leave it out.")
