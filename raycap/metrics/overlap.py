"""N-gram counts of one training batch, by comparing every place of a caption with every place of another.

It gives what `NGrams` gives by sorting. Its cost grows with the square of the longest caption, but for
a few hundred short captions it is several times faster. Captions are the last axis, where numpy is fast.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from raycap.metrics.ngrams import ORDERS, Caption, Indices, Keys, combine, word_key

Counts = NDArray[np.unsignedinteger]


class Padded(NamedTuple):
    words: Keys  # (places, captions), with 0 after the end
    length: Indices  # (captions,)
    image: Indices  # (captions,), in rising order

    @classmethod
    def of(cls, captions_by_image: Sequence[Sequence[Caption]], last: str) -> Self:
        """Each caption gets the word `last` at its end."""
        captions = list(chain.from_iterable(captions_by_image))
        length = np.fromiter(map(len, captions), np.intp)
        words = np.zeros((len(captions), max(length.max() + 1, ORDERS)), np.uint64)
        keys = np.fromiter(map(word_key, chain.from_iterable(captions)), np.uint64)
        words[np.arange(words.shape[1]) < length[:, None]] = keys
        words[np.arange(len(captions)), length] = word_key(last)
        image = np.repeat(np.arange(len(captions_by_image)), list(map(len, captions_by_image)))
        return cls(np.ascontiguousarray(words.T), length + 1, image)

    def ngrams(self) -> Keys:
        """(orders, places, captions): the key of the n-gram that starts at each place, where one does."""
        keys = np.zeros((ORDERS, *self.words.shape), np.uint64)
        keys[0] = self.words
        for order in range(1, ORDERS):
            keys[order, :-order] = combine(keys[order - 1, :-order], self.words[order:])
        return keys

    def own_counts(self) -> Counts:
        return occurrences(self.words, self.words)


def occurrences(ours: Keys, theirs: Keys) -> Counts:
    """(orders, places, captions): how often the n-gram at each place of ours is in the same column of theirs.

    It is 0 where no n-gram starts.
    """
    counts = np.zeros((ORDERS, *ours.shape), np.min_scalar_type(len(theirs)))
    same_word = same = (theirs[:, None] == ours) & (ours != 0)  # (their places, our places, captions)
    for order in range(ORDERS):
        if order:
            same = same[:-1, :-1] & same_word[order:, order:]
        same.view(np.uint8).sum(axis=0, dtype=counts.dtype, out=counts[order, : same.shape[1]])
    return counts
