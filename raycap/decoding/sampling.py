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

    def choose(log_probabilities: Tensor, rows: Tensor) -> Tensor:
        return _draw(log_probabilities, torch.rand(len(features) * count, device=rows.device)[rows])

    return _roll_out(model, features, count, max_words, choose)


@torch.no_grad()
def fixed_samples(
    model: Decoder, features: Tensor, count: int, max_words: int, temperature: float = 1.0
) -> Tensor:
    """(images, count, length) ids that depend on the image alone: all get the same, evenly spread, draws."""
    generator = torch.Generator().manual_seed(0)
    order, within = torch.rand(2, max_words, count, generator=generator, device="cpu")
    points = iter(((order.argsort(dim=1) + within) / count).to(features.device))

    def choose(log_probabilities: Tensor, rows: Tensor) -> Tensor:
        return _draw(log_probabilities / temperature, next(points)[rows % count])

    return _roll_out(model, features, count, max_words, choose).ids


@torch.no_grad()
def greedy(model: Decoder, features: Tensor, max_words: int) -> Samples:
    return _roll_out(model, features, 1, max_words, lambda log_probabilities, _: log_probabilities.argmax(-1))


def _draw(log_probabilities: Tensor, points: Tensor) -> Tensor:
    """Invert the cumulative distribution: one random number a row, where `multinomial` takes one a word."""
    cumulative = log_probabilities.exp().cumsum(-1)
    found = torch.searchsorted(cumulative, points[:, None] * cumulative[:, -1:], right=True)
    return found[:, 0].clamp(max=cumulative.shape[1] - 1)


def _roll_out(
    model: Decoder, features: Tensor, count: int, max_words: int, choose: Callable[[Tensor, Tensor], Tensor]
) -> Samples:
    """`choose` gets the log-probabilities of the rows that still run, and their numbers."""
    images = torch.arange(len(features), device=features.device).repeat_interleave(count)
    memory = model.encode(features)
    state = model.start(memory, images)
    words = torch.full_like(images, END)
    live = torch.ones_like(images, dtype=torch.bool)
    total = torch.zeros_like(images, dtype=torch.float32)
    rows, steps = torch.arange(len(images), device=images.device), []
    for _ in range(max_words):
        log_probabilities, state = model.step(memory, state, words)
        words = torch.where(live, choose(log_probabilities.detach(), rows), END)
        chosen = torch.where(live, log_probabilities.gather(1, words[:, None])[:, 0], 0)
        total = total.index_add(0, rows, chosen.float())
        steps.append(torch.full_like(images, END).index_copy_(0, rows, words))
        live = words != END
        if live.is_cpu and not live.any():  # on a GPU, asking would stall it at every word
            break
        if live.is_cpu and not torch.is_grad_enabled() and not live.all():
            state = model.reorder(state, live.nonzero()[:, 0])
            rows, words, live = rows[live], words[live], live[live]
    return Samples(torch.stack(steps, dim=1).unflatten(0, (-1, count)), total.view(-1, count))
