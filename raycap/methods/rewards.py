"""The self-critical policy gradient, which every loop uses."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from raycap.decoding.protocol import word_mask
from raycap.decoding.sampling import Samples, sample
from raycap.engine.context import Context
from raycap.metrics.reward import Reward
from raycap.models.captioner import Captioner
from raycap.photos.shards import Shards, column
from raycap.text.tokenizer import tokenize


def log_probabilities(model: Captioner, features: Tensor, captions: Tensor) -> Tensor:
    """(images, captions), of (images, captions, length) ids."""
    counted = word_mask(captions)
    each = -F.cross_entropy(model(features, captions).float(), captions[counted], reduction="none")
    return each.new_zeros(captions.shape).masked_scatter(counted, each).sum(dim=2)


def scored_samples(model: Captioner, features: Tensor, count: int, max_words: int) -> Samples:
    """Samples whose log-probabilities have gradients."""
    if not model.scores_afterwards:
        return sample(model, features, count, max_words)
    with torch.no_grad():
        ids = sample(model, features, count, max_words).ids
    return Samples(ids, log_probabilities(model, features, ids))


def expectation(values: Tensor, log_probability: Tensor, baseline: Tensor | None = None) -> Tensor:
    """The mean of (images, samples) values, whose gradient is the policy gradient of their expectation.

    Each sample is judged against `baseline`, or else against the mean of its image's other samples.
    """
    values = values.detach()
    if baseline is None:
        baseline = (values.sum(dim=1, keepdim=True) - values) / (values.shape[1] - 1)
    return values.mean() + ((values - baseline) * (log_probability - log_probability.detach())).mean()


def mixed_loss(cross_entropy: Tensor, reward: Tensor, gamma: float) -> Tensor:
    """L_mix = gamma L_RL + (1 - gamma) L_XE, with L_RL = -E[r] (Huang et al. 2018, eq. 5)."""
    return -gamma * reward + (1 - gamma) * cross_entropy


def evenly_weighed(rewards: Tensor, log_probability: Tensor, least_spread: float) -> Tensor:
    """The mean reward. In its gradient each photo weighs the same, however little its samples differ."""
    scaled = expectation(rewards / (rewards.std(dim=1, keepdim=True) + least_spread), log_probability)
    return rewards.mean() + scaled - scaled.detach()


def reward_of(context: Context, captioned: Shards, kind: Literal["cider", "bleu"] = "cider") -> Reward:
    return Reward(kind, context.codec, (list(map(tokenize, own)) for own in column(captioned, "captions")))
