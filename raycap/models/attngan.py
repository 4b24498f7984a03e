"""DrawingBot's networks, in the groups that train together."""

import copy
import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from raycap.models.damsm import ImageEncoder, TextEncoder
from raycap.models.discriminator import Discriminator
from raycap.models.generator import Generator
from raycap.models.settings import DrawingSettings, TextEncoderSettings


class Damsm(nn.Module):
    def __init__(self, settings: TextEncoderSettings, words: int, channels: int) -> None:
        super().__init__()
        self.text = TextEncoder(settings, words)
        self.image = ImageEncoder(settings, channels)


class Gan(nn.Module):
    def __init__(self, settings: DrawingSettings, text_width: int) -> None:
        super().__init__()
        self.generator = Generator(settings, text_width)
        self.average = copy.deepcopy(self.generator).requires_grad_(False)
        self.discriminators = nn.ModuleList(
            Discriminator(settings, size, text_width) for size in settings.sizes
        )

    @torch.no_grad()
    def update_average(self, decay: float) -> None:
        """Batch norm's statistics are averaged with the weights that they belong to."""
        for mean, live in zip(
            self.average.state_dict().values(), self.generator.state_dict().values(), strict=True
        ):
            if mean.is_floating_point():
                mean.lerp_(live, 1 - decay)


class Painter(nn.Module):
    """What drawing needs once training is over."""

    def __init__(self, text_encoder: TextEncoder, generator: Generator) -> None:
        super().__init__()
        self.text_encoder, self.generator = text_encoder, generator

    def forward(self, ids: Tensor, seeds: Sequence[str]) -> Tensor:
        """The last stage's pictures. Each has its own seed, so none depends on its batch mates."""
        numbers = (int.from_bytes(hashlib.sha256(seed.encode()).digest()[:7]) for seed in seeds)
        noise = torch.cat(
            [self.generator.noise(1, torch.Generator("cpu").manual_seed(number)) for number in numbers]
        )
        return self.generator(self.text_encoder(ids), noise).pictures[-1]
