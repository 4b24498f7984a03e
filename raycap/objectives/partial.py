"""The contrast that PS3 adds to the cross-entropy of completed captions."""

import math
from collections.abc import Collection, Sequence

import torch.nn.functional as F
from torch import Tensor

from raycap.decoding.ids import word_mask
from raycap.models.captioner import Captioner
from raycap.text.vocabulary import END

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


def name_contrast_loss(
    model: Captioner, features: Tensor, completions: Tensor, names: Collection[Sequence[int]]
) -> Tensor:
    """The same on pieces: -log p(no name starts) where each completion's does, for each image of `features`.

    A name's first piece may start other words too, so it is punished at that place alone.
    """
    starts = [row[:place] for row in completions.tolist() if (place := _first_name(row, names)) is not None]
    if not starts or not len(features):
        return features.new_zeros(())
    width = max(map(len, starts)) + 1
    captions = completions.new_tensor([own + [END] * (width - len(own)) for own in starts])
    captions = captions.expand(len(features), -1, -1)
    logits = model(features, captions)[captions[word_mask(captions)] == END].float()
    other = logits.index_fill(1, captions.new_tensor([name[0] for name in names]), -math.inf)
    return (logits.logsumexp(dim=1) - other.logsumexp(dim=1)).mean()


def _first_name(ids: list[int], names: Collection[Sequence[int]]) -> int | None:
    """The place at which it starts."""
    for place in range(len(ids)):
        if any(tuple(ids[place : place + len(name)]) == name for name in names):
            return place
    return None
