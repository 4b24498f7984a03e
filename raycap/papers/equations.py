"""The two halves of the turbo loop (Huang et al. 2018, section 4.3).

The paper does not say how gradients cross a sampled sentence; docs/turbo.md gives the choice made here.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from raycap.decoding.sampling import sample
from raycap.engine.features import Batch
from raycap.methods.rewards import expectation
from raycap.models.backbone import Observer, View
from raycap.models.painter import Drawing, Generator, Text, TextEncoder
from raycap.papers.damsm import ImageEncoder
from raycap.papers.pretrain import CaptionObjective, CaptionTerms
from raycap.papers.settings import Distance, LeftPicture


class LoopTerms(NamedTuple):
    alpha: Tensor
    captions: CaptionTerms
    # The GAN and DAMSM losses reuse the loop's drawing.
    text: Text
    drawing: Drawing
    view: View


def divergence(real: Tensor, drawn: Tensor) -> Tensor:
    """(images,): alpha = KL(p(y|I*) ‖ p(y|Î)), from (images, classes) log-posteriors."""
    return (real.exp() * (real - drawn)).sum(dim=-1)


def turbo_loss(alpha: Tensor | float, captions: CaptionTerms, beta1: float, beta2: float) -> Tensor:
    """Blend the loop's feedback with the supervised losses (eq. 7; eq. 8 where gamma is above 0)."""
    feedback = alpha - captions.reward
    supervised = beta1 * alpha + (1 - beta1) * captions.caption_loss
    return beta2 * feedback + (1 - beta2) * supervised


def unlabelled_loss(alpha: Tensor, captions: CaptionTerms, beta1: float) -> Tensor:
    """Eq. 9 where gamma is 0, and eq. 10 where it is 1. The paper prints a plus before that reward."""
    return beta1 * alpha + (1 - beta1) * captions.caption_loss


@dataclass(frozen=True)
class Loop:
    caption: CaptionObjective
    text_encoder: TextEncoder
    generator: Generator
    observer: Observer
    alpha: Distance = "classes"
    image_encoder: ImageEncoder | None = None
    """DAMSM's, where alpha needs it."""
    left_sees: LeftPicture = "drawing"

    def distance(self, batch: Batch, pictures: Tensor, view: View | None = None) -> Tensor:
        """(images,): alpha between each shrunk photo and its picture. A `view` of those saves a pass."""
        return self._distance(self._photos(batch), pictures, view)

    def _photos(self, batch: Batch) -> Tensor:
        """Their side of alpha, which all samples share."""
        if self.alpha == "damsm":
            return self._code(batch.small_regions)
        return batch.small_pictures if self.alpha == "pixels" else batch.small_log_posterior

    def _distance(self, photos: Tensor, pictures: Tensor, view: View | None = None) -> Tensor:
        if self.alpha == "pixels":
            return (pictures.float() - photos).abs().mean(dim=(1, 2, 3))
        if self.alpha == "classes":
            return divergence(photos, view.log_posterior if view else self.observer.classify(pictures))
        regions = (view or self.observer.backbone(pictures, self.observer.size)).regions
        return 1 - F.cosine_similarity(photos, self._code(regions))

    def _code(self, regions: Tensor) -> Tensor:
        assert self.image_encoder
        return self.image_encoder(regions).whole

    def left(self, batch: Batch) -> LoopTerms:
        """S* → Î → Ŝ. Every term reaches the generator through the frozen networks."""
        text = self.text_encoder(batch.captions[:, 0])
        drawing = self.generator(text, self.generator.noise(len(text.ids)))
        view = self.observer(drawing.pictures[-1])
        alpha = self.distance(batch, drawing.pictures[-1], view).mean()
        seen = {"drawing": view.pooled, "shrunk": batch.small_features, "photo": batch.features}
        captions = self.caption(seen[self.left_sees], batch.captions, batch.references)
        return LoopTerms(alpha, captions, text, drawing, view)

    def right(self, batch: Batch) -> LoopTerms:
        """I* → Ŝ → Î. Alpha reaches the captioner as a cost of each sample.

        All samples of an image are drawn with the same noise, so their alphas differ by their words.
        The generator learns from the first sample alone: as unbiased as all, for one backward pass.
        """
        captions = self.caption(batch.features, batch.captions, batch.references)
        first, *others = captions.samples.ids.unbind(dim=1)
        noise = self.generator.noise(len(first))
        text = self.text_encoder(first)
        drawing = self.generator(text, noise)
        view = self.observer(drawing.pictures[-1])
        photos = self._photos(batch)
        distances = [self._distance(photos, drawing.pictures[-1], view)]
        with torch.no_grad():
            distances += [self._distance(photos, self._picture(ids, noise)) for ids in others]
        alphas = torch.stack(distances, dim=1)  # (images, samples)
        through_pixels = (alphas - alphas.detach())[:, 0].mean()  # zero, with the generator's gradient
        alpha = expectation(alphas, captions.samples.log_probability) + through_pixels
        return LoopTerms(alpha, captions, text, drawing, view)

    def unlabelled(self, batch: Batch) -> tuple[Tensor, CaptionTerms]:
        """I* → Ŝ → Î → S̃. Alpha is a cost of each sample, and the first is the reference for its drawing."""
        own = self.caption
        samples = sample(own.model, batch.features, own.settings.samples, own.max_words + 1)
        with torch.no_grad():
            noise = self.generator.noise(len(samples.ids))
            first, *others = (self._picture(ids, noise) for ids in samples.ids.unbind(dim=1))
            photos, view = self._photos(batch), self.observer(first)
            distances = [self._distance(photos, first, view)]
            distances += [self._distance(photos, picture) for picture in others]
        alpha = expectation(torch.stack(distances, dim=1), samples.log_probability)
        references = [[own.reward.vocabulary.decode(ids)] for ids in samples.ids[:, 0].tolist()]
        return alpha, own(view.pooled, samples.ids[:, :1], references)

    def _picture(self, ids: Tensor, noise: Tensor) -> Tensor:
        return self.generator(self.text_encoder(ids), noise).pictures[-1]
