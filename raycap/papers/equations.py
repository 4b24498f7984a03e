"""Equations 7 to 10 of Huang et al. 2018, and alpha: how far a drawing is from its photo."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from raycap.decoding.protocol import encode_captions
from raycap.engine.context import Context, Networks
from raycap.engine.features import Batch
from raycap.methods.jury import Fit, Jury
from raycap.methods.selfcritical import CaptionTerms
from raycap.models.backbone import View
from raycap.models.painter import Painter
from raycap.papers.attngan import observer_of
from raycap.papers.pixels import centred, pixel_distance
from raycap.papers.settings import Distance

ALPHA_COLUMNS = {"classes": "small_log_posterior", "pixels": "small_pixels", "damsm": "small_regions"}
_STEEPNESS = 5.0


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
    return (real.exp() * (real - drawn)).sum(dim=-1)


@dataclass(frozen=True)
class Alpha:
    """It is also the loop's `Drawer` for the model that the run trains."""

    kind: Distance

    def __call__(
        self, context: Context, networks: Networks, photos: Batch, pictures: Tensor, view: View | None = None
    ) -> Tensor:
        """(pictures,), each against its own photo or all against one. Their `view` saves a pass."""
        if self.kind == "pixels":
            return pixel_distance(centred(pictures), centred(photos.small_pictures))
        view = view or observer_of(context)(pictures)
        if self.kind == "classes":
            return divergence(photos.small_log_posterior, view.log_posterior)
        codes = (networks.damsm.image(own).whole for own in (photos.small_regions, view.regions))
        return 1 - F.cosine_similarity(*codes)

    def bind(self, jury: Jury, context: Context, networks: Networks) -> Fit:
        """By the ratios of the alphas. So poor drawings, which are all about as far, change no weight."""
        painter, codec = Painter(networks.damsm.text, deepcopy(networks.gan.average).eval()), context.codec

        def fit(texts: Sequence[str], photo: Batch) -> Tensor:
            ids = encode_captions(list(map(codec.split, texts)), codec).to(context.device)
            pictures = painter(ids, [photo.ids[0]] * len(texts))
            return -_STEEPNESS * self(context, networks, photo, pictures).clamp(min=1e-6).log()

        return fit
