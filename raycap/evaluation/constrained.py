"""Validation captions under constraints from each image's labels."""

from collections.abc import Sequence

import torch

from raycap.data.shards import Shard
from raycap.evaluation.validation import own_batches
from raycap.models.predictor import LabelPredictor
from raycap.models.trained import TrainedModel
from raycap.text.tokenizer import detokenize
from raycap.training.completion import COLUMNS, Completer
from raycap.training.features import read_regions
from raycap.training.peers import gather


@torch.no_grad()
def complete_shards(
    model: TrainedModel,
    completer: Completer,
    shards: Sequence[Shard],
    predictor: LabelPredictor | None = None,
) -> dict[str, str]:
    """With predicted labels, or else the true ones. Where they cannot be met, the plain caption stands."""
    constraints, captions = completer.constraints, []
    names = list(constraints.forms)
    for rows in own_batches(shards, COLUMNS):
        features = read_regions(rows, "features", completer.channels, model.device)
        if predictor:
            predicted = predictor.likeliest(features, constraints.rule.drawn)
            demands = [constraints.best([names[label] for label in labels]) for labels in predicted]
        else:
            demands = completer.demands(rows, draw=0)
        completions = completer.complete(model.captioner, features, demands)
        for name, own, words in zip(rows["id"].to_pylist(), features, completions, strict=True):
            captions.append(
                (name, model.caption_features(own[None])[0] if words is None else detokenize(words))
            )
    return dict(sorted(gather(captions)))
