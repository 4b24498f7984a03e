"""Step 2 of PS3: learn from captions and from completed partial captions alike."""

import math
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from raycap.models.captioner import Captioner
from raycap.objectives.captioning import cross_entropy

_LOOK_ALIKES = 2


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
    completed = cross_entropy(model, partial_features, completions[:, None], smoothing)
    share = len(completions) / (len(completions) + len(captions))
    return PartialTerms((1 - share) * complete + share * completed, complete, completed)


def contrast_loss(
    model: Captioner, features: Tensor, partial_features: Tensor, completions: Tensor, new_words: Tensor
) -> Tensor:
    """-log p(no new word) along each completion, for the images of `features` that look most like its own.

    Those images lack the new objects. Without this, a sentence's start is cue enough for a new word, and
    the model never learns to look. `new_words` is (vocab,), True for the words that name those objects.
    """
    ours, theirs = (F.normalize(part.mean(dim=1), dim=1) for part in (partial_features, features))
    alike = (ours @ theirs.T).topk(min(_LOOK_ALIKES, len(features))).indices  # (completions, look-alikes)
    captions = completions.repeat_interleave(alike.shape[1], dim=0)[:, None]
    logits = model(features[alike.flatten()], captions).float()
    other = logits.masked_fill(new_words, -math.inf).logsumexp(dim=1)
    return (logits.logsumexp(dim=1) - other).sum() / len(captions)
