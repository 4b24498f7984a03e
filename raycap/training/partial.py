"""The steps of the PS3 job."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from raycap.decoding.ids import encode_captions
from raycap.models.captioner import Captioner
from raycap.models.predictor import LabelPredictor
from raycap.objectives.batch import Batch
from raycap.objectives.partial import contrast_loss, partial_loss
from raycap.training.completion import Completed
from raycap.training.features import Collator
from raycap.training.learner import Learner, descend
from raycap.training.steps import Autocast, Terms


@dataclass
class PartialStep:
    """An image whose constraints cannot be satisfied is left out of the update, and counted."""

    captioner: Captioner
    learner: Learner
    autocast: Autocast
    collate: Collator
    label_smoothing: float
    contrast: float
    new_words: Tensor
    """(vocab,): True for the words of new labels that no training caption uses."""

    def __call__(self, batch: Batch, completed: Completed) -> Terms:
        kept = [row for row, words in enumerate(completed.captions) if words is not None]
        captions = [words for words in completed.captions if words is not None]
        features = self.collate.regions(completed.rows, "features")[kept]
        ids = encode_captions(captions, self.collate.vocabulary, self.collate.max_words).to(features.device)
        with self.autocast():
            terms = partial_loss(
                self.captioner, batch.features, batch.captions, features, ids, self.label_smoothing
            )
            loss, contrast = terms.loss, terms.loss.new_zeros(())
            if self.contrast and kept:
                contrast = contrast_loss(self.captioner, batch.features, features, ids, self.new_words)
                loss = loss + self.contrast * contrast * len(kept) / (len(kept) + len(batch.features))
        descend(loss, self.learner)
        counts = {
            "unsatisfied_share": 1 - len(kept) / len(completed.captions),
            "completion_words": sum(map(len, captions)) / max(len(captions), 1),
            "staleness": completed.staleness,
            "completion_wait_seconds": completed.waited,
            "redone_share": completed.redone,
        }
        logged = terms._asdict() | {"loss": loss, "contrast": contrast}
        return logged | {name: loss.new_tensor(value) for name, value in counts.items()}


@dataclass
class PredictorStep:
    predictor: LabelPredictor
    learner: Learner
    labels: Sequence[str]

    def __call__(self, batch: Batch) -> Terms:
        present = [[label in own for label in self.labels] for own in map(set, batch.labels)]
        logits = self.predictor(batch.features)
        targets = torch.tensor(present, dtype=logits.dtype, device=logits.device)
        loss = F.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / len(logits)
        descend(loss, self.learner)
        return {"cross_entropy": loss}
