"""The terms that learn from captions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch

from raycap.engine.context import Context, Networks
from raycap.engine.stage import Term
from raycap.objectives.batch import Batch
from raycap.objectives.captioning import cross_entropy
from raycap.training.loop import Loss


class CrossEntropy(Term):
    decided_by: ClassVar[tuple[str, ...]] = ("captioner", "label_smoothing")

    def bind(self, context: Context, networks: Networks) -> Callable[[Batch], Loss]:
        def loss(batch: Batch) -> Loss:
            features = self.features(batch)
            value = cross_entropy(
                networks.captioner, features, batch.captions, context.settings.label_smoothing
            )
            return Loss(value, {"cross_entropy": value})

        return loss

    def features(self, batch: Batch) -> torch.Tensor:
        return batch.features


@dataclass(frozen=True)
class FirstCrossEntropy(CrossEntropy):
    """Before any label is taught. The labels' words stay out, or it would learn that they are never right."""

    shrunk_share: float = 0.0
    """The share of photos seen at a drawing's size, to get the captioner ready for the loop's left step."""
    decided_by = ("captioner", "label_smoothing", "shrunk_share")

    def bind(self, context: Context, networks: Networks) -> Callable[[Batch], Loss]:
        if (words := context.corpus.words) and words.added:
            networks.captioner.spoken = len(words.vocabulary) - words.added
        return super().bind(context, networks)

    def features(self, batch: Batch) -> torch.Tensor:
        if not self.shrunk_share:
            return batch.features
        shrunk = torch.rand_like(batch.features[:, :1, :1]) < self.shrunk_share
        return torch.where(shrunk, batch.small_features, batch.features)


class SelfCritical(Term):
    """gamma L_RL + (1 - gamma) L_XE."""

    decided_by = ("gamma", "reward", "samples", "baseline")

    def bind(self, context: Context, networks: Networks) -> Callable[[Batch], Loss]:
        greedy = getattr(context.settings, "baseline", None) == "greedy"
        objective = context.objective(networks.captioner, greedy)

        def loss(batch: Batch) -> Loss:
            terms = objective(batch.features, batch.captions, batch.references)
            return Loss(terms.caption_loss, terms.logged)

        return loss
