"""The GAN losses of one stage (Xu et al. 2018, eq. 4 and 5)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from raycap.models.discriminator import Discriminator
from raycap.objectives.settings import AdversarialSettings


def discriminator_loss(
    judge: Discriminator, real: Tensor, drawn: Tensor, sentence: Tensor, settings: AdversarialSettings
) -> Tensor:
    """Accept real pairs; reject drawings, and real photos with another photo's sentence."""

    def penalty(margin: Tensor) -> Tensor:
        return (F.relu(1 - margin) if settings.loss == "hinge" else F.softplus(-margin)).mean()

    real, drawn = judge(shift(real, settings.shift)), judge(shift(drawn.detach(), settings.shift))
    accepted = [judge.unconditional(real), judge.conditional(real, sentence)]
    rejected = [judge.unconditional(drawn), judge.conditional(drawn, sentence)]
    if len(real) > 1:
        rejected.append(judge.conditional(real, sentence.roll(1, dims=0)))
    return penalty(torch.cat(accepted)) + penalty(-torch.cat(rejected))


def generator_loss(
    judge: Discriminator, drawn: Tensor, sentence: Tensor, settings: AdversarialSettings
) -> Tensor:
    code = judge(shift(drawn, settings.shift))
    logits = torch.stack([judge.unconditional(code), judge.conditional(code, sentence)])
    return (-logits if settings.loss == "hinge" else F.softplus(-logits)).mean(dim=1).sum()


def layout_loss(drawn: Tensor, real: Tensor) -> Tensor:
    return F.mse_loss(F.adaptive_avg_pool2d(drawn, 4), F.adaptive_avg_pool2d(real, 4))


def shift(pictures: Tensor, share: float) -> Tensor:
    """Move the batch by a random offset, so that a discriminator cannot learn few photos by heart."""
    side = pictures.shape[-1]
    if not (reach := int(side * share)):
        return pictures
    top, left = torch.randint(2 * reach + 1, (2,), device="cpu").tolist()
    return F.pad(pictures, [reach] * 4, mode="replicate")[..., top : top + side, left : left + side]
