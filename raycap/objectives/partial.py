"""Step 2 of PS3: learn from captions and from completed partial captions alike."""

from typing import NamedTuple

from torch import Tensor

from raycap.decoding.ids import word_mask
from raycap.models.captioner import Captioner
from raycap.objectives.captioning import cross_entropy


class PartialTerms(NamedTuple):
    loss: Tensor
    cross_entropy: Tensor
    completion_cross_entropy: Tensor


def partial_loss(
    model: Captioner,
    features: Tensor,
    captions: Tensor,
    partial_features: Tensor,
    completions: Tensor,
    smoothing: float = 0.0,
) -> PartialTerms:
    """The mean over images of -log p(y), where y is a caption or a row of (images, length) completions."""
    complete = cross_entropy(model, features, captions, smoothing)
    if not len(completions):
        return PartialTerms(complete, complete, complete.new_zeros(()))
    completions = completions[:, : int(word_mask(completions).sum(dim=1).max())]
    completed = cross_entropy(model, partial_features, completions[:, None], smoothing)
    share = len(completions) / (len(completions) + len(captions))
    return PartialTerms((1 - share) * complete + share * completed, complete, completed)
