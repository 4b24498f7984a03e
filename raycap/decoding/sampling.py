"""Sampled and greedy captions."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from raycap.decoding.protocol import Decoder
from raycap.text.vocabulary import END


class Samples(NamedTuple):
    ids: Tensor
    """(images, samples, length), padded with END. A caption that reached the limit has no END."""
    log_probability: Tensor
    """(images, samples), with gradients where they are enabled."""


def sample(model: Decoder, features: Tensor, count: int, max_words: int) -> Samples:
    """Draw `count` captions for each image from the model's distribution."""
    return _roll_out(model, features, count, max_words, _draw)


@torch.no_grad()
def fixed_samples(model: Decoder, features: Tensor, count: int, max_words: int) -> Tensor:
    """(images, count, length) ids that depend on the image alone: all get the same, evenly spread, draws."""
    generator = torch.Generator().manual_seed(0)
    order, within = torch.rand(2, max_words, count, generator=generator, device="cpu")
    points = iter(((order.argsort(dim=1) + within) / count).to(features.device))

    def choose(log_probabilities: Tensor) -> Tensor:
        return _draw(log_probabilities, next(points).repeat(len(features))[:, None])

    return _roll_out(model, features, count, max_words, choose).ids


@torch.no_grad()
def greedy(model: Decoder, features: Tensor, max_words: int) -> Samples:
    return _roll_out(model, features, 1, max_words, lambda log_probabilities: log_probabilities.argmax(-1))


def _draw(log_probabilities: Tensor, points: Tensor | None = None) -> Tensor:
    """Invert the cumulative distribution: one random number a row, where `multinomial` takes one a word."""
    cumulative = log_probabilities.exp().cumsum(-1)
    points = torch.rand_like(cumulative[:, -1:]) if points is None else points
    return (cumulative[:, :-1] <= points * cumulative[:, -1:]).sum(-1)


def _roll_out(
    model: Decoder, features: Tensor, count: int, max_words: int, choose: Callable[[Tensor], Tensor]
) -> Samples:
    images = torch.arange(len(features), device=features.device).repeat_interleave(count)
    memory = model.encode(features)
    state = model.start(memory, images)
    words = torch.full_like(images, END)
    live = torch.ones_like(images, dtype=torch.bool)
    total = torch.zeros_like(images, dtype=torch.float32)
    steps = []
    for _ in range(max_words):
        log_probabilities, state = model.step(memory, state, words)
        words = torch.where(live, choose(log_probabilities.detach()), END)
        total = total + torch.where(live, log_probabilities.gather(1, words[:, None])[:, 0], 0)
        steps.append(words)
        live = words != END
        if live.is_cpu and not live.any():  # on a GPU, asking would stall it at every word
            break
    return Samples(torch.stack(steps, dim=1).unflatten(0, (-1, count)), total.view(-1, count))
