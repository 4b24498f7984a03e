"""Picks a photo's best captions from a model's samples, by what people wrote about other photos."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raycap.decoding.ids import word_mask
from raycap.metrics.cider_matrix import CiderMatrix
from raycap.metrics.ngrams import Caption, NGrams
from raycap.metrics.reward import Reward, ended
from raycap.text.vocabulary import Vocabulary


class Jury:
    """Each written caption votes with a sample's CIDEr-D against it, and weighs as much as it fits the photo.

    `drawn` are those captions' embeddings and `crowd` some photos', all of length 1.
    """

    def __init__(
        self, written: Sequence[Caption], drawn: Tensor, crowd: Tensor, reward: Reward, sharpness: float
    ) -> None:
        assert reward.frequencies
        assert isinstance(reward.vocabulary, Vocabulary)
        self.words = reward.vocabulary.words
        self.scores = CiderMatrix(ended([[caption] for caption in written]), reward.frequencies)
        self.keys = sharpness * drawn.T
        # Without this, a vague caption that fits every photo a little would outvote the others.
        self.usual_fit = (crowd @ self.keys).logsumexp(dim=0)

    def __call__(self, ids: Tensor, photos: Tensor) -> Tensor:
        """(images, samples), from (images, samples, length) ids. What suits any photo scores nothing."""
        lengths = word_mask(ids).sum(dim=2).tolist()
        samples = [
            [[self.words[word] for word in row[:length]] for row, length in zip(rows, own, strict=True)]
            for rows, own in zip(ids.tolist(), lengths, strict=True)
        ]
        votes = torch.from_numpy(self.scores(NGrams.of(samples))).to(photos).unflatten(0, ids.shape[:2])
        weights = (photos @ self.keys - self.usual_fit).softmax(dim=1)
        return (votes @ weights[:, :, None])[:, :, 0] - votes.mean(dim=2)
