"""Turbo learning's loop: propose captions for a photo, draw them, compare, and learn from the closest."""

from collections.abc import Callable
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from raycap.decoding.protocol import word_mask
from raycap.decoding.sampling import fixed_samples
from raycap.engine.context import Context, Networks
from raycap.engine.features import Batch
from raycap.engine.loop import Loss
from raycap.engine.stage import Source, Term
from raycap.methods.finetune import cross_entropy
from raycap.methods.jury import Jury, Panel
from raycap.methods.settings import PickSettings
from raycap.models.captioner import Captioner
from raycap.models.pretrained import PretrainedCaptioner
from raycap.text.vocabulary import END

BARE_FOR_EACH = 3  # captioned photo of a batch


@dataclass(frozen=True)
class Loop(Term):
    """Cross-entropy on the picks. A policy gradient on the same votes ends in a few safe sentences.

    The stage's start proposes and draws, since a model that learns from its own live samples collapses.
    So a photo is judged once, and a resumed stage picks the same again.
    """

    bare: Source | None
    """Photos without captions, beside those of `source`."""
    settings: PickSettings
    panel: Panel

    @property
    def sources(self) -> tuple[Source, ...]:
        return (self.source, self.bare) if self.bare else (self.source,)

    def without(self, source: str) -> "Loop | None":
        if self.bare and source == self.bare.name:
            return replace(self, bare=None, panel=replace(self.panel, seen=self.panel.seen[:1]))
        return None if source == self.source.name else self

    def picker(self, context: Context, networks: Networks) -> Callable[[Batch], Tensor]:
        """Gives (photos, kept, length) ids, the best first."""
        own, length = self.settings, context.setup.max_words + 1
        propose = _proposer(networks.captioner, own, length)
        jury, picked = Jury(self.panel, own.sharpness, context, networks), dict[str, Tensor]()

        @torch.no_grad()
        def pick(batch: Batch) -> Tensor:
            if new := [photo for photo in batch.parts(1) if photo.ids[0] not in picked]:
                ids = propose(torch.cat([photo.features for photo in new]))
                verdicts = jury([list(map(context.codec.text, rows)) for rows in ids.tolist()], new)
                best = (verdicts - 100.0 * (ids != END).all(dim=2)).topk(own.kept).indices  # unended: last
                kept = F.pad(ids.take_along_dim(best[:, :, None], 1), (0, length - ids.shape[2]), value=END)
                picked.update(zip([photo.ids[0] for photo in new], kept, strict=True))
            ids = torch.stack([picked[name] for name in batch.ids])
            return ids[:, :, : int(word_mask(ids).sum(dim=2).max())]

        return pick

    def bind(self, context: Context, networks: Networks) -> Callable[..., Loss]:
        pick, model = self.picker(context, networks), networks.captioner

        def loss(*batches: Batch) -> Loss:
            total = sum(own.photos * cross_entropy(model, own.features, pick(own)) for own in batches)
            value = torch.as_tensor(total / sum(own.photos for own in batches))
            return Loss(value, {"picks": value})

        return loss


def _proposer(model: Captioner, settings: PickSettings, length: int) -> Callable[[Tensor], Tensor]:
    """With the weights that the model has now. A base is too large to copy, so its adapter is swapped."""
    is_base = isinstance(model, PretrainedCaptioner)
    start, adapter = (model, deepcopy(model.state_dict())) if is_base else (deepcopy(model), {})

    def propose(features: Tensor) -> Tensor:
        with start.using(adapter) if isinstance(start, PretrainedCaptioner) else nullcontext():
            return fixed_samples(start, features, settings.samples, length, settings.temperature)

    return propose
