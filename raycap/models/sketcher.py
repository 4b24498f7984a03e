"""A drawing model without pixels: from the words of a caption straight to a photo's features."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from raycap.text.vocabulary import SPECIAL_WORDS

_AT_ONCE = 2048


class Sketcher(NamedTuple):
    """Ridge regression on which words a caption holds. Photos and drawings meet as vectors of length 1."""

    weight: Tensor  # (words, channels)
    bias: Tensor  # (channels,)
    centre: Tensor  # (channels,): what all photos share, and so says nothing of one

    @classmethod
    def fit(cls, features: Tensor, captions: Tensor, image: Tensor, words: int, ridge: float) -> Self:
        """From (images, regions, channels) features, (captions, length) ids, and each caption's image."""
        centre = _pooled(features).mean(dim=0)
        targets = F.normalize(_pooled(features) - centre)[image]
        gram, cross = ridge * torch.eye(words, device=centre.device), centre.new_zeros(words, len(centre))
        mean = sum(_bags(ids, words).sum(dim=0) for ids in captions.split(_AT_ONCE)) / len(captions)
        for ids, own in zip(captions.split(_AT_ONCE), targets.split(_AT_ONCE), strict=True):
            centred = _bags(ids, words) - mean
            gram.addmm_(centred.T, centred)
            cross.addmm_(centred.T, own)
        weight = torch.linalg.solve(gram, cross)
        return cls(weight, targets.mean(dim=0) - mean @ weight, centre)

    def draw(self, captions: Tensor) -> Tensor:
        """(captions, channels), from (captions, length) ids."""
        drawn = [_bags(ids, len(self.weight)) @ self.weight for ids in captions.split(_AT_ONCE)]
        return F.normalize(torch.cat(drawn) + self.bias)

    def look(self, features: Tensor) -> Tensor:
        """(images, channels)."""
        return F.normalize(_pooled(features) - self.centre)


def _pooled(features: Tensor) -> Tensor:
    return F.layer_norm(features.mean(dim=1), features.shape[-1:])


def _bags(captions: Tensor, words: int) -> Tensor:
    bags = torch.zeros(len(captions), words, device=captions.device).scatter_(1, captions, 1.0)
    bags[:, : len(SPECIAL_WORDS)] = 0
    return bags
