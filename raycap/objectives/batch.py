"""One batch of cached rows, as tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from raycap.metrics.ngrams import Caption


@dataclass(frozen=True)
class Batch:
    """A tensor that the stage's stream does not carry is empty. "Small" means shrunk to a drawing's size."""

    references: Sequence[Sequence[Caption]]
    """All the tokenized captions of each image."""
    captions: Tensor
    """(images, captions, length): ids of some references, drawn at random."""
    features: Tensor  # (images, regions, channels)
    small_features: Tensor  # (images, 1, channels)
    small_regions: Tensor  # (images, regions, channels)
    small_log_posterior: Tensor  # (images, classes): log p(y|I*)
    small_pictures: Tensor  # (images, 3, side, side)
    labels: Sequence[Sequence[str]] = ()
    ids: Sequence[str] = ()
