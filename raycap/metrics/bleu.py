"""BLEU-1 to 4 (Papineni et al. 2002), with pycocoevalcap's smoothing and closest reference length."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raycap.metrics.bootstrap import Tally
from raycap.metrics.ngrams import ORDERS, NGrams, matching_rows

_TINY, _SMALL = 1e-15, 1e-9


class BleuCounts(NamedTuple):
    correct: NDArray[np.number]  # (candidates, orders)
    guessed: NDArray[np.number]  # (candidates, orders)
    length: NDArray[np.number]  # (candidates, 1)
    reference_length: NDArray[np.number]  # (candidates, 1)


def corpus_bleu(candidates: NGrams, references: NGrams) -> NDArray[np.float64]:
    """(orders,), from counts summed over all candidates."""
    return bleu_of(BleuCounts(*(part.sum(0, keepdims=True) for part in _count(candidates, references))))[0]


def bleu_tally(candidates: NGrams, references: NGrams) -> Tally:
    """Corpus BLEU-4."""
    edges = [ORDERS, 2 * ORDERS, 2 * ORDERS + 1]
    parts = np.hstack(_count(candidates, references)).astype(np.float64)
    return Tally(parts, lambda sums: bleu_of(BleuCounts(*np.split(sums, edges, axis=1)))[:, -1])


def _count(candidates: NGrams, references: NGrams) -> BleuCounts:
    left, right = matching_rows(candidates.keys_within_image(), references.keys_within_image())
    most = np.zeros_like(candidates.count)
    np.maximum.at(most, left, references.count[right])

    candidate, reference = matching_rows(candidates.image, references.image)
    lengths = references.length[reference]
    ranked = np.lexsort((lengths, abs(lengths - candidates.length[candidate]), candidate))
    closest = lengths[ranked[np.unique(candidate, return_index=True)[1]]]
    return BleuCounts(
        candidates.total(np.minimum(candidates.count, most)),
        candidates.total(candidates.count),
        candidates.length[:, None],
        closest[:, None],
    )


def bleu_of(counts: BleuCounts) -> NDArray[np.float64]:
    """(candidates, orders)."""
    precisions = (counts.correct + _TINY) / (counts.guessed + _SMALL)
    ratio = (counts.length + _TINY) / (counts.reference_length + _SMALL)
    brevity = np.exp(np.minimum(1 - 1 / ratio, 0))
    return np.asarray(brevity * precisions.cumprod(1) ** (1 / np.arange(1, ORDERS + 1)))
