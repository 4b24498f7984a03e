"""The label predictor of the PS3 paper's table, and the rows that decode under constraints."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F

from raycap.data.shards import Shard
from raycap.engine.context import Context, Networks
from raycap.engine.stage import Corpus, Term
from raycap.evaluation.constrained import complete_shards
from raycap.objectives.batch import Batch
from raycap.terms.completions import completer_of
from raycap.training.loop import Loss


class LabelPrediction(Term):
    def inputs(self, corpus: Corpus) -> list[object]:
        assert corpus.labels
        return list(corpus.labels.forms)

    def bind(self, context: Context, networks: Networks) -> Callable[[Batch], Loss]:
        labels = self.inputs(context.corpus)

        def loss(batch: Batch) -> Loss:
            present = [[label in own for label in labels] for own in map(set, batch.labels)]
            with torch.autocast(context.device.type, enabled=False):
                logits = networks.predictor(batch.features)
            targets = torch.tensor(present, dtype=logits.dtype, device=logits.device)
            value = F.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / len(logits)
            return Loss(value, {"cross_entropy": value})

        return loss


def constrained_captions(
    context: Context, networks: Networks, shards: Sequence[Shard]
) -> dict[str, dict[str, str]]:
    """With predicted labels, and with the true ones."""
    model, complete = (
        context.model(networks),
        replace(completer_of(context, context.settings.search), precision="float32"),
    )
    return {
        "_cbs": complete_shards(model, complete, shards, networks.predictor),
        "_cbs_true": complete_shards(model, complete, shards),
    }
