"""Turbo learning's loop: propose captions for a photo, draw them, compare, and learn from the closest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from raycap.decoding.protocol import token_mask
from raycap.decoding.sampling import fixed_samples
from raycap.engine.loop import Loss
from raycap.engine.model import Batch, Context, ModelSpec, Networks
from raycap.engine.stage import Source, Stage, Term
from raycap.methods.cross_entropy import cross_entropy
from raycap.methods.reranker import Reranker, RerankerData
from raycap.methods.settings import PseudoLabelSchedule, PseudoLabelSettings
from raycap.text.vocabulary import END

UNLABELLED_FOR_EACH_CAPTIONED = 3
"""Photos, in a batch that has both."""
_PENALTY_FOR_NO_END = 100.0

Rerank = Callable[[Sequence[str], Batch], Tensor]
"""Gives the scores of some proposals for the batch's one photo."""


@dataclass(frozen=True)
class PseudoLabels(Term):
    """Cross-entropy on the model's best captions. A policy gradient would end in a few safe sentences."""

    kind = "pseudo-labels"
    unlabelled: Source | None
    """Photos without captions, beside those of `source`."""
    settings: PseudoLabelSettings
    reranker: RerankerData

    @property
    def sources(self) -> tuple[Source, ...]:
        return (self.source, self.unlabelled) if self.unlabelled else (self.source,)

    def without(self, source_name: str) -> "PseudoLabels | None":
        if self.unlabelled and source_name == self.unlabelled.name:
            reranker = replace(self.reranker, photos=self.reranker.photos[:1])
            return replace(self, unlabelled=None, reranker=reranker)
        return None if source_name == self.source.name else self

    def bind(self, context: Context, networks: Networks) -> Callable[..., Loss]:
        reranker = Reranker(self.reranker, self.settings.sharpness, context, networks)
        pseudo_label = PseudoLabeller(self.settings, reranker, context, networks)

        def loss(*batches: Batch) -> Loss:
            total = sum(
                batch.photos * cross_entropy(networks.captioner, batch.features, pseudo_label(batch))
                for batch in batches
            )
            value = torch.as_tensor(total / sum(batch.photos for batch in batches))
            return Loss(value, {"picks": value})

        return loss


class PseudoLabeller:
    """Proposes and draws with the weights that the networks had when it was made.

    A model that learns from its own live samples collapses. This way a photo is also judged only once,
    and a resumed stage gets the same pseudo-labels again.
    """

    def __init__(
        self, settings: PseudoLabelSettings, reranker: Rerank, context: Context, networks: Networks
    ) -> None:
        self.settings = settings
        self.tokenizer = context.tokenizer
        self.length = context.max_tokens + 1
        self.frozen_captioner = networks.captioner.snapshot()
        self.reranker = reranker
        self.by_photo: dict[str, Tensor] = {}

    @torch.no_grad()
    def __call__(self, batch: Batch) -> Tensor:
        """(photos, kept, length) ids, the best first."""
        new_rows = [row for row, photo in enumerate(batch.ids) if photo not in self.by_photo]
        if new_rows:
            with self.frozen_captioner() as captioner:
                decoder = captioner.prefill(batch.features[new_rows])
                proposals = fixed_samples(
                    decoder, self.settings.samples, self.length, self.settings.temperature
                )
            photos = batch.parts(1)
            for row, ids in zip(new_rows, proposals, strict=True):
                self.by_photo[batch.ids[row]] = self._best(ids, photos[row])

        ids = torch.stack([self.by_photo[photo] for photo in batch.ids])
        longest = int(token_mask(ids).sum(dim=2).max())
        return ids[:, :, :longest]

    def _best(self, proposals: Tensor, photo: Batch) -> Tensor:
        """(kept, length), from one photo's (samples, tokens) ids."""
        scores = self.reranker(list(map(self.tokenizer.text, proposals.tolist())), photo)
        has_no_end = (proposals != END).all(dim=1)
        best = (scores - _PENALTY_FOR_NO_END * has_no_end).topk(self.settings.kept).indices
        return F.pad(proposals[best], (0, self.length - proposals.shape[1]), value=END)


def pseudo_label_stages(model: ModelSpec, schedule: PseudoLabelSchedule, terms: list[Term]) -> list[Stage]:
    """One for each round."""
    return [Stage(f"picks_{number}", model, schedule, terms) for number in range(1, schedule.rounds + 1)]
