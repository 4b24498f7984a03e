"""How the papers' jobs score their captioners. The checks of the scenes use no network, so none is fooled."""

from collections.abc import Collection
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from raycap.data.scenes import COLOURS, SHAPES
from raycap.engine.validation import Validation
from raycap.evaluation.evaluator import Captions, Evaluator
from raycap.metrics.captions import Scores
from raycap.text.tokenizer import tokenize

_COLOURED = 80
"""The least spread between a coloured pixel's channels. Backgrounds are grey."""
_SMALLEST_SHAPE = 0.02


@dataclass(frozen=True)
class PaperValidation(Validation):
    """Its `forms` are those of the novel objects, which a photo shows if a reference mentions them."""

    is_used_for_tuning: bool = False
    is_scenes: bool = False

    def evaluator(self) -> Evaluator:
        references = self.scored_values(self.captioned, "captions")
        return Evaluator.of_novel_objects(references, self.scored_values(self.labelled, "labels"), self.forms)

    def scores(self, captions: Captions, java: bool = False) -> Scores:
        scores = super().scores(captions, java)
        if self.is_scenes:
            labels = self.scored_values(self.captioned, "labels")
            is_right = [names_colour_and_shape(captions[photo], labels[photo]) for photo in labels]
            scores.values["colour_and_shape"] = fmean(is_right)
        return scores


def names_colour_and_shape(caption: str, labels: Collection[str]) -> bool:
    """Whether the caption names the scene's colour and shape, and no others."""
    return {word for word in tokenize(caption) if word in COLOURS or word in SHAPES} == set(labels)


def has_colour(pixels: NDArray[np.uint8], labels: Collection[str]) -> bool:
    """Whether a patch of the picture is coloured, and most of that is nearest to the scene's colour."""
    flat = pixels.reshape(-1, 3).astype(np.int32)
    coloured = flat[np.ptp(flat, axis=1) >= _COLOURED]
    if len(coloured) < _SMALLEST_SHAPE * len(flat):
        return False
    distances = ((coloured[:, None] - np.array(list(COLOURS.values()))) ** 2).sum(axis=2)  # (pixels, colours)
    is_right_colour = np.array([name in labels for name in COLOURS])
    return bool(is_right_colour[distances.argmin(axis=1)].mean() > 0.5)
