"""AttnGAN's discriminators: one for each stage, with an unconditional and a conditional head."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from raycap.models.settings import DrawingSettings


class Discriminator(nn.Module):
    def __init__(self, settings: DrawingSettings, size: int, text_width: int) -> None:
        super().__init__()

        def block(inputs: int, outputs: int, halve: bool) -> nn.Module:
            layer = nn.Conv2d(inputs, outputs, 4 if halve else 3, 2 if halve else 1, padding=1)
            if settings.spectral_norm:
                return nn.Sequential(spectral_norm(layer), nn.LeakyReLU(0.2))
            return nn.Sequential(
                layer, nn.BatchNorm2d(outputs) if inputs > 3 else nn.Identity(), nn.LeakyReLU(0.2)
            )

        widths = [settings.discriminator_width << halving for halving in range(int(math.log2(size // 4)))]
        code = widths[:4][-1]
        self.trunk = nn.Sequential(
            *(block(inputs, outputs, halve=True) for inputs, outputs in pairwise([3, *widths])),
            *(block(inputs, outputs, halve=False) for inputs, outputs in pairwise(reversed(widths[3:]))),
        )
        self.realism = nn.Conv2d(code, 1, 4)
        self.agreement = nn.Sequential(block(code + text_width, code, halve=False), nn.Conv2d(code, 1, 4))

    def forward(self, pictures: Tensor) -> Tensor:
        """The (images, channels, 4, 4) code that both heads read."""
        return self.trunk(pictures.contiguous(memory_format=torch.channels_last))

    def unconditional(self, code: Tensor) -> Tensor:
        """(images,) logits that a picture is real."""
        return self.realism(code).flatten().float()

    def conditional(self, code: Tensor, sentence: Tensor) -> Tensor:
        """(images,) logits that a picture is real and shows its sentence."""
        tiled = sentence.to(code.dtype)[:, :, None, None].expand(-1, -1, 4, 4)
        return self.agreement(torch.cat([code, tiled], dim=1)).flatten().float()
