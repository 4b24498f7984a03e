"""From an image's labels to the automaton that its caption must satisfy."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from raycap.decoding.automata import Automaton, explore
from raycap.decoding.constraints import at_least, contains
from raycap.decoding.settings import MOST_NAMES_OF_A_PHOTO, LabelRule
from raycap.text.labels import Forms, Phrases
from raycap.text.tokenizer import tokenize


class Demand(NamedTuple):
    """Mention all of `required`, and `needed` or more of `optional`. `present` are the image's new labels."""

    required: tuple[str, ...]
    optional: tuple[str, ...]
    needed: int
    present: tuple[str, ...] = ()

    def __str__(self) -> str:
        choice = [f"{self.needed} of ({', '.join(self.optional)})"] * bool(self.needed)
        return " and ".join([*self.required, *choice]) or "anything"


@dataclass(frozen=True)
class LabelConstraints:
    forms: Forms
    """For each label that the model can say, the phrases of its vocabulary that mention it."""
    new: frozenset[str]
    rule: LabelRule
    own_words: frozenset[str] = frozenset()
    """Words of the new labels' phrases that no caption uses, such as the "tennis" of "tennis court"."""

    def draw(self, labels: Sequence[str], seed: str) -> Demand:
        """Labels drawn at random. The seed alone decides, so any process draws the same."""
        return self.best(random.Random(seed).sample(sorted(labels), len(labels)))

    def all_of(self, labels: Sequence[str], seed: str) -> Demand:
        """Every label is required, or as many as a caption can hold."""
        usable = sorted(self.forms.keys() & labels)
        drawn = random.Random(seed).sample(usable, min(len(usable), MOST_NAMES_OF_A_PHOTO))
        return Demand(tuple(sorted(drawn)), (), 0)

    def best(self, labels: Sequence[str]) -> Demand:
        """Labels taken from the front. An image with too few has to mention all that it has."""
        usable, required = [label for label in labels if label in self.forms], []
        if self.rule.require_new:
            required = [label for label in usable if label in self.new][:1]
            usable = [label for label in usable if label not in self.new]
        optional = usable[: self.rule.drawn - len(required)]
        count = min(self.rule.mentioned - len(required), len(optional))
        present = tuple(sorted(self.new.intersection(labels)))
        return Demand(tuple(required), tuple(sorted(optional)) if count else (), count, present)

    def automaton(self, demand: Demand) -> Automaton:
        required, optional = (tuple(self.forms[label] for label in labels) for labels in demand[:2])
        absent = self._new_words if self.rule.forbid_absent else frozenset()
        allowed = (form for label in (*demand.present, *demand.optional) for form in self.forms[label])
        return _automaton(required, optional, demand.needed, absent.difference(*map(tokenize, allowed)))

    @cached_property
    def _new_words(self) -> frozenset[str]:
        """A whole phrase would cost a state, so its `own_words` stand for it."""
        forms = (form for label in self.new for form in self.forms[label])
        return self.own_words.union(form for form in forms if len(tokenize(form)) == 1)


@lru_cache(maxsize=1 << 14)
def _automaton(
    required: tuple[Phrases, ...], optional: tuple[Phrases, ...], count: int, absent: frozenset[str]
) -> Automaton:
    automaton = at_least(count, map(_mention, optional))
    for forms in required:
        automaton &= _mention(forms)
    return automaton & _without(absent) if absent else automaton


@lru_cache(maxsize=1 << 12)
def _without(words: frozenset[str]) -> Automaton:
    return explore([sorted(words)], True, lambda clean, word: clean and word is None, bool)


@lru_cache(maxsize=1 << 15)
def _mention(forms: Phrases) -> Automaton:
    return contains(*forms)
