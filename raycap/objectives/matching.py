"""The DAMSM loss (Xu et al. 2018, eq. 7 to 14)."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from raycap.decoding.ids import word_mask
from raycap.models.damsm import ImageCode, Text
from raycap.objectives.gathering import gather_rows, largest, worker_count
from raycap.objectives.settings import MatchingSettings
from raycap.text.vocabulary import END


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
    """Each image must pick its caption from the batch, and each caption its image.

    The batch is that of all workers, who call this together: few rivals would make the task too easy.
    """
    text = _of_all_workers(text)
    own = torch.arange(len(text.ids), device=text.ids.device)
    twins = (text.ids[:, None] == text.ids).all(dim=2) & (own[:, None] != own)  # equal captions are no rivals

    def both_ways(scores: Tensor) -> Tensor:
        """From (this worker's images, all captions)."""
        logits = (settings.gamma3 * gather_rows(scores)).masked_fill(twins, -math.inf)
        return F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)

    with torch.autocast(own.device.type, enabled=False):  # the gammas magnify rounding fifty times
        sentence_scores = F.normalize(image.whole, dim=1) @ F.normalize(text.sentence, dim=1).T
        return MatchingLoss(both_ways(word_scores(image.regions, text, settings)), both_ways(sentence_scores))


def _of_all_workers(text: Text) -> Text:
    if worker_count() == 1:
        return text
    padding = largest(text.ids.shape[1], text.ids.device) - text.ids.shape[1]
    ids = gather_rows(F.pad(text.ids, (0, padding), value=END))
    words = gather_rows(F.pad(text.words, (0, 0, 0, padding)))
    return Text(words, gather_rows(text.sentence), word_mask(ids), ids)
