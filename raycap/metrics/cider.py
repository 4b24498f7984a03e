"""CIDEr-D (Vedantam et al. 2015), on pycocoevalcap's scale."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from raycap.metrics.ngrams import ORDERS, Keys, NGrams, matching_rows

_LENGTH_SIGMA = 6.0


@dataclass(frozen=True)
class DocumentFrequencies:
    """For each n-gram, the number of images whose references hold it."""

    keys: Keys  # sorted
    counts: NDArray[np.float64]
    images: int

    @classmethod
    def of(cls, parts: Iterable[NGrams]) -> "DocumentFrequencies":
        """Count over references that come in parts, each with images of its own."""
        keys, counts, images = [np.zeros(1, np.uint64)], [np.zeros(1, np.intp)], 0  # never empty
        for part in parts:
            _, once_for_each_image = np.unique(part.keys_within_image(), return_index=True)
            key, count = np.unique(part.key[once_for_each_image], return_counts=True)
            keys.append(key)
            counts.append(count)
            images += len(np.unique(part.image))
        distinct, places = np.unique(np.concatenate(keys), return_inverse=True)
        return cls(distinct, np.bincount(places, np.concatenate(counts)).astype(np.float64), images)

    def weights(self, ngrams: NGrams) -> NDArray[np.float64]:
        """TF-IDF of each row. An unseen n-gram counts as seen once."""
        place = np.searchsorted(self.keys, ngrams.key).clip(max=len(self.keys) - 1)
        seen = np.where(self.keys[place] == ngrams.key, self.counts[place], 1.0)
        return np.log(self.images / seen) * ngrams.count


def cider(candidates: NGrams, references: NGrams, frequencies: DocumentFrequencies) -> NDArray[np.float64]:
    """Each candidate's score against the references of its image."""
    ours, theirs = frequencies.weights(candidates), frequencies.weights(references)
    our_norm, their_norm = np.sqrt(candidates.total(ours**2)), np.sqrt(references.total(theirs**2))

    left, right = matching_rows(candidates.keys_within_image(), references.keys_within_image())
    candidate, reference, order = candidates.caption[left], references.caption[right], candidates.order[left]
    norms = our_norm[candidate, order] * their_norm[reference, order]
    cosine = np.minimum(ours[left], theirs[right]) * theirs[right] / np.where(norms > 0, norms, 1.0)
    gap = candidates.length[candidate] - references.length[reference]
    total = np.bincount(
        candidate, cosine * np.exp(-(gap**2) / (2 * _LENGTH_SIGMA**2)), len(candidates.length)
    )
    return 10.0 * total / ORDERS / np.bincount(references.image)[candidates.image]
