"""Learning from captions.

A loss is a sum over a caption's words and a mean over photos. So cross-entropy and a policy gradient share a
scale, and the mean of equal workers' gradients is the gradient of the whole batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from raycap.decoding.protocol import word_mask
from raycap.engine.context import Context, Networks
from raycap.engine.features import Batch
from raycap.engine.loop import Loss
from raycap.engine.settings import JobSettings
from raycap.engine.stage import Corpus, Source, Stage, Term
from raycap.models.captioner import Captioner
from raycap.models.pretrained import PretrainedCaptioner
from raycap.text.vocabulary import UNKNOWN


def cross_entropy(model: Captioner, features: Tensor, captions: Tensor, smoothing: float = 0.0) -> Tensor:
    """L_XE of (images, captions, length) ids."""
    if model.spoken:
        captions = captions.masked_fill(captions >= model.spoken, UNKNOWN)
    logits = model(features, captions).float()
    targets = captions[word_mask(captions)]
    total = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    return total / captions.shape[:2].numel()


@dataclass(frozen=True)
class CrossEntropy(Term):
    smoothing: float

    def bind(self, context: Context, networks: Networks) -> Callable[[Batch], Loss]:
        def loss(batch: Batch) -> Loss:
            value = cross_entropy(networks.captioner, self.features(batch), batch.captions, self.smoothing)
            return Loss(value, {"cross_entropy": value})

        return loss

    def features(self, batch: Batch) -> Tensor:
        return batch.features


class FirstCrossEntropy(CrossEntropy):
    """Before any label is taught. The labels' words stay out, or it would learn that they are never right."""

    def bind(self, context: Context, networks: Networks) -> Callable[[Batch], Loss]:
        if (words := context.setup.words) and words.added:
            networks.captioner.spoken = len(words.vocabulary) - words.added
        return super().bind(context, networks)


@dataclass(frozen=True)
class AnchoredCrossEntropy(Term):
    """(1 - anchor) L_XE + anchor KL(start ‖ model), along the references. XE alone overfits them."""

    anchor: float

    def bind(self, context: Context, networks: Networks) -> Callable[[Batch], Loss]:
        model, share = networks.captioner, self.anchor
        assert isinstance(model, PretrainedCaptioner)
        start = {name: weight.clone() for name, weight in model.state_dict().items()}

        def loss(batch: Batch) -> Loss:
            with model.using(start):
                before = model(batch.features, batch.captions).float().log_softmax(dim=1)
            now = model(batch.features, batch.captions).float().log_softmax(dim=1)
            count = batch.captions.shape[:2].numel()
            supervised = F.nll_loss(now, batch.captions[word_mask(batch.captions)], reduction="sum") / count
            drift = F.kl_div(now, before, reduction="sum", log_target=True) / count
            value = (1 - share) * supervised + share * drift
            return Loss(value, {"cross_entropy": supervised, "drift": drift})

        return loss


def xe_stage(settings: JobSettings, corpus: Corpus, **more: Any) -> Stage:
    captions = Source("captioned", corpus.captioned, settings.xe.batch_size)
    return Stage("xe", corpus, settings.xe, [FirstCrossEntropy(captions, settings.label_smoothing)], **more)
