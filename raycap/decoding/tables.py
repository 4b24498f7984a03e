"""A batch of automata as small tensors over one vocabulary."""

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
    """Nothing here has the size of the vocabulary: all words but an image's few named ones share an edge."""

    words: Tensor
    """(images, named): the ids of the words that an automaton names, padded with END."""
    named_target: Tensor  # (images, states, named)
    default_target: Tensor  # (images, states)
    distance: Tensor
    """(images, states): the fewest words of the vocabulary that lead to acceptance. 0 is accepting."""

    @property
    def states(self) -> int:
        return self.distance.shape[1]

    @classmethod
    def of(cls, automata: Sequence[Automaton], vocabulary: Vocabulary, device: torch.device) -> "Tables":
        known = {automaton: _table(automaton, vocabulary) for automaton in set(automata)}
        states = max(automaton.states for automaton in known)
        named = max(len(table.words) for table in known.values())
        words = np.full((len(automata), named), END)
        targets = np.zeros((len(automata), states, 1 + named), np.int64)
        distance = np.full((len(automata), states), UNREACHABLE)
        for image, automaton in enumerate(automata):
            table = known[automaton]
            words[image, : len(table.words)] = table.words
            targets[image, : automaton.states, : 1 + len(table.words)] = table.targets
            distance[image, : automaton.states] = table.distance
        arrays = (words, targets[..., 1:], targets[..., 0], distance)
        return cls(*(torch.as_tensor(array, device=device) for array in arrays))

    @classmethod
    def unconstrained(cls, images: int, device: torch.device) -> "Tables":
        """One accepting state for each image."""
        zeros = torch.zeros(images, 1, dtype=torch.long, device=device)
        return cls(zeros[:, :0], zeros[..., None][..., :0], zeros, zeros)


def fewest_words(automaton: Automaton, vocabulary: Vocabulary) -> int | None:
    """The length of the shortest accepted caption in this vocabulary, or None if there is none."""
    distance = int(_table(automaton, vocabulary).distance[0])
    return distance if distance < UNREACHABLE else None


def _table(automaton: Automaton, vocabulary: Vocabulary) -> _Table:
    named = [word for word in automaton.columns if word in vocabulary and word not in SPECIAL_WORDS]
    targets = np.array(automaton.table)[:, [0, *(automaton.columns[word] for word in named)]]
    has_other_words = len(vocabulary) > len(SPECIAL_WORDS) + len(named)
    usable = targets if has_other_words else targets[:, 1:]
    distance = np.where(automaton.accepting, 0, UNREACHABLE)
    while ((nearer := distance[usable].min(axis=1, initial=UNREACHABLE) + 1) < distance).any():
        distance = np.minimum(distance, nearer)
    return _Table([vocabulary.ids[word] for word in named], targets, distance)
