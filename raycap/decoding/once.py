"""Keeps a small captioner from saying a taught name twice, as in "apple of apple"."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from raycap.decoding.protocol import Decoder
from raycap.text.codec import Codec
from raycap.text.tokenizer import tokenize
from raycap.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class _NamingOnce:
    """Its state is the model's, and the (rows, words) that each row may no longer say."""

    model: Decoder
    words: Tensor  # (words,): ids
    name: Tensor  # (words,): the name that each belongs to

    def encode(self, features: Tensor) -> Any:
        return self.model.encode(features)

    def start(self, memory: Any, images: Tensor) -> Any:
        return self.model.start(memory, images), images.new_zeros(
            len(images), len(self.words), dtype=torch.bool
        )

    def step(self, memory: Any, state: Any, words: Tensor) -> tuple[Tensor, Any]:
        log_probabilities, own = self.model.step(memory, state[0], words)
        said = torch.where(words[:, None] == self.words, self.name, -1).amax(dim=1, keepdim=True)
        used = state[1] | (said == self.name)
        log_probabilities[:, self.words] = log_probabilities[:, self.words].masked_fill(used, -math.inf)
        return log_probabilities, (own, used)

    def reorder(self, state: Any, rows: Tensor) -> Any:
        return self.model.reorder(state[0], rows), state[1][rows]


def naming_once(
    model: Decoder, codec: Codec, names: Iterable[Sequence[str]], device: torch.device
) -> Decoder:
    """Each name is a list of phrases. Once one has ended, the last word of none may come again."""
    if not isinstance(codec, Vocabulary):
        return model
    name_of = {
        codec.ids[word]: number
        for number, phrases in enumerate(sorted(map(tuple, names)))
        for phrase in phrases
        for word in tokenize(phrase)[-1:]
        if word in codec
    }
    if not name_of:
        return model
    return _NamingOnce(
        model, *(torch.tensor(list(part), device=device) for part in (name_of, name_of.values()))
    )
