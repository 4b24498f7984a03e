"""Scores for generated images, from a network's outputs."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from raycap.errors import InputError

Matrix = NDArray[np.floating]
R_PRECISION_RIVALS = 99


def inception_score(log_posteriors: Matrix, splits: int = 10, seed: int = 0) -> float:
    """exp E KL(p(y|x) ‖ p(y)), averaged over splits (Salimans et al. 2016).

    Rows are shuffled first: a split of images sorted by class would have a narrow p(y).
    """
    if len(log_posteriors) < splits:
        raise InputError(
            f"The Inception score needs an image for each of its {splits} splits and got "
            f"{len(log_posteriors)}; use more images or fewer splits."
        )
    shuffled = np.random.default_rng(seed).permutation(log_posteriors.astype(np.float64))
    scores = []
    for part in np.array_split(shuffled, splits):
        log_marginal = np.logaddexp.reduce(part) - np.log(len(part))
        scores.append(np.exp((np.exp(part) * (part - log_marginal)).sum(1).mean()))
    return float(np.mean(scores))


def frechet_distance(first: Matrix, second: Matrix) -> float:
    """The Fréchet distance between Gaussians fitted to two sets of features (Heusel et al. 2017).

    With covariances AᵀA and BᵀB, the trace of the root of their product is the nuclear norm of ABᵀ.
    That needs no matrix root, so it stays exact with fewer images than dimensions.
    """
    if min(len(first), len(second)) < 2:
        raise InputError("FID needs at least 2 images on each side; use more images.")
    first, second = first.astype(np.float64), second.astype(np.float64)
    a, b = _covariance_factor(first), _covariance_factor(second)
    spread = (a**2).sum() + (b**2).sum() - 2 * np.linalg.norm(a @ b.T, "nuc")
    return float(((first.mean(0) - second.mean(0)) ** 2).sum() + spread)


def _covariance_factor(rows: Matrix) -> Matrix:
    return np.asarray(np.linalg.qr((rows - rows.mean(0)) / np.sqrt(len(rows) - 1), mode="r"))


def r_precision(images: Matrix, texts: Matrix, captions: Sequence[str], seed: int = 0) -> float:
    """The share of images nearer to their own caption than to 99 others (Xu et al. 2018).

    A rival is never the same text as the true caption, and a tie is a miss. Chance is 0.01.
    """
    _, text_ids = np.unique(np.array(captions), return_inverse=True)
    if len(captions) - np.bincount(text_ids).max() < R_PRECISION_RIVALS:
        raise InputError(
            f"R-precision needs {R_PRECISION_RIVALS} other captions for each image; use more images."
        )
    texts = texts / np.linalg.norm(texts, axis=1, keepdims=True).clip(min=1e-12)
    chance = np.random.default_rng(seed)
    hits = 0
    for index, image in enumerate(images):
        rivals = chance.choice(np.flatnonzero(text_ids != text_ids[index]), R_PRECISION_RIVALS, replace=False)
        similarity = texts[[index, *rivals]] @ image
        hits += similarity[0] > similarity[1:].max()
    return hits / len(images)
