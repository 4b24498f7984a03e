"""ROUGE-L (Lin 2004), as pycocoevalcap defines it."""

from collections.abc import Sequence

from raycap.metrics.ngrams import Caption

_BETA = 1.2


def rouge_l(candidate: Caption, references: Sequence[Caption]) -> float:
    """The F-measure of the best precision and the best recall, which may come from different references."""
    places: dict[str, int] = {}
    for index, word in enumerate(candidate):
        places[word] = places.get(word, 0) | 1 << index
    every = (1 << len(candidate)) - 1
    precision = recall = 0.0
    for reference in references:
        # Bit-parallel longest common subsequence (Hyyrö 2004): each zero bit is a matched word.
        row = every
        for word in reference:
            if match := row & places.get(word, 0):
                row = ((row + match) | (row - match)) & every
        if common := len(candidate) - row.bit_count():
            precision = max(precision, common / len(candidate))
            recall = max(recall, common / len(reference))
    return (1 + _BETA**2) * precision * recall / (recall + _BETA**2 * precision) if precision else 0.0
