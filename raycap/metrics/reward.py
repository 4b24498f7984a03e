"""Rewards for sampled captions."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from raycap.metrics.bleu import sentence_bleu
from raycap.metrics.cider import DocumentFrequencies, cider
from raycap.metrics.ngrams import Caption, NGrams
from raycap.text.vocabulary import END, SPECIAL_WORDS, Vocabulary

_END_WORD = SPECIAL_WORDS[END]


class Reward:
    """CIDEr-D or BLEU-4 in which the end token is a word; otherwise captions learn to end in "with a".

    `training_references` gives the captions of each training image, for CIDEr's document frequencies.
    """

    def __init__(
        self,
        metric: Literal["cider", "bleu"],
        vocabulary: Vocabulary,
        training_references: Iterable[Sequence[Caption]],
    ) -> None:
        self.vocabulary = vocabulary
        self.frequencies = None
        if metric == "cider":
            images = iter(training_references)
            parts = iter(lambda: list(islice(images, 4096)), [])
            self.frequencies = DocumentFrequencies.of(map(_ended, parts))

    def __call__(
        self, samples: Sequence[Sequence[Sequence[int]]], references: Sequence[Sequence[Caption]]
    ) -> NDArray[np.float64]:
        """Ids of shape (images, samples, words) in; rewards of shape (images, samples) out."""
        ours = NGrams.of([[self._words(ids) for ids in group] for group in samples])
        if self.frequencies:
            rewards = cider(ours, _ended(references), self.frequencies)
        else:
            rewards = sentence_bleu(ours, _ended(references))[:, -1]
        return rewards.reshape(len(samples), -1)

    def _words(self, ids: Sequence[int]) -> list[str]:
        return self.vocabulary.decode(ids) + ([_END_WORD] if END in ids else [])


def _ended(references: Sequence[Sequence[Caption]]) -> NGrams:
    return NGrams.of([[(*caption, _END_WORD) for caption in group] for group in references])
