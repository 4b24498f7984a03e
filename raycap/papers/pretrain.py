"""A captioner alone: cross-entropy, then self-critical training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from raycap.decoding.sampling import Samples, greedy
from raycap.engine.context import Context, Networks
from raycap.engine.features import Batch
from raycap.engine.job import Job
from raycap.engine.loader import Loader
from raycap.engine.loop import Loss
from raycap.engine.stage import Corpus, Source, Stage, Term
from raycap.errors import Say
from raycap.methods.finetune import cross_entropy, xe_stage
from raycap.methods.rewards import expectation, mixed_loss, reward_of, scored_samples
from raycap.metrics.ngrams import Caption
from raycap.metrics.reward import Reward
from raycap.models.captioner import Captioner
from raycap.papers.reading import Reading
from raycap.papers.settings import PretrainSettings, RewardSettings
from raycap.papers.validation import captioned_corpus
from raycap.photos.shards import Shards


class CaptionTerms(NamedTuple):
    cross_entropy: Tensor
    reward: Tensor
    """E[r(Ŝ)], carrying its policy gradient."""
    caption_loss: Tensor
    """L_mix."""
    samples: Samples

    @property
    def logged(self) -> dict[str, Tensor]:
        return {"reward": self.reward, "cross_entropy": self.cross_entropy, "caption_loss": self.caption_loss}


@dataclass(frozen=True)
class CaptionObjective:
    """Captions some features, and measures the result against the references."""

    model: Captioner
    reward: Reward
    settings: RewardSettings
    max_words: int
    greedy_baseline: bool = False

    def __call__(
        self, features: Tensor, captions: Tensor, references: Sequence[Sequence[Caption]]
    ) -> CaptionTerms:
        def rewards(drawn: Samples) -> Tensor:
            values = self.reward(drawn.ids.cpu().numpy(), references)
            return torch.from_numpy(values).float().to(features.device)

        samples = scored_samples(self.model, features, self.settings.samples, self.max_words + 1)
        baseline = rewards(greedy(self.model, features, self.max_words + 1)) if self.greedy_baseline else None
        reward = expectation(rewards(samples), samples.log_probability, baseline)
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.settings.gamma < 1):
            supervised = cross_entropy(self.model, features, captions, self.settings.label_smoothing)
        return CaptionTerms(supervised, reward, mixed_loss(supervised, reward, self.settings.gamma), samples)


@dataclass(frozen=True)
class Rewarding:
    """All that a `CaptionObjective` needs but the captioner."""

    settings: RewardSettings
    captioned: Shards
    """Their captions say how rare each n-gram is."""
    greedy_baseline: bool = False

    def objective(self, context: Context, networks: Networks) -> CaptionObjective:
        reward = reward_of(context, self.captioned, self.settings.reward)
        longest = context.setup.max_words
        return CaptionObjective(networks.captioner, reward, self.settings, longest, self.greedy_baseline)


@dataclass(frozen=True)
class SelfCritical(Term):
    """gamma L_RL + (1 - gamma) L_XE."""

    rewarding: Rewarding

    def bind(self, context: Context, networks: Networks) -> Callable[[Batch], Loss]:
        objective = self.rewarding.objective(context, networks)

        def loss(batch: Batch) -> Loss:
            terms = objective(batch.features, batch.captions, batch.references)
            return Loss(terms.caption_loss, terms.logged)

        return loss


def pretrain(settings: PretrainSettings, corpus: Corpus) -> list[Stage]:
    xe = xe_stage(settings, corpus, compared=True)
    rewarding = Rewarding(settings.part(RewardSettings), corpus.captioned, settings.baseline == "greedy")
    term = SelfCritical(Source("captioned", corpus.captioned, settings.scst.batch_size), rewarding)
    return [xe, Stage("scst", corpus, settings.scst, [term], after=(xe,), compared=True)]


def pretrain_job(reading: Reading, say: Say) -> Job:
    def stages(loader: Loader) -> list[Stage]:
        store = loader.features((photos := table.captioned("train")) + table.captioned("val"))
        return pretrain(reading.settings, captioned_corpus(table, loader, store, photos))

    table = reading.table
    return reading.job("pretrain", stages, result="scst", control="xe")
