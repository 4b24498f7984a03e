"""A batch of automata as small tensors over one codec."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raycap.decoding import spelling
from raycap.decoding.automata import Automaton
from raycap.text.pieces import Pieces
from raycap.text.vocabulary import END, SPECIAL_WORDS, Codec, Vocabulary

UNREACHABLE = 1 << 30


class _Table(NamedTuple):
    words: list[int]
    targets: np.ndarray  # (states, kinds + words): the default edges first
    distance: np.ndarray  # (states,)
    beam: np.ndarray  # (states,)


@dataclass(frozen=True)
class Tables:
    """All ids but an automaton's few named ones share a default edge: one for words, two for pieces."""

    automaton: Tensor
    """(images,): each image's place among the distinct automata."""
    words: Tensor
    """(automata, named): the ids that an automaton names, padded with END."""
    named_target: Tensor  # (automata, states, named)
    default_target: Tensor  # (automata, states, kinds)
    distance: Tensor
    """(automata, states): the fewest ids that lead to acceptance. 0 is accepting."""
    beam: Tensor
    """(automata, states): the beam in which a state's hypotheses compete."""
    beams: int
    kinds: Tensor | None = None
    """(vocab,): the default edge of each id, where there are several."""

    @property
    def states(self) -> int:
        return self.distance.shape[1]

    @classmethod
    def of(cls, automata: Sequence[Automaton], codec: Codec, device: torch.device) -> "Tables":
        number = {automaton: index for index, automaton in enumerate(dict.fromkeys(automata))}
        tables = [_table(automaton, codec) for automaton in number]
        states, named = max(len(own.targets) for own in tables), max(len(own.words) for own in tables)
        kinds = tables[0].targets.shape[1] - len(tables[0].words)
        words = np.full((len(tables), named), END)
        targets = np.zeros((len(tables), states, kinds + named), np.int64)
        distance = np.full((len(tables), states), UNREACHABLE)
        beam = np.zeros_like(distance)
        for index, table in enumerate(tables):
            rows, columns = table.targets.shape
            words[index, : len(table.words)] = table.words
            targets[index, :rows, :columns] = table.targets
            distance[index, :rows], beam[index, :rows] = table.distance, table.beam

        def tensor(values: object) -> Tensor:
            return torch.as_tensor(values, device=device)

        return cls(
            automaton=tensor([number[automaton] for automaton in automata]),
            words=tensor(words),
            named_target=tensor(targets[..., kinds:]),
            default_target=tensor(targets[..., :kinds]),
            distance=tensor(distance),
            beam=tensor(beam),
            beams=int(beam.max()) + 1,
            kinds=tensor(spelling.kinds(codec)) if isinstance(codec, Pieces) else None,
        )

    @classmethod
    def unconstrained(cls, images: int, device: torch.device) -> "Tables":
        """One accepting state for all images."""

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.long, device=device)

        return cls(zeros(images), zeros(1, 0), zeros(1, 1, 0), zeros(1, 1, 1), zeros(1, 1), zeros(1, 1), 1)


def fewest_words(automaton: Automaton, codec: Codec) -> int | None:
    """The length in ids of the shortest accepted caption, or None if the codec can write none."""
    distance = int(_table(automaton, codec).distance[0])
    return distance if distance < UNREACHABLE else None


def _table(automaton: Automaton, codec: Codec) -> _Table:
    if isinstance(codec, Pieces):
        return _piece_table(automaton, codec)
    assert isinstance(codec, Vocabulary)
    named = [word for word in automaton.columns if word in codec and word not in SPECIAL_WORDS]
    targets = np.array(automaton.table)[:, [0, *(automaton.columns[word] for word in named)]]
    has_other_words = len(codec) > len(SPECIAL_WORDS) + len(named)
    distance = _distances(targets if has_other_words else targets[:, 1:], np.array(automaton.accepting))
    return _Table([codec.ids[word] for word in named], targets, distance, np.arange(automaton.states))


@lru_cache(maxsize=256)
def _piece_table(automaton: Automaton, codec: Pieces) -> _Table:
    spelt = spelling.spelt(automaton, codec)
    unnamed = np.delete(spelling.kinds(codec), spelt.pieces)
    present = [kind in unnamed for kind in (spelling.Kind.STARTS_WORD, spelling.Kind.CONTINUES_WORD)]
    usable = spelt.targets[:, [*present, *[True] * len(spelt.pieces)]]
    return _Table(spelt.pieces, spelt.targets, _distances(usable, spelt.accepting), spelt.beam)


def _distances(targets: np.ndarray, accepting: np.ndarray) -> np.ndarray:
    distance = np.where(accepting, 0, UNREACHABLE)
    while True:
        nearer = distance[targets].min(axis=1, initial=UNREACHABLE) + 1
        if not (nearer < distance).any():
            return distance
        distance = np.minimum(distance, nearer)
