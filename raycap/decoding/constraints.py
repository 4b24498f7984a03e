"""Builders of automata. Each describes whole captions; text is tokenized as captions are.

at_least(2, [contains("dog", "dogs"), contains("ball"), contains("fire hydrant")]) & never("cat")
"""

import math
import operator
from collections.abc import Iterable
from functools import reduce
from itertools import pairwise

from raycap.decoding.automata import Automaton, explore, limited_work
from raycap.errors import InputError
from raycap.text.tokenizer import tokenize

Part = Automaton | str
"""Text stands for exactly that phrase."""


def gap(shortest: int = 0, longest: int | None = None) -> Automaton:
    """Any words, from `shortest` to `longest` of them. `gap()` accepts every caption."""
    if shortest < 0 or (longest is not None and longest < shortest):
        raise InputError(f"No gap has from {shortest} to {longest} words; give 0 <= shortest <= longest.")
    enough = shortest if longest is None else longest + 1
    most = math.inf if longest is None else longest
    return explore([], 0, lambda count, word: min(count + 1, enough), lambda count: shortest <= count <= most)


def phrase(text: str) -> Automaton:
    """Exactly these words."""
    words = tokenize(text)
    if not words:
        raise InputError(f"{text!r} holds no word; give a word or a phrase.")

    def step(matched: int, word: str | None) -> int:
        return matched + 1 if 0 <= matched < len(words) and word == words[matched] else -1

    with limited_work(text):
        return explore([[word] for word in set(words)], 0, step, lambda matched: matched == len(words))


def one_of(*parts: Part) -> Automaton:
    if len(parts) < 2:
        return _automaton(parts[0]) if parts else ~gap()
    half = len(parts) // 2  # one after another, a list of words would take the square of its length
    return one_of(*parts[:half]) | one_of(*parts[half:])


def sequence(*parts: Part) -> Automaton:
    """The parts, each straight after the last."""
    return reduce(operator.add, map(_automaton, parts), gap(0, 0))


def contains(*alternatives: Part) -> Automaton:
    """One of the alternatives, anywhere."""
    tokens = [tokenize(part) if isinstance(part, str) else [] for part in alternatives]
    if tokens and all(len(own) == 1 for own in tokens):  # as most labels are; far quicker to build
        words = sorted({word for (word,) in tokens})
        return explore([words], False, lambda seen, word: seen or word is not None, bool)
    return in_order(one_of(*alternatives))


def never(*parts: Part) -> Automaton:
    """None of the parts, anywhere."""
    return ~contains(*parts)


def in_order(*parts: Part) -> Automaton:
    """All the parts in this order, with any words around and between them."""
    # From the right, so that no step has to remember what follows a match.
    return reduce(lambda rest, part: gap() + (_automaton(part) + rest), reversed(parts), gap())


def at_least(count: int, conditions: Iterable[Automaton]) -> Automaton:
    """Captions that meet `count` or more of the conditions."""
    # met[k] accepts where k of the conditions so far hold. Each is minimal, so there is no 2^n product.
    met = [gap()] + [~gap()] * max(count, 0)
    for condition in conditions:
        met[1:] = [enough | (one_short & condition) for one_short, enough in pairwise(met)]
    return met[-1]


def repeat(part: Part, fewest: int = 0, most: int | None = None) -> Automaton:
    """The part, from `fewest` to `most` times in a row."""
    if fewest < 0 or (most is not None and most < fewest):
        raise InputError(f"Nothing repeats from {fewest} to {most} times; give 0 <= fewest <= most.")
    once, nothing = _automaton(part), gap(0, 0)
    optional = [once.repeated() | nothing] if most is None else [once | nothing] * (most - fewest)
    return sequence(*[once] * fewest, *optional)


def _automaton(part: Part) -> Automaton:
    return phrase(part) if isinstance(part, str) else part
