"""Equations 7 to 10 of Huang et al. 2018, and alpha: how far a drawing is from its photo."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from raycap.engine.model import Context, Networks
from raycap.lstm.backbone import View
from raycap.methods.self_critical import CaptionTerms
from raycap.papers.features import DrawingBatch, observer_of
from raycap.papers.pixels import centred, pixel_distance
from raycap.papers.settings import Distance

ALPHA_COLUMNS = {"classes": "small_log_posterior", "pixels": "small_pixels", "damsm": "small_regions"}
"""The column of the feature cache that each kind of alpha compares a drawing with."""


def turbo_loss(alpha: Tensor | float, captions: CaptionTerms, beta1: float, beta2: float) -> Tensor:
    """Blend the loop's feedback with the supervised losses (eq. 7; eq. 8 where gamma is above 0)."""
    feedback = alpha - captions.reward
    supervised = beta1 * alpha + (1 - beta1) * captions.caption_loss
    return beta2 * feedback + (1 - beta2) * supervised


def unlabelled_loss(alpha: Tensor, captions: CaptionTerms, beta1: float) -> Tensor:
    """Eq. 9 where gamma is 0, and eq. 10 where it is 1. The paper prints a plus before that reward."""
    return beta1 * alpha + (1 - beta1) * captions.caption_loss


def divergence(real: Tensor, drawn: Tensor) -> Tensor:
    """(images,): KL(p(y|I*) ‖ p(y|Î)), from (images, classes) log-posteriors."""
    probabilities = real.exp()
    log_ratios = real - drawn
    return (probabilities * log_ratios).sum(dim=-1)


@dataclass(frozen=True)
class Alpha:
    """How far drawings are from photos."""

    kind: Distance

    def __call__(
        self,
        context: Context,
        networks: Networks,
        photos: DrawingBatch,
        pictures: Tensor,
        view: View | None = None,
    ) -> Tensor:
        """(pictures,): each picture's distance from its photo, or from the batch's only photo.

        A caller that has the pictures' `view` already saves a pass through the frozen networks.
        """
        if self.kind == "pixels":
            return pixel_distance(centred(pictures), centred(photos.small_pictures))

        if view is None:
            view = observer_of(context)(pictures)
        if self.kind == "classes":
            return divergence(photos.small_log_posterior, view.log_posterior)

        photo_codes = networks.damsm.image(photos.small_regions).whole  # (photos, width)
        drawing_codes = networks.damsm.image(view.regions).whole  # (pictures, width)
        return 1 - F.cosine_similarity(photo_codes, drawing_codes)
