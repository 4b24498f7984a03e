"""What every captioner offers to training, beside the decoding protocol."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from raycap.text.vocabulary import UNKNOWN, Vocabulary


class Captioner(nn.Module, ABC):
    """Dropout acts in `forward` alone, so the policy that is sampled and rewarded is the one that decodes."""

    embedding: nn.Embedding

    @abstractmethod
    def forward(self, features: Tensor, captions: Tensor) -> Tensor:
        """Teacher forcing on (images, captions, length) ids: (words, vocab) logits, padding left out."""

    @abstractmethod
    def encode(self, features: Tensor) -> Any: ...

    @abstractmethod
    def start(self, memory: Any, images: Tensor) -> Any: ...

    @abstractmethod
    def step(self, memory: Any, state: Any, words: Tensor) -> tuple[Tensor, Any]: ...

    def reorder(self, state: Any, rows: Tensor) -> Any:
        return type(state)(*(part[rows] for part in state))

    @torch.no_grad()
    def start_from_vectors(self, vocabulary: Vocabulary, vectors: Mapping[str, NDArray[np.float32]]) -> None:
        """Copy in pre-trained vectors, scaled to the unit variance of the words that have none."""
        table = torch.from_numpy(np.stack(list(vectors.values()))).to(self.embedding.weight.device)
        scale = table.square().mean().sqrt().clamp(min=1e-12)
        self.embedding.weight[[vocabulary.ids[word] for word in vectors]] = table / scale


def next_word_distribution(logits: Tensor) -> Tensor:
    """Log-probabilities in which the unknown word has no share: a caption must never hold it."""
    logits = logits.float()
    logits[:, UNKNOWN] = -math.inf
    return logits.log_softmax(dim=1)
