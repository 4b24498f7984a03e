"""Holds a pretrained captioner to what it wrote before a stage, while other terms teach it names."""

from collections.abc import Callable

import torch.nn.functional as F

from raycap.decoding.ids import word_mask
from raycap.engine.context import Context, Networks
from raycap.engine.stage import Term
from raycap.models.pretrained import PretrainedCaptioner
from raycap.objectives.batch import Batch
from raycap.training.loop import Loss


class AnchoredCrossEntropy(Term):
    """(1 - anchor) L_XE + anchor KL(start ‖ model), along the references. XE alone overfits them."""

    decided_by = ("anchor",)

    def bind(self, context: Context, networks: Networks) -> Callable[[Batch], Loss]:
        model, share = networks.captioner, context.settings.anchor
        assert isinstance(model, PretrainedCaptioner)
        start = {name: weight.clone() for name, weight in model.state_dict().items()}

        def loss(batch: Batch) -> Loss:
            with model.using(start):
                before = model(batch.features, batch.captions).float().log_softmax(dim=1)
            now = model(batch.features, batch.captions).float().log_softmax(dim=1)
            count = batch.captions.shape[:2].numel()
            supervised = F.nll_loss(now, batch.captions[word_mask(batch.captions)], reduction="sum") / count
            drift = F.kl_div(now, before, reduction="sum", log_target=True) / count
            return Loss(
                (1 - share) * supervised + share * drift, {"cross_entropy": supervised, "drift": drift}
            )

        return loss
