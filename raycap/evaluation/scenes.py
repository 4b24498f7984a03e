"""Checks against the truth of the built-in scenes. They use no network, so none can be fooled."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from raycap.data.scenes import COLOURS, SHAPES
from raycap.text.tokenizer import tokenize

_COLOURED = 80  # the least spread between a pixel's channels; backgrounds are grey
_SMALLEST_SHAPE = 0.02


def names_colour_and_shape(caption: str, labels: Collection[str]) -> bool:
    """Whether the caption names the scene's colour and shape, and no others."""
    return {word for word in tokenize(caption) if word in COLOURS or word in SHAPES} == set(labels)


def has_colour(pixels: NDArray[np.uint8], labels: Collection[str]) -> bool:
    """Whether a patch of the picture is coloured, and most of that is nearest to the scene's colour."""
    flat = pixels.reshape(-1, 3).astype(np.int32)
    coloured = flat[np.ptp(flat, axis=1) >= _COLOURED]
    if len(coloured) < _SMALLEST_SHAPE * len(flat):
        return False
    nearest = ((coloured[:, None] - np.array(list(COLOURS.values()))) ** 2).sum(axis=2).argmin(axis=1)
    return bool(np.array([name in labels for name in COLOURS])[nearest].mean() > 0.5)
