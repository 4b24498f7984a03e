"""The loop without pixels: a caption is rewarded by how well its drawing matches the photo."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from raycap.decoding.sampling import sample
from raycap.metrics.cider_matrix import CiderMatrix
from raycap.metrics.ngrams import Caption, NGrams
from raycap.metrics.reward import Reward, ended
from raycap.models.ridge import RidgeDrawer
from raycap.objectives.batch import Batch
from raycap.objectives.captioning import (
    CaptionObjective,
    CaptionTerms,
    cross_entropy,
    expectation,
    mixed_loss,
)
from raycap.text.vocabulary import END, Vocabulary

_LEAST_SPREAD = 0.02  # in CIDEr; samples that score alike must not look far apart


class Teacher:
    """Predicts the CIDEr-D reward of captions on photos that have no references."""

    def __init__(
        self, features: Tensor, references: Sequence[Sequence[Caption]], reward: Reward, ridge: float
    ) -> None:
        assert reward.frequencies
        assert isinstance(reward.vocabulary, Vocabulary)
        self.words = reward.vocabulary.words
        self.scores = CiderMatrix(ended(references), reward.frequencies)
        self.drawer = RidgeDrawer.fit(features, ridge)

    def __call__(self, ids: Tensor, features: Tensor) -> Tensor:
        """(images, samples), from (images, samples, length) ids."""
        captions = [[[self.words[word] for word in _to_end(row)] for row in own] for own in ids.tolist()]
        scores = torch.from_numpy(self.scores(NGrams.of(captions))).float().to(features.device)
        with torch.autocast(features.device.type, enabled=False):  # the predictions lie close together
            return self.drawer.predict(scores.unflatten(0, ids.shape[:2]), features)


@dataclass(frozen=True)
class TeacherObjective:
    """L_mix with the teacher's reward. XE is on the captioned photos alone."""

    plain: CaptionObjective
    teacher: Teacher
    share: float
    """The teacher's share of a captioned photo's reward."""
    unjudged: Tensor | None = None
    """(vocab,): True for words that labels teach. No reference has them, so the teacher would punish them."""

    def __call__(self, batch: Batch, unlabelled: Batch | None = None) -> CaptionTerms:
        model, settings, captioned = self.plain.model, self.plain.settings, len(batch.features)
        features = torch.cat([batch.features, unlabelled.features]) if unlabelled else batch.features
        samples = sample(model, features, settings.samples, self.plain.max_words + 1)
        rewards = self.teacher(samples.ids, features)
        true = self.plain.reward(samples.ids[:captioned].cpu().numpy(), batch.references)
        rewards[:captioned].lerp_(torch.from_numpy(true).to(rewards), 1 - self.share)
        if self.unjudged is not None:
            says_one = self.unjudged[samples.ids[captioned:]].flatten(1).any(dim=1)
            rewards[captioned:][says_one] = 0.0
        # Predicted rewards vary less than true ones, so each photo's are scaled to weigh the same.
        scaled = expectation(
            rewards / (rewards.std(dim=1, keepdim=True) + _LEAST_SPREAD), samples.log_probability
        )
        reward = rewards.mean() + scaled - scaled.detach()
        with torch.set_grad_enabled(torch.is_grad_enabled() and settings.gamma < 1):
            supervised = cross_entropy(model, batch.features, batch.captions, settings.label_smoothing)
        return CaptionTerms(supervised, reward, mixed_loss(supervised, reward, settings.gamma), samples)


def _to_end(ids: list[int]) -> list[int]:
    """With the end token, which the reward counts as a word."""
    return ids[: ids.index(END) + 1] if END in ids else ids
