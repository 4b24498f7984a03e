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
def greedy(model: Decoder, features: Tensor, max_words: int) -> Samples:
    return _roll_out(model, features, 1, max_words, lambda log_probabilities: log_probabilities.argmax(-1))


def _draw(log_probabilities: Tensor) -> Tensor:
    """Invert the cumulative distribution: one random number a row, where `multinomial` takes one a word."""
    cumulative = log_probabilities.exp().cumsum(-1)
    point = torch.rand_like(cumulative[:, -1:]) * cumulative[:, -1:]
    return (cumulative[:, :-1] <= point).sum(-1)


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
