"""Scores for objects that no training caption mentions (Anderson et al. 2018, section 5.1)."""

from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from raycap.metrics.bleu import bleu_tally
from raycap.metrics.bootstrap import Tally, Values, mean_of_ratios
from raycap.metrics.captions import Scores, score_subsets
from raycap.metrics.cider import DocumentFrequencies, cider
from raycap.metrics.ngrams import NGrams
from raycap.text.labels import Mentions, Texts
from raycap.text.tokenizer import tokenize

_BY_DOMAIN = ("CIDEr", "METEOR", "SPICE")


class MentionCounts(NamedTuple):
    """How well captions name an object, as Hendricks et al. (2016) count it."""

    named: int
    """Images that show the object, and whose caption names it."""
    positives: int
    wrongly_named: int
    negatives: int

    @classmethod
    def of(cls, naming: Set[str], showing: Set[str], images: Set[str]) -> "MentionCounts":
        """Among `images`, from the ids of those whose caption names the object and those that show it."""
        naming, showing = naming & images, showing & images
        return cls(len(naming & showing), len(showing), len(naming - showing), len(images - showing))

    def plus(self, other: "MentionCounts") -> "MentionCounts":
        return MentionCounts(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))

    @property
    def f1(self) -> float:
        return 2 * self.named / max(self.named + self.wrongly_named + self.positives, 1)


@dataclass(frozen=True)
class NovelObjects:
    forms: Texts
    """The phrases that count as a mention of each object."""

    def mentioning(self, texts: Texts) -> dict[str, set[str]]:
        """For each object, the images of which any text names it."""
        mentions, images = Mentions(self.forms), {name: set[str]() for name in self.forms}
        for image_id, group in texts.items():
            for name in mentions(*group):
                images[name].add(image_id)
        return images

    def by_references(self, captions: Mapping[str, str], references: Texts) -> dict[str, MentionCounts]:
        return self._counts(captions, self.mentioning(references))

    def by_labels(self, captions: Mapping[str, str], labels: Texts) -> dict[str, MentionCounts]:
        showing = {name: set[str]() for name in self.forms}
        for image_id, own in labels.items():
            for name in showing.keys() & own:
                showing[name].add(image_id)
        return self._counts(captions, showing)

    def scores(self, captions: Mapping[str, str], references: Texts, java: bool) -> Scores:
        """The usual scores, and some out of and in domain. Out-of-domain ones are means over the objects."""
        outside = [images for images in self.mentioning(references).values() if images]
        inside = set(references).difference(*outside)
        subsets = [set(references), *outside, *[inside] * bool(inside)]
        (whole, *parts), notes = score_subsets(captions, references, subsets, java)
        values = {}
        for domain, own in (("out", parts[: len(outside)]), ("in", parts[len(outside) :])):
            for name in (name for name in _BY_DOMAIN if own and name in whole):
                values[f"{name}_{domain}"] = fmean(part[name] for part in own)
        if not outside:
            notes.append("No out-of-domain scores: no validation caption mentions a new object.")
        return Scores(values | whole, notes)

    def _counts(self, captions: Mapping[str, str], showing: dict[str, set[str]]) -> dict[str, MentionCounts]:
        naming = self.mentioning({image_id: [text] for image_id, text in captions.items()})
        return {name: MentionCounts.of(naming[name], showing[name], captions.keys()) for name in self.forms}


def mean_f1(counts: Collection[MentionCounts]) -> Scores:
    """Over the objects that some validation image shows."""
    shown = [own.f1 for own in counts if own.positives]
    left_out = len(counts) - len(shown)
    notes = [f"F1 leaves out {left_out} of {len(counts)} new objects: no validation image shows them."]
    return Scores({"F1": fmean(shown)} if shown else {}, notes if left_out else [])


class Scorer:
    """A job's scores, in the form that can be resampled. Document frequencies stay those of all images."""

    def __init__(self, references: Texts, novel: NovelObjects | None) -> None:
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

    def _mentions(self, texts: Texts) -> Values:
        """(images, objects)."""
        groups = self.novel.mentioning(texts).values() if self.novel else ()
        return np.array([[image_id in group for group in groups] for image_id in self.ids], dtype=np.float64)
