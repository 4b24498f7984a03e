"""The part of AttnGAN that a model draws with (Xu et al. 2018, section 3; eq. 6 of Huang et al. 2018)."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from raycap.decoding.protocol import token_mask
from raycap.lstm.settings import DrawingSettings, TextEncoderSettings


class Text(NamedTuple):
    words: Tensor  # (captions, length, width)
    sentence: Tensor  # (captions, width)
    mask: Tensor  # (captions, length); END counts as a word, so no row is empty
    ids: Tensor  # (captions, length)


class TextEncoder(nn.Module):
    def __init__(self, settings: TextEncoderSettings, words: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, settings.embedding)
        self.dropout = nn.Dropout(settings.dropout)
        self.lstm = nn.LSTM(settings.embedding, settings.width // 2, batch_first=True, bidirectional=True)

    def forward(self, ids: Tensor) -> Text:
        mask = token_mask(ids)
        embedded = self.dropout(self.embedding(ids))
        packed = pack_padded_sequence(embedded, mask.sum(1).cpu(), batch_first=True, enforce_sorted=False)
        with torch.autocast(ids.device.type, enabled=False):  # small, and the matching loss is touchy
            outputs, (last, _) = self.lstm(packed)
        words, _ = pad_packed_sequence(outputs, batch_first=True, total_length=ids.shape[1])
        # DAMSM's cosines ignore the sentence's length; the GAN takes it up sooner at unit scale.
        sentence = last.transpose(0, 1).flatten(1)
        return Text(words, F.rms_norm(sentence, sentence.shape[1:]), mask, ids)


class Drawing(NamedTuple):
    pictures: list[Tensor]
    """For each stage, (captions, 3, side, side) in [-1, 1]."""
    attention: list[Tensor]
    """For each refinement, (captions, length, side, side): each place's weights over the words."""
    conditioning_kl: Tensor


def _gated(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, 2 * outputs, 3, padding=1, bias=False), nn.BatchNorm2d(2 * outputs), nn.GLU(1)]


def _doubling(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Upsample(scale_factor=2), *_gated(inputs, outputs))


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *_gated(width, width), nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.layers(hidden)


class ConditioningAugmentation(nn.Module):
    """F^ca: a sample from a Gaussian around the sentence, and its KL divergence from N(0, 1)."""

    def __init__(self, text_width: int, condition: int) -> None:
        super().__init__()
        self.moments = nn.Sequential(nn.Linear(text_width, 4 * condition), nn.GLU())

    def forward(self, sentence: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_variance = self.moments(sentence).float().chunk(2, dim=1)
        divergence = 0.5 * (mean**2 + log_variance.exp() - 1 - log_variance).mean()
        return mean + noise * (0.5 * log_variance).exp(), divergence


class Refinement(nn.Module):
    """F_i with F_i^attn: each place attends to the words, and the picture doubles in size."""

    def __init__(self, settings: DrawingSettings, text_width: int) -> None:
        super().__init__()
        self.words = nn.Linear(text_width, settings.width, bias=False)
        self.layers = nn.Sequential(
            *(Residual(2 * settings.width) for _ in range(settings.residual_blocks)),
            _doubling(2 * settings.width, settings.width),
        )

    def forward(self, hidden: Tensor, text: Text) -> tuple[Tensor, Tensor]:
        words = self.words(text.words)  # (captions, length, width)
        places = hidden.permute(0, 2, 3, 1).flatten(1, 2)  # (captions, places, width)
        weights = (places @ words.transpose(1, 2)).masked_fill(~text.mask[:, None], -math.inf).softmax(dim=-1)
        with_words = torch.cat([places, weights @ words], dim=-1)

        def as_picture(by_place: Tensor) -> Tensor:
            return by_place.unflatten(1, hidden.shape[2:]).permute(0, 3, 1, 2)

        return self.layers(as_picture(with_words)), as_picture(weights)


class Generator(nn.Module):
    def __init__(self, settings: DrawingSettings, text_width: int) -> None:
        super().__init__()
        self.noise_widths = (settings.noise, settings.condition)
        self.side = settings.size
        self.condition_noise = settings.condition_noise
        doublings = int(math.log2(settings.sizes[0] // 4))
        widths = [settings.width << min(left, 4) for left in range(doublings, -1, -1)]
        self.conditioning = ConditioningAugmentation(text_width, settings.condition)
        self.first = nn.Sequential(
            nn.Linear(sum(self.noise_widths), 2 * widths[0] * 4 * 4, bias=False),
            nn.Unflatten(1, (2 * widths[0], 4, 4)),
            nn.BatchNorm2d(2 * widths[0]),  # over places too, so that a batch of one works
            nn.GLU(1),
            *map(_doubling, widths, widths[1:]),
        )
        self.refinements = nn.ModuleList(Refinement(settings, text_width) for _ in settings.sizes[1:])
        self.painters = nn.ModuleList(nn.Conv2d(settings.width, 3, 3, padding=1) for _ in settings.sizes)
        self.to(memory_format=torch.channels_last)

    def noise(self, count: int, source: torch.Generator | None = None) -> Tensor:
        """All the randomness of `count` drawings. It is drawn on the CPU, so a seed works on any device."""
        noise = torch.randn(count, sum(self.noise_widths), generator=source, device="cpu")
        return noise.to(next(self.parameters()).device)

    def forward(self, text: Text, noise: Tensor) -> Drawing:
        z, augmentation_noise = noise.split(list(self.noise_widths), dim=1)
        condition, divergence = self.conditioning(text.sentence, self.condition_noise * augmentation_noise)
        hidden = [self.first(torch.cat([z, condition], dim=1))]
        attention = []
        for refinement in self.refinements:
            refined, weights = refinement(hidden[-1], text)
            hidden.append(refined)
            attention.append(weights)
        pictures = [paint(stage).float().tanh() for paint, stage in zip(self.painters, hidden, strict=True)]
        return Drawing(pictures, attention, divergence)


class Painter(nn.Module):
    """What drawing needs once training is over."""

    def __init__(self, text_encoder: TextEncoder, generator: Generator) -> None:
        super().__init__()
        self.text_encoder, self.generator = text_encoder, generator

    def forward(self, ids: Tensor, seeds: Sequence[str]) -> Tensor:
        """The last stage's pictures. Each has its own seed, so none depends on its batch mates."""
        numbers = (int.from_bytes(hashlib.sha256(seed.encode()).digest()[:7]) for seed in seeds)
        sources = (torch.Generator("cpu").manual_seed(number) for number in numbers)
        noise = torch.cat([self.generator.noise(1, source) for source in sources])
        return self.generator(self.text_encoder(ids), noise).pictures[-1]
