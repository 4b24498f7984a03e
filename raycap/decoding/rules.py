"""What a user wants a caption to hold and not to hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from raycap.decoding import constraints, patterns
from raycap.decoding.automata import Automaton
from raycap.errors import InputError
from raycap.text.forms import WordForms
from raycap.text.vocabulary import Codec, can_say


@dataclass(frozen=True)
class CaptionRules:
    automaton: Automaton
    required: dict[str, list[str]]
    """Each phrase that must be there, with its forms."""

    @classmethod
    def of(cls, must: Sequence[str], never: Sequence[str], pattern: str | None, forms: WordForms) -> Self:
        required = {text: forms.of(text) for text in must}
        automaton = patterns.pattern(pattern) if pattern else constraints.gap()
        for alternatives in required.values():
            automaton &= constraints.contains(*alternatives)
        automaton &= constraints.never(*(form for text in never for form in forms.of(text)))
        return cls(automaton, required)

    def within(self, vocabulary: Codec, max_words: int) -> Automaton:
        """The automaton, once it is sure that this model can satisfy it."""
        from raycap.decoding.tables import fewest_words

        sayable = partial(can_say, vocabulary)
        if unknown := [repr(text) for text, forms in self.required.items() if not any(map(sayable, forms))]:
            lacking = ", ".join(unknown)
            raise InputError(f"The model's vocabulary lacks {lacking}; give other words, or --synonyms.")
        shortest = fewest_words(self.automaton, vocabulary)
        if shortest is None:
            raise InputError(
                "The constraints cannot be satisfied: they contradict each other, or need a word that the "
                "model lacks; drop one."
            )
        if shortest > max_words:
            raise InputError(
                f"The constraints cannot be satisfied: they need {shortest} words, and the model writes at "
                f"most {max_words}; drop one."
            )
        return self.automaton
