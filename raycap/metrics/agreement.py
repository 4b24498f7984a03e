"""How far a caption agrees with other captions that the same model would write for its photo."""

from collections.abc import Sequence
from statistics import fmean

from raycap.text.labels import FUNCTION_WORDS, stem
from raycap.text.tokenizer import tokenize


def agreement(caption: str, others: Sequence[str]) -> float:
    """From 0 to 1: the mean F1 of its content words with each other's. It needs no model or corpus."""
    ours = _content(caption)
    return fmean(2 * len(ours & own) / max(len(ours) + len(own), 1) for own in map(_content, others))


def _content(text: str) -> set[str]:
    return {stem(word) for word in tokenize(text) if word not in FUNCTION_WORDS}
