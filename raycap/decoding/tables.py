"""A batch of automata as small tensors over a vocabulary of words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raycap.decoding.automata import Automaton
from raycap.text.vocabulary import END, SPECIAL_WORDS, Vocabulary

UNREACHABLE = 1 << 30


class _Table(NamedTuple):
    words: list[int]
    targets: np.ndarray  # (states, 1 + words): the default edge first
    distance: np.ndarray  # (states,)


@dataclass(frozen=True)
class Tables:
    """All words but an automaton's few named ones share a default edge."""

    automaton: Tensor
    """(images,): each image's place among the distinct automata."""
    words: Tensor
    """(automata, named): the ids that an automaton names, padded with END."""
    named_target: Tensor  # (automata, states, named)
    default_target: Tensor  # (automata, states)
    distance: Tensor
    """(automata, states): the fewest words that lead to acceptance. 0 is accepting."""

    @property
    def states(self) -> int:
        return self.distance.shape[1]

    @classmethod
    def of(cls, automata: Sequence[Automaton], vocabulary: Vocabulary, device: torch.device) -> "Tables":
        number = {automaton: index for index, automaton in enumerate(dict.fromkeys(automata))}
        tables = [_table(automaton, vocabulary) for automaton in number]
        states, named = max(len(own.targets) for own in tables), max(len(own.words) for own in tables)
        words = np.full((len(tables), named), END)
        targets = np.zeros((len(tables), states, 1 + named), np.int64)
        distance = np.full((len(tables), states), UNREACHABLE)
        for index, table in enumerate(tables):
            rows, columns = table.targets.shape
            words[index, : len(table.words)] = table.words
            targets[index, :rows, :columns], distance[index, :rows] = table.targets, table.distance
        parts = [number[own] for own in automata], words, targets[..., 1:], targets[..., 0], distance
        return cls(*(torch.as_tensor(part, device=device) for part in parts))

    @classmethod
    def unconstrained(cls, images: int, device: torch.device) -> "Tables":
        """One accepting state for all images."""
        shapes = (images,), (1, 0), (1, 1, 0), (1, 1), (1, 1)
        return cls(*(torch.zeros(shape, dtype=torch.long, device=device) for shape in shapes))


def fewest_words(automaton: Automaton, vocabulary: Vocabulary) -> int | None:
    """The length of the shortest accepted caption, or None if the vocabulary can write none."""
    distance = int(_table(automaton, vocabulary).distance[0])
    return distance if distance < UNREACHABLE else None


def _table(automaton: Automaton, vocabulary: Vocabulary) -> _Table:
    named = [word for word in automaton.columns if word in vocabulary and word not in SPECIAL_WORDS]
    targets = np.array(automaton.table)[:, [0, *(automaton.columns[word] for word in named)]]
    usable = targets if len(vocabulary) > len(SPECIAL_WORDS) + len(named) else targets[:, 1:]
    distance = np.where(automaton.accepting, 0, UNREACHABLE)
    while ((nearer := distance[usable].min(axis=1, initial=UNREACHABLE) + 1) < distance).any():
        distance = np.minimum(distance, nearer)
    return _Table([vocabulary.ids[word] for word in named], targets, distance)
