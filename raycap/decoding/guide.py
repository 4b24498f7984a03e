"""What one caption must hold, as an automaton that reads its text. No text is barred but by a rule here."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, count
from typing import NamedTuple

from raycap.decoding.automata import Automaton
from raycap.text.labels import Phrases
from raycap.text.phrases import capitalised, count_sentences, finder, folded, holds, joined
from raycap.text.tokenizer import detokenize, tokenize


class Reading(NamedTuple):
    state: tuple[int, int]
    """How many phrases the text lacks, and its state in `words`. Hypotheses in one state share a beam."""
    accepted: bool
    whole: bool
    """Whether it has all its sentences too."""


@dataclass(frozen=True)
class Guide:
    names: tuple[Phrases, ...] = ()
    """Each stands exactly once, as one of its phrases."""
    openings: Phrases = ()
    """If there are any, the caption starts with one of them. Each ends with a name."""
    barred: frozenset[str] = frozenset()
    """These may stand only inside a name or a phrase of `must`."""
    sentences: int = 0
    """How many the caption has, if that is fixed."""
    must: tuple[Phrases, ...] = ()
    """One phrase of each stands somewhere."""
    never: Phrases = ()
    words: Automaton | None = None

    def read(self, text: str) -> Reading:
        owners, rest, end = list[int | None](), "", 0
        for found in self._found(text):
            owners.append(self._owners[found[0]])
            rest, end = f"{rest}{found.string[end : found.start()]}name", found.end()
        sentences = count_sentences(rest + folded(text)[end:]) if self.sentences else 0
        missing = self._missing(text, owners)
        word_state = self._word_state(tokenize(text) if self.words else [])
        accepted = (
            not missing
            and None not in owners
            and all(owners.count(number) == 1 for number in range(len(self.names)))
            and sentences <= self.sentences
            and self._is_opened(text)
            and not holds(text, self.never)
            and (not self.words or self.words.accepting[word_state])
        )
        return Reading((len(missing), word_state), accepted, sentences == self.sentences)

    def missing(self, text: str) -> tuple[Phrases, ...]:
        return self._missing(text, [self._owners[found[0]] for found in self._found(text)])

    def endings(self, text: str) -> list[str]:
        """Ways to go on that may lead to acceptance, each by another next phrase. `read` decides."""
        missing = self.missing(text)
        if self._is_opened(text):
            nexts = [phrase for own in missing for phrase in own] or [""]
            nexts += _next_words(self.words, self._state_before_a_word(text)) if self.words else []
            firsts = [joined(text, one) for phrase in nexts for one in (phrase, capitalised(phrase))]
        else:
            firsts = [
                text + one[len(text) :] for one in self.openings if folded(one).startswith(folded(text))
            ]
        return [self._completed(first, missing)[len(text) :] for first in dict.fromkeys(firsts)]

    def as_written(self, text: str) -> str:
        """The search takes a phrase in any letter case, so that the model's own does not cost it a beam."""
        phrases = [*(one for own in self.must for one in own if not one.islower()), *chain(*self.names)]
        written = {folded(phrase): phrase for phrase in phrases}
        text = unicodedata.normalize("NFC", text)
        for found in reversed(list(finder(frozenset(written)).finditer(folded(text)))):
            before, phrase = text[: found.start()], written[found[0]]
            starts_a_sentence = not before or count_sentences(f"{before}x") > count_sentences(before.rstrip())
            phrase = capitalised(phrase) if starts_a_sentence and text[found.start()].isupper() else phrase
            text = before + phrase + text[found.end() :]
        return text

    def _completed(self, text: str, missing: tuple[Phrases, ...]) -> str:
        """With the first phrase of all that it still lacks, and then the fewest words that `words` needs."""
        text = joined(text, *(own[0] for own in missing if not holds(text, own)))
        if not self.words:
            return text
        return joined(text, *_fewest_words(self.words).get(self._state_before_a_word(text), ()))

    def _found(self, text: str) -> Iterator[re.Match[str]]:
        return self._finder.finditer(folded(text))

    def _missing(self, text: str, owners: list[int | None]) -> tuple[Phrases, ...]:
        names = (own for number, own in enumerate(self.names) if number not in owners)
        return *names, *(own for own in self.must if not holds(text, own))

    def _is_opened(self, text: str) -> bool:
        return not self.openings or bool(finder(frozenset(self.openings)).match(folded(text)))

    def _word_state(self, tokens: list[str]) -> int:
        return self.words.run(tokens) if self.words else 0

    def _state_before_a_word(self, text: str) -> int:
        """An initial keeps its full stop once a word follows."""
        return self._word_state(tokenize(f"{text} x")[:-1])

    @cached_property
    def _owners(self) -> dict[str, int | None]:
        """By phrase: the number of its name, -1 for one of `must`, and None for a barred one."""
        owners = dict.fromkeys(self.barred) | {phrase: -1 for own in self.must for phrase in own}
        owners = {folded(phrase): owner for phrase, owner in owners.items()}
        return owners | {folded(phrase): number for number, own in enumerate(self.names) for phrase in own}

    @cached_property
    def _finder(self) -> re.Pattern[str]:
        return finder(frozenset(self._owners))


@lru_cache(maxsize=256)
def _fewest_words(automaton: Automaton) -> dict[int, tuple[str, ...]]:
    """For each state that can reach acceptance, a shortest way there."""
    fillers = chain(("a", "the", "one"), ("x" * length for length in count(1)))
    examples = [next(word for word in fillers if word not in automaton.columns)]
    examples += [detokenize([min(words, key=len)]) for words in automaton.classes]
    ways: dict[int, tuple[str, ...]] = {state: () for state, ok in enumerate(automaton.accepting) if ok}
    while nearer := {
        state: (word, *ways[target])
        for state, row in enumerate(automaton.table)
        for word, target in zip(examples[::-1], row[::-1], strict=True)
        if state not in ways and target in ways
    }:
        ways |= nearer
    return ways


def _next_words(automaton: Automaton, state: int) -> list[str]:
    """Those that do there what no other word does."""
    other, *targets = automaton.table[state]
    ways, classes = _fewest_words(automaton), zip(automaton.classes, targets, strict=True)
    return [detokenize([word]) for own, to in classes if to != other and to in ways for word in own]
