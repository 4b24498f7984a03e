"""All caption scores, from raw text."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from raycap.metrics.bleu import corpus_bleu
from raycap.metrics.cider import DocumentFrequencies, cider
from raycap.metrics.java import JAVA_METRICS, MetricUnavailableError, java_score
from raycap.metrics.ngrams import NGrams
from raycap.metrics.rouge import rouge_l
from raycap.text.tokenizer import tokenize


class Scores(NamedTuple):
    values: dict[str, float]
    """Under pycocoevalcap's names and on its scale."""
    notes: list[str]
    """One line for each score that is missing or means nothing."""


def score_captions(
    captions: Mapping[str, str], references: Mapping[str, Sequence[str]], java: bool = False
) -> Scores:
    """Score each image of `captions`. CIDEr's document frequencies come from these images alone."""
    candidates = [tokenize(caption) for caption in captions.values()]
    groups = [[tokenize(reference) for reference in references[image_id]] for image_id in captions]
    ours, theirs = NGrams.of([[candidate] for candidate in candidates]), NGrams.of(groups)

    values = {f"Bleu_{n}": float(value) for n, value in enumerate(corpus_bleu(ours, theirs), start=1)}
    values["ROUGE_L"] = fmean(map(rouge_l, candidates, groups))
    values["CIDEr"] = float(cider(ours, theirs, DocumentFrequencies.of([theirs])).mean())
    notes = []
    if len(captions) == 1:
        notes.append(
            "CIDEr is 0: with one image every n-gram's weight is zero; score several images at once."
        )
    for name in JAVA_METRICS if java else ():
        try:
            values[name] = java_score(name, candidates, groups)
        except MetricUnavailableError as error:
            notes.append(f"No {name}: {error}")
    return Scores(values, notes)
