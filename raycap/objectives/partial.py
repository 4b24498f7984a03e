"""The contrast that PS3 adds to the cross-entropy of completed captions."""

import math

import torch.nn.functional as F
from torch import Tensor

from raycap.models.captioner import Captioner

_LOOK_ALIKES = 2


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
