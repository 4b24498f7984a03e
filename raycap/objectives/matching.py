"""The DAMSM loss (Xu et al. 2018, eq. 7 to 14)."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from raycap.models.damsm import ImageCode, Text
from raycap.objectives.settings import MatchingSettings


class MatchingLoss(NamedTuple):
    word: Tensor
    sentence: Tensor


def word_scores(regions: Tensor, text: Text, settings: MatchingSettings) -> Tensor:
    """(images, captions): how well each image's regions explain each caption's words.

    As in the authors' code, and unlike eq. 10, the score is not divided by gamma2.
    """
    padding = ~text.mask[None, :, :, None]
    # (images, captions, length, regions)
    similarity = torch.einsum("ird,cwd->icwr", regions, text.words)
    attention = (settings.gamma1 * similarity.masked_fill(padding, -math.inf).softmax(dim=2)).softmax(dim=3)
    # The cosine of a word and its region context, without building a context for every pair.
    gram = regions @ regions.transpose(1, 2)
    context_norm = (
        (torch.einsum("icwr,irs->icws", attention, gram) * attention).sum(3).clamp(min=1e-12).sqrt()
    )
    cosine = (attention * similarity).sum(3) / (context_norm * text.words.norm(dim=2)).clamp(min=1e-8)
    return (settings.gamma2 * cosine).masked_fill(~text.mask, -math.inf).logsumexp(dim=2)


def matching_loss(image: ImageCode, text: Text, settings: MatchingSettings) -> MatchingLoss:
    """Each image must pick its caption from the batch, and each caption its image."""
    own = torch.arange(len(text.ids), device=text.ids.device)
    twins = (text.ids[:, None] == text.ids).all(dim=2) & (own[:, None] != own)  # equal captions are no rivals

    def both_ways(scores: Tensor) -> Tensor:
        logits = (settings.gamma3 * scores).masked_fill(twins, -math.inf)
        return F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)

    with torch.autocast(own.device.type, enabled=False):  # the gammas magnify rounding fifty times
        sentence_scores = F.normalize(image.whole, dim=1) @ F.normalize(text.sentence, dim=1).T
        return MatchingLoss(both_ways(word_scores(image.regions, text, settings)), both_ways(sentence_scores))
