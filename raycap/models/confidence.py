"""How far a caption can be trusted."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from raycap.metrics.captions import agreement
from raycap.text.phrases import named_in

if TYPE_CHECKING:
    from raycap.models.trained import TrainedModel
_SOFTNESS = 4.0
"""Divides SigLIP's logit, which alone would outweigh the rest."""


@torch.no_grad()
def confidence_in(model: "TrainedModel", caption: str, samples: Sequence[str], seen: Tensor | None) -> float:
    """The geometric mean of the signs that the model has. `seen` is SigLIP's embedding of the photo."""
    signs = [agreement(caption, samples)]
    if seen is not None:
        siglip = model.matcher
        logit = siglip([[caption]], seen[None, None].to(siglip.device)) + siglip.model.logit_bias
        signs.append((logit / _SOFTNESS).sigmoid().item())
    if seen is not None and model.tagger and (naming := model.config.naming):
        said, scores = named_in(caption, model.config.names), model.tagger(seen[None])[0].clamp(0, 1).tolist()
        pairs = zip(naming.names.items(), scores, strict=True)
        doubts = (abs((key in said) - score) for (key, name), score in pairs if not name.is_ordinary)
        signs.append(1 - max(doubts, default=0))
    return float(math.prod(signs) ** (1 / len(signs)))
