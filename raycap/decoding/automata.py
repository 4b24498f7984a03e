"""Sets of captions, as minimal deterministic automata over words (Anderson et al. 2018, section 3.1)."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import TypeVar

from raycap.errors import InputError

MAX_STATES = 1000
"""The most states while building. A search keeps a beam for each, so useful automata have a few dozen."""
MAX_WORK = 3_000_000
"""The most table cells that building one pattern or phrase may visit, which takes a second or two."""

S = TypeVar("S", bound=Hashable)
_work_left: ContextVar[int | None] = ContextVar("work_left", default=None)


@contextmanager
def limited_work(subject: str) -> Iterator[None]:
    """Refuse what stays under `MAX_STATES` at every step, yet takes minutes in all."""
    if _work_left.get() is not None:  # a part of something that is limited already
        yield
        return
    before = _work_left.set(MAX_WORK)
    try:
        yield
    except _TooMuchWorkError:
        shown = subject if len(subject) <= 80 else f"{subject[:80]}..."
        raise InputError(f"{shown!r} is too large a constraint; use fewer words or lower counts.") from None
    finally:
        _work_left.reset(before)


class _TooMuchWorkError(Exception):
    pass


def _spend(work: int) -> None:
    if (left := _work_left.get()) is not None:
        if work > left:
            raise _TooMuchWorkError
        _work_left.set(left - work)


@dataclass(frozen=True)
class Automaton:
    """Combine with `&`, `|` and `~`; `a + b` is a and then b. `raycap.decoding.constraints` builds them.

    An automaton needs no vocabulary: the words that it names fall into a few classes, and all others
    take column 0. Its form is canonical, so two automata are equal if they accept the same captions.
    """

    classes: tuple[tuple[str, ...], ...]
    """The words of columns 1, 2, ..."""
    table: tuple[tuple[int, ...], ...]
    """The next state, by state and column. State 0 is the start."""
    accepting: tuple[bool, ...]

    @property
    def states(self) -> int:
        return len(self.table)

    @cached_property
    def columns(self) -> dict[str, int]:
        return {word: column for column, words in enumerate(self.classes, start=1) for word in words}

    def after(self, state: int, word: str | None) -> int:
        """None stands for any word that the automaton does not name."""
        return self.table[state][0 if word is None else self.columns.get(word, 0)]

    def accepts(self, words: Iterable[str]) -> bool:
        if isinstance(words, str):
            raise TypeError("Give a caption's tokens, not its text: accepts(tokenize(text)).")
        return self.accepting[self.run(words)]

    def run(self, words: Iterable[str]) -> int:
        return reduce(self.after, words, 0)

    def __invert__(self) -> "Automaton":
        return Automaton(self.classes, self.table, tuple(not accepts for accepts in self.accepting))

    def __and__(self, other: "Automaton") -> "Automaton":
        return product([self, other], all)

    def __or__(self, other: "Automaton") -> "Automaton":
        return product([self, other], any)

    def __add__(self, other: "Automaton") -> "Automaton":
        def settle(state: int, started: Iterable[int]) -> tuple[int, frozenset[int]]:
            running = frozenset(started).union([0] if self.accepting[state] else [])
            _spend(len(running))
            return state, running

        return explore(
            word_classes([self, other]),
            settle(0, []),
            lambda at, word: settle(self.after(at[0], word), (other.after(state, word) for state in at[1])),
            lambda at: any(other.accepting[state] for state in at[1]),
        )

    def repeated(self) -> "Automaton":
        """One or more of these captions in a row."""

        def step(states: frozenset[int], word: str | None) -> frozenset[int]:
            _spend(len(states))
            reached = frozenset(self.after(state, word) for state in states)
            return reached | {0} if accepts(reached) else reached

        def accepts(states: frozenset[int]) -> bool:
            return any(self.accepting[state] for state in states)

        return explore(self.classes, frozenset([0]), step, accepts)


def product(parts: Sequence[Automaton], rule: Callable[[list[bool]], bool]) -> Automaton:
    """Run the parts side by side, and accept where `rule` holds of their verdicts."""
    return explore(
        word_classes(parts),
        (0,) * len(parts),
        lambda states, word: tuple(
            part.after(state, word) for part, state in zip(parts, states, strict=True)
        ),
        lambda states: rule([part.accepting[state] for part, state in zip(parts, states, strict=True)]),
    )


def word_classes(parts: Sequence[Automaton]) -> list[list[str]]:
    """Groups of words that none of the parts tells apart."""
    groups: dict[tuple[int, ...], list[str]] = {}
    words = {word for part in parts for word in part.columns}
    _spend(len(words) * len(parts))
    for word in words:
        groups.setdefault(tuple(part.columns.get(word, 0) for part in parts), []).append(word)
    return list(groups.values())


def explore(
    classes: Sequence[Sequence[str]],
    start: S,
    step: Callable[[S, str | None], S],
    accepts: Callable[[S], bool],
) -> Automaton:
    """The automaton of a deterministic process. `step` gets one word of each class, or None for the rest."""
    examples = [None, *(words[0] for words in classes)]
    states, numbers, table = [start], {start: 0}, []
    for state in states:  # grows as it is read
        _spend(len(examples))
        row = []
        for word in examples:
            target = step(state, word)
            if target not in numbers:
                numbers[target] = len(states)
                states.append(target)
            row.append(numbers[target])
        table.append(row)
        if len(states) > MAX_STATES:
            raise InputError(f"The constraint needs over {MAX_STATES} states; use fewer parts, shorter gaps.")
    return _minimal(classes, table, [accepts(state) for state in states])


def _alike_states(table: list[list[int]], accepting: list[bool]) -> list[int]:
    """Each state's block. Moore's algorithm splits blocks until all states of a block behave alike."""
    blocks = [int(accepts) for accepts in accepting]
    while True:
        _spend(len(table) * len(table[0]))
        numbers: dict[tuple[int, ...], int] = {}
        split = []
        for block, row in zip(blocks, table, strict=True):
            behaviour = (block, *(blocks[target] for target in row))
            split.append(numbers.setdefault(behaviour, len(numbers)))
        if len(numbers) == len(set(blocks)):
            return split
        blocks = split


def _minimal(classes: Sequence[Sequence[str]], table: list[list[int]], accepting: list[bool]) -> Automaton:
    blocks = _alike_states(table, accepting)
    example = {block: state for state, block in enumerate(blocks)}

    # Merge the word classes that now lead to the same blocks, and sort them.
    def effect(column: int) -> tuple[int, ...]:
        return tuple(blocks[table[state][column]] for state in example.values())

    merged: dict[tuple[int, ...], tuple[list[str], int]] = {}
    for column, words in enumerate(classes, start=1):
        merged.setdefault(effect(column), ([], column))[0].extend(words)
    merged.pop(effect(0), None)
    named = sorted((tuple(sorted(words)), column) for words, column in merged.values())
    columns = [0, *(column for _, column in named)]

    # Number the blocks in the order in which a walk from the start meets them.
    order, numbers, rows = [blocks[0]], {blocks[0]: 0}, []
    for block in order:
        targets = [blocks[table[example[block]][column]] for column in columns]
        for target in targets:
            if target not in numbers:
                numbers[target] = len(order)
                order.append(target)
        rows.append(tuple(numbers[target] for target in targets))
    accepted = tuple(accepting[example[block]] for block in order)
    return Automaton(tuple(words for words, _ in named), tuple(rows), accepted)
