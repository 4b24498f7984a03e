"""CIDEr-D (Vedantam et al. 2015), on pycocoevalcap's scale."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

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
        """TF-IDF of each row."""
        return self.rarity(ngrams.key) * ngrams.count

    def rarity(self, keys: Keys) -> NDArray[np.float64]:
        """The IDF of each n-gram. An unseen one counts as seen once."""
        shift, first = self._directory
        place = first[(keys >> shift).astype(np.intp)]
        behind = np.arange(len(keys))
        while len(
            behind := behind[(self.keys[place[behind]] < keys[behind]) & (place[behind] < len(self.keys) - 1)]
        ):
            place[behind] += 1
        return np.log(self.images / np.where(self.keys[place] == keys, self.counts[place], 1.0))

    @cached_property
    def _directory(self) -> tuple[np.uint64, NDArray[np.int32]]:
        """Keys are hashes, so their first bits say where they lie to within a step or two."""
        bits = len(self.keys).bit_length() + 1
        shift = np.uint64(64 - bits)
        counts = np.bincount((self.keys >> shift).astype(np.intp), minlength=1 << bits)
        return shift, (counts.cumsum() - counts).clip(max=len(self.keys) - 1).astype(np.int32)


def length_factor(gap: NDArray[np.integer]) -> NDArray[np.float64]:
    """CIDEr-D's penalty for a difference in length, with its scale of 10."""
    return 10.0 * np.exp(-(gap**2) / (2 * _LENGTH_SIGMA**2))


def cider(candidates: NGrams, references: NGrams, frequencies: DocumentFrequencies) -> NDArray[np.float64]:
    """Each candidate's score against the references of its image."""
    ours, theirs = frequencies.weights(candidates), frequencies.weights(references)
    our_norm, their_norm = np.sqrt(candidates.total(ours**2)), np.sqrt(references.total(theirs**2))

    left, right = matching_rows(candidates.keys_within_image(), references.keys_within_image())
    candidate, reference, order = candidates.caption[left], references.caption[right], candidates.order[left]
    norms = our_norm[candidate, order] * their_norm[reference, order]
    cosine = np.minimum(ours[left], theirs[right]) * theirs[right] / np.where(norms > 0, norms, 1.0)
    gap = candidates.length[candidate] - references.length[reference]
    total = np.bincount(candidate, cosine * length_factor(gap), len(candidates.length))
    return total / ORDERS / np.bincount(references.image)[candidates.image]
