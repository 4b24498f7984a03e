"""Paired bootstrap intervals over images (Koehn 2004)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]
_AT_ONCE = 100


class Tally(NamedTuple):
    """A score as a function of sums over images, so that a resample costs one matrix product."""

    parts: Values
    """(images, parts)."""
    from_sums: Callable[[Values], Values]
    """From (resamples, parts) to (resamples,). NaN where the score is not defined."""

    @property
    def value(self) -> float:
        return float(self.from_sums(self.parts.sum(axis=0, keepdims=True))[0])


def mean_of_ratios(above: Values, below: Values, counted: Values | None = None) -> Tally:
    """Each is (images, groups). The mean is over the groups with anything `counted`, by default `below`."""

    def from_sums(sums: Values) -> Values:
        top, bottom, count = np.split(sums, 3, axis=1)
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.asarray(np.where(count > 0, top / bottom, 0).sum(axis=1) / (count > 0).sum(axis=1))

    return Tally(np.hstack([above, below, below if counted is None else counted]), from_sums)


def paired_interval(ours: Sequence[Tally], theirs: Sequence[Tally], resamples: int) -> tuple[float, float]:
    """The central 95% of the difference of the two means. All tallies get the same resampled images."""
    images, chance, differences = len(ours[0].parts), np.random.default_rng(0), []
    for done in range(0, resamples, _AT_ONCE):
        times = chance.multinomial(images, np.full(images, 1 / images), min(_AT_ONCE, resamples - done))
        first, second = (
            np.mean([tally.from_sums(times @ tally.parts) for tally in side], axis=0)
            for side in (ours, theirs)
        )
        differences.append(first - second)
    low, high = np.nanpercentile(np.concatenate(differences), [2.5, 97.5])
    return float(low), float(high)
