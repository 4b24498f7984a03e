"""The two halves of the turbo loop (Huang et al. 2018, section 4.3).

The paper does not say how gradients cross a sampled sentence; docs/turbo.md gives the choice made here.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from raycap.decoding.sampling import sample
from raycap.models.backbone import Observer, View
from raycap.models.damsm import Text, TextEncoder
from raycap.models.generator import Drawing, Generator
from raycap.objectives.batch import Batch
from raycap.objectives.captioning import CaptionObjective, CaptionTerms, expectation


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

    def left(self, batch: Batch) -> LoopTerms:
        """S* → Î → Ŝ. Every term reaches the generator through the frozen networks."""
        text = self.text_encoder(batch.captions[:, 0])
        drawing = self.generator(text, self.generator.noise(len(text.ids)))
        view = self.observer(drawing.pictures[-1])
        alpha = divergence(batch.small_log_posterior, view.log_posterior).mean()
        return LoopTerms(
            alpha, self.caption(view.pooled, batch.captions, batch.references), text, drawing, view
        )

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
        posteriors = [view.log_posterior]
        with torch.no_grad():
            for ids in others:
                posteriors.append(
                    self.observer.classify(self.generator(self.text_encoder(ids), noise).pictures[-1])
                )
        # (images, samples)
        alphas = divergence(batch.small_log_posterior[:, None], torch.stack(posteriors, dim=1))
        through_pixels = (alphas - alphas.detach())[:, 0].mean()  # zero, with the generator's gradient
        alpha = expectation(alphas, captions.samples.log_probability) + through_pixels
        return LoopTerms(alpha, captions, text, drawing, view)

    def unlabelled(self, batch: Batch) -> tuple[Tensor, CaptionTerms]:
        """I* → Ŝ → Î → S̃. Alpha is a cost of each sample, and the first is the reference for its drawing."""
        own = self.caption
        samples = sample(own.model, batch.features, own.settings.samples, own.max_words + 1)
        with torch.no_grad():
            noise = self.generator.noise(len(samples.ids))
            drawings = (self.generator(self.text_encoder(ids), noise) for ids in samples.ids.unbind(dim=1))
            views = [self.observer(drawing.pictures[-1]) for drawing in drawings]
        posteriors = torch.stack([view.log_posterior for view in views], dim=1)
        alpha = expectation(
            divergence(batch.small_log_posterior[:, None], posteriors), samples.log_probability
        )
        references = [[own.reward.vocabulary.decode(ids)] for ids in samples.ids[:, 0].tolist()]
        return alpha, own(views[0].pooled, samples.ids[:, :1], references)
