"""How well captions name an object, as Hendricks et al. (2016) count it."""

from collections.abc import Set
from typing import NamedTuple


class MentionCounts(NamedTuple):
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
