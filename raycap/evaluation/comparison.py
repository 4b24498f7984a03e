"""Several models' captions of the same images, side by side with intervals."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np

from raycap.evaluation.novel import NovelObjects
from raycap.metrics.bleu import bleu_tally
from raycap.metrics.bootstrap import Tally, Values, mean_of_ratios, paired_interval
from raycap.metrics.cider import DocumentFrequencies, cider
from raycap.metrics.ngrams import NGrams
from raycap.text.tokenizer import tokenize


class Difference(NamedTuple):
    model: str
    score: str
    seeds: int
    mean: float
    deviation: float | None
    """The standard deviation over the seeds."""
    difference: float | None
    """From the reference model, which has none."""
    low: float | None
    high: float | None


class Scorer:
    """A job's scores, in the form that can be resampled. Document frequencies stay those of all images."""

    def __init__(self, references: Mapping[str, Sequence[str]], novel: NovelObjects | None) -> None:
        self.ids, self.novel = list(references), novel
        self.ngrams = NGrams.of([[tokenize(text) for text in group] for group in references.values()])
        self.frequencies = DocumentFrequencies.of([self.ngrams])
        self.showing = self._mentions(references)

    def __call__(self, captions: Mapping[str, str]) -> dict[str, Tally]:
        ours, showing = NGrams.of([[tokenize(captions[image_id])] for image_id in self.ids]), self.showing
        each, tallies = cider(ours, self.ngrams, self.frequencies)[:, None], {}
        if showing.any():
            naming = self._mentions({image_id: [text] for image_id, text in captions.items()})
            tallies["F1"] = mean_of_ratios(2 * naming * showing, naming + showing, showing)
            tallies["CIDEr_out"] = mean_of_ratios(each * showing, showing)
            if (inside := 1 - showing.max(axis=1, keepdims=True)).any():
                tallies["CIDEr_in"] = mean_of_ratios(each * inside, inside)
        overall = mean_of_ratios(each, np.ones_like(each))
        return tallies | {"CIDEr": overall, "Bleu_4": bleu_tally(ours, self.ngrams)}

    def _mentions(self, texts: Mapping[str, Sequence[str]]) -> Values:
        """(images, objects)."""
        groups = self.novel.mentioning(texts).values() if self.novel else ()
        return np.array([[image_id in group for group in groups] for image_id in self.ids], dtype=np.float64)


def differences(
    models: Mapping[str, Sequence[Mapping[str, Tally]]], reference: str, resamples: int
) -> list[Difference]:
    """Each model has its tallies for each seed."""
    rows = []
    for score in models[reference][0]:
        theirs = [seed[score] for seed in models[reference]]
        for model, seeds in models.items():
            ours = [seed[score] for seed in seeds]
            values = [tally.value for tally in ours]
            deviation = stdev(values) if len(values) > 1 else None
            row = Difference(model, score, len(values), fmean(values), deviation, None, None, None)
            if model != reference:
                low, high = paired_interval(ours, theirs, resamples)
                gain = row.mean - fmean(tally.value for tally in theirs)
                row = row._replace(difference=gain, low=low, high=high)
            rows.append(row)
    return rows


def as_cells(rows: Sequence[Difference]) -> list[list[str]]:
    cells = [["score", "model", "seeds", "mean", "over seeds", "difference", "95% interval"]]
    for row in rows:
        spread = "" if row.deviation is None else f"±{row.deviation:.3f}"
        gain = ["", ""]
        if row.difference is not None:
            gain = [f"{row.difference:+.3f}", f"{row.low:+.3f} to {row.high:+.3f}"]
        cells.append([row.score, row.model, str(row.seeds), f"{row.mean:.3f}", spread, *gain])
    return cells
