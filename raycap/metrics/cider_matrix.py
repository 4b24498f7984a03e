"""CIDEr-D of a few captions against the references of every image, as one sparse matrix product."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from raycap.metrics.cider import DocumentFrequencies, length_factor
from raycap.metrics.ngrams import ORDERS, Indices, Keys, NGrams, combine


class CiderMatrix:
    """The k-th use of an n-gram in a caption is a term of its own, so a product clips as CIDEr-D does."""

    def __init__(self, references: NGrams, frequencies: DocumentFrequencies) -> None:
        self.references, self.frequencies = references, frequencies
        keys, rows = _terms(references)
        self._keys, terms = np.unique(keys, return_inverse=True)
        shape = (len(self._keys), len(references.length))
        self._matrix = csr_array((self._unit(references)[rows], (terms, references.caption[rows])), shape)

    def __call__(self, captions: NGrams) -> NDArray[np.float64]:
        """(captions, images)."""
        keys, rows = _terms(captions)
        terms = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        known = self._keys[terms] == keys
        values, rows = self._unit(captions) / captions.count, rows[known]
        shape = (len(captions.length), len(self._keys))
        ours = csr_array((values[rows], (captions.caption[rows], terms[known])), shape)

        lengths, own_length = np.unique(captions.length, return_inverse=True)
        scores = (ours @ self._matrix).toarray()
        scores *= length_factor(lengths[:, None] - self.references.length)[own_length]
        counts = np.bincount(self.references.image)
        return np.add.reduceat(scores, counts.cumsum() - counts, axis=1) / counts / ORDERS

    def _unit(self, ngrams: NGrams) -> NDArray[np.float64]:
        """TF-IDF of each row, with length 1 in each order of a caption."""
        weights = self.frequencies.weights(ngrams)
        norms = np.sqrt(ngrams.total(weights**2))[ngrams.caption, ngrams.order]
        return weights / np.where(norms > 0, norms, 1.0)


def _terms(ngrams: NGrams) -> tuple[Keys, Indices]:
    """A key for each use of each n-gram, and its row."""
    rows = np.repeat(np.arange(len(ngrams.key)), ngrams.count)
    use = np.arange(len(rows)) - (ngrams.count.cumsum() - ngrams.count)[rows]
    return combine(ngrams.key[rows], use), rows
