"""Scores for objects that no training caption mentions (Anderson et al. 2018, section 5.1)."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from raycap.metrics.captions import Scores, score_subsets
from raycap.metrics.mentions import MentionCounts
from raycap.text.labels import Mentions

_BY_DOMAIN = ("CIDEr", "METEOR", "SPICE")


@dataclass(frozen=True)
class NovelObjects:
    forms: Mapping[str, Sequence[str]]
    """The phrases that count as a mention of each object."""

    def mentioning(self, texts: Mapping[str, Sequence[str]]) -> dict[str, set[str]]:
        """For each object, the images of which any text names it."""
        mentions, images = Mentions(self.forms), {name: set[str]() for name in self.forms}
        for image_id, group in texts.items():
            for name in mentions(*group):
                images[name].add(image_id)
        return images

    def by_references(
        self, captions: Mapping[str, str], references: Mapping[str, Sequence[str]]
    ) -> dict[str, MentionCounts]:
        return self._counts(captions, self.mentioning(references))

    def by_labels(
        self, captions: Mapping[str, str], labels: Mapping[str, Collection[str]]
    ) -> dict[str, MentionCounts]:
        showing = {name: set[str]() for name in self.forms}
        for image_id, own in labels.items():
            for name in showing.keys() & own:
                showing[name].add(image_id)
        return self._counts(captions, showing)

    def scores(
        self, captions: Mapping[str, str], references: Mapping[str, Sequence[str]], java: bool
    ) -> Scores:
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
