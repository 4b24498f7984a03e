"""What every captioner offers to training, beside the decoding protocol."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from raycap.models.settings import CaptionerSettings
from raycap.text.vocabulary import UNKNOWN, Vocabulary


class Captioner(nn.Module, ABC):
    """Dropout acts in `forward` alone, so the policy that is sampled and rewarded is the one that decodes."""

    embedding: nn.Embedding
    tied = False
    scores_afterwards = False
    """Whether samples get their gradients from one pass over the finished captions, and not from `step`."""
    spoken: int | None = None
    """With tied embeddings, how many words of the vocabulary compete. By default all."""

    def add_output(self, settings: CaptionerSettings) -> None:
        """Tied embeddings start frozen, so that words never seen keep their place among the rest."""
        self.tied = settings.tied
        width = settings.embedding if self.tied else self.embedding.num_embeddings
        self.output = nn.Linear(settings.hidden, width)
        self.embedding.requires_grad_(not self.tied)

    def logits(self, hidden: Tensor) -> Tensor:
        """W h + b, or with tied embeddings E' tanh(W h + b) (Anderson et al. 2018, section 4)."""
        output = self.output(hidden)
        return F.linear(output.tanh(), self.embedding.weight[: self.spoken]) if self.tied else output

    @abstractmethod
    def forward(self, features: Tensor, captions: Tensor) -> Tensor:
        """Teacher forcing on (images, captions, length) ids: (words, vocab) logits, padding left out."""

    @abstractmethod
    def encode(self, features: Tensor) -> Any: ...

    @abstractmethod
    def start(self, memory: Any, images: Tensor) -> Any: ...

    @abstractmethod
    def step(self, memory: Any, state: Any, words: Tensor) -> tuple[Tensor, Any]: ...

    def learns_at_once(self, captions: int, pieces: int) -> int:
        """How many photos fit its memory, with so many captions of that length."""
        return sys.maxsize

    def writes_at_once(self, pieces: int) -> int:
        return sys.maxsize

    def reorder(self, state: Any, rows: Tensor) -> Any:
        return type(state)(*(part[rows] for part in state))

    @torch.no_grad()
    def start_from_vectors(self, vocabulary: Vocabulary, vectors: Mapping[str, NDArray[np.float32]]) -> None:
        """Copy in pre-trained vectors. Unless tied, they get the unit variance of the words without one."""
        table = torch.from_numpy(np.stack(list(vectors.values()))).to(self.embedding.weight.device)
        scale = 1.0 if self.tied else table.square().mean().sqrt().clamp(min=1e-12)
        self.embedding.weight[[vocabulary.ids[word] for word in vectors]] = table / scale


def next_word_distribution(logits: Tensor) -> Tensor:
    """Log-probabilities in which the unknown word has no share: a caption must never hold it."""
    logits = logits.float()
    logits[:, UNKNOWN] = -math.inf
    return logits.log_softmax(dim=1)
