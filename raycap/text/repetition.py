"""How far a user's captions repeat each other."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

from raycap.text.tokenizer import tokenize

_RUN = 4
_CAPTIONS_MEASURED = 200
"""Among more, any wording comes up again."""
_IN_A_TEMPLATE = 0.25
"""A run of words that this share of the captions have belongs to a template."""
_IN_A_SHORT_TEMPLATE = 0.9
"""Two words come up by chance far more often than four do, so nearly all captions must have them."""


def repetition(captions: Sequence[str]) -> float:
    """The share of their runs of four words that another caption has too. Everyday captions have 0.1."""
    runs = _runs(captions)
    return sum(count for count in runs.values() if count > 1) / max(runs.total(), 1)


def has_a_template(captions: Sequence[str]) -> bool:
    """Whether many of them fill in one pattern, such as "Studio shot of ... on a white background"."""
    measured = min(len(captions), _CAPTIONS_MEASURED)

    def is_shared(counts: Iterable[int], share: float) -> bool:
        return max(counts, default=0) >= max(share * measured, 2)

    has_a_long_one = is_shared(_runs(captions).values(), _IN_A_TEMPLATE)
    return has_a_long_one or is_shared(_short_phrases(captions).values(), _IN_A_SHORT_TEMPLATE)


def _short_phrases(captions: Sequence[str]) -> Counter[tuple[str, ...]]:
    """How many captions have each pair of words, and each heading such as "Colour:"."""
    phrases = Counter[tuple[str, ...]]()
    for caption in captions[:_CAPTIONS_MEASURED]:
        words = caption.lower().split()
        headings = [(word,) for word in words if word.endswith(":")]
        phrases.update({*pairwise(words), *headings})
    return phrases


def _runs(captions: Sequence[str]) -> Counter[tuple[str, ...]]:
    """How many captions have each run of words."""
    runs = Counter[tuple[str, ...]]()
    for words in map(tokenize, captions[:_CAPTIONS_MEASURED]):
        runs.update({tuple(words[start : start + _RUN]) for start in range(len(words) - _RUN + 1)})
    return runs
