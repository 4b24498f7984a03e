"""Learning from bare photos: a caption is rewarded by how well its drawing matches the photo."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from raycap.decoding.sampling import sample
from raycap.engine.context import Context, Networks
from raycap.engine.features import Batch, FeatureRecipe, read_regions
from raycap.engine.loader import Loader
from raycap.engine.loop import Loss
from raycap.engine.settings import CaptionLossSettings
from raycap.engine.stage import PLAIN, Corpus, Source, Stage, Term
from raycap.methods.finetune import AnchoredCrossEntropy, cross_entropy
from raycap.methods.names import Lesson, completions, word_marks
from raycap.methods.rewards import evenly_weighed, mixed_loss, reward_of, scored_samples
from raycap.methods.settings import TeacherSettings, TrainSettings
from raycap.metrics.ngrams import Caption, NGrams
from raycap.metrics.reward import CiderMatrix, Reward, ended
from raycap.models.encoders import Matcher, checked_matcher
from raycap.models.settings import BackboneSettings
from raycap.photos.record import Records
from raycap.photos.shards import Shards, column
from raycap.photos.store import Store
from raycap.text.tokenizer import tokenize
from raycap.text.vocabulary import END, Vocabulary

_LEAST_CIDER_SPREAD = 0.02  # samples that score alike must not look far apart
_LEAST_NATS_SPREAD = 1.0  # samples that all find their photo teach nothing
_PHOTOS_TO_CHOOSE_FROM = 256  # among more, only an odd caption would find its photo


def retrieval_stage(settings: TrainSettings, corpus: Corpus, bare: "Retrieval") -> Stage:
    """For a base. Captions keep the language sound, which the reward alone would wear down."""
    captions = Source("captioned", corpus.captioned, settings.loop.batch_size)
    return Stage("loop", corpus, settings.loop, [AnchoredCrossEntropy(captions, settings.anchor), bare])


def self_critical_stage(
    settings: TrainSettings,
    corpus: Corpus,
    bare: Shards,
    retrieval: "Retrieval | None",
    lesson: Lesson | None,
) -> Stage:
    """For the small captioner. Its labels go on being taught, or the rewards would wear the names away."""
    size = settings.loop.batch_size
    captions = Source("captioned", corpus.captioned, size, (*PLAIN, "labels"))
    unlabelled = retrieval.source if retrieval else Source("unlabelled", bare, size) if bare else None
    phrases = [form for label in lesson.unmentioned for form in lesson.labels.forms[label]] if lesson else []
    taught = frozenset(tokenize(form)[-1] for form in phrases)
    loop = FeatureLoop(captions, unlabelled, settings.part(CaptionLossSettings), settings.teacher, taught)
    names = completions(settings, lesson, captions) if lesson else None
    return Stage("loop", corpus, settings.loop, [term for term in (loop, retrieval, names) if term])


class RidgeDrawer(NamedTuple):
    """Draws a caption as a mix of the captioned photos, by how well it describes each of them.

    The drawing is the slope of a ridge regression from a photo's features to the caption's score on it.
    So its product with any other photo predicts the caption's score there.
    """

    slopes: Tensor  # (photos, channels)
    centre: Tensor  # (channels,): what all photos share, and so says nothing of one
    offset: Tensor  # (channels,): their mean once they have length 1

    @classmethod
    def fit(cls, features: Tensor, ridge: float) -> Self:
        """From the (photos, regions, channels) features of the captioned photos."""
        centre = _pooled(features).mean(dim=0)
        unit = F.normalize(_pooled(features) - centre)
        photos = unit - unit.mean(dim=0)
        gram = photos.T @ photos + ridge * torch.eye(len(centre), device=centre.device)
        return cls(torch.linalg.solve(gram, photos.T).T, centre, unit.mean(dim=0))

    def draw(self, scores: Tensor) -> Tensor:
        """(..., channels), from a caption's (..., photos) scores on the captioned photos."""
        return scores @ self.slopes

    def predict(self, scores: Tensor, features: Tensor) -> Tensor:
        """(images, captions): what captions would score on their image, from (images, captions, photos)."""
        photos = F.normalize(_pooled(features) - self.centre) - self.offset
        return scores.mean(dim=2) + (self.draw(scores) * photos[:, None]).sum(dim=2)


def _pooled(features: Tensor) -> Tensor:
    return F.layer_norm(features.mean(dim=1), features.shape[-1:])


class RewardPredictor:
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


def _to_end(ids: list[int]) -> list[int]:
    """With the end token, which the reward counts as a word."""
    return ids[: ids.index(END) + 1] if END in ids else ids


@dataclass(frozen=True)
class FeatureLoop(Term):
    """L_mix with predicted rewards. A control keeps them, so that it differs in the bare photos alone."""

    unlabelled: Source | None
    loss: CaptionLossSettings
    teacher: TeacherSettings
    unjudged: frozenset[str] = frozenset()
    """Words that labels teach. No reference has them, so the prediction would punish them."""

    @property
    def sources(self) -> tuple[Source, ...]:
        return (self.source, self.unlabelled) if self.unlabelled else (self.source,)

    def without(self, source: str) -> Term | None:
        if self.unlabelled and source == self.unlabelled.name:
            return replace(self, unlabelled=None)
        return super().without(source)

    def bind(self, context: Context, networks: Networks) -> Callable[..., Loss]:
        model, settings, true_reward = networks.captioner, self.loss, reward_of(context, self.source.shards)
        predict, unjudged = self._predictor(context, true_reward), word_marks(context, self.unjudged)

        def loss(batch: Batch, unlabelled: Batch | None = None) -> Loss:
            captioned = len(batch.features)
            features = torch.cat([batch.features, unlabelled.features]) if unlabelled else batch.features
            samples = sample(model, features, settings.samples, context.setup.max_words + 1)
            rewards = predict(samples.ids, features)
            true = true_reward(samples.ids[:captioned].cpu().numpy(), batch.references)
            rewards[:captioned].lerp_(torch.from_numpy(true).to(rewards), 1 - self.teacher.share)
            rewards[captioned:][unjudged[samples.ids[captioned:]].flatten(1).any(dim=1)] = 0.0
            reward = evenly_weighed(rewards, samples.log_probability, _LEAST_CIDER_SPREAD)
            with torch.set_grad_enabled(torch.is_grad_enabled() and settings.gamma < 1):
                supervised = cross_entropy(model, batch.features, batch.captions, settings.label_smoothing)
            value = mixed_loss(supervised, reward, settings.gamma)
            return Loss(value, {"reward": reward, "cross_entropy": supervised, "caption_loss": value})

        return loss

    def _predictor(self, context: Context, reward: Reward) -> RewardPredictor:
        features, references = [], list[list[list[str]]]()
        for shard in self.source.shards:
            if room := self.teacher.memory - len(references):
                rows = shard.read(["captions", "features"], count=room)
                features.append(context.collate.regions(rows, "features").mean(dim=1, keepdim=True))
                references += [list(map(tokenize, group)) for group in rows["captions"].to_pylist()]
        return RewardPredictor(torch.cat(features), references, reward, self.teacher.ridge)


@dataclass(frozen=True)
class Retrieval(Term):
    """-E[log p(photo | caption)]: a caption is good when its embedding finds its photo among others."""

    model: BackboneSettings
    embedded: Shards
    """The source's photos, as that model's image side sees them."""
    samples: int

    @classmethod
    def of(cls, settings: TrainSettings, bare: Records, store: Store, loader: Loader) -> "Retrieval":
        model = checked_matcher(settings.draws)
        recipe = FeatureRecipe(backbone=model, precision=settings.precision)
        embedded = loader.features(bare, recipe).shards(bare)
        source = Source("unlabelled", store.shards(bare), settings.loop.batch_size, (*PLAIN, "id"))
        return cls(source, model, embedded, settings.samples)

    def bind(self, context: Context, networks: Networks) -> Callable[[Batch], Loss]:
        device, match = context.device, Matcher(self.model, context.device)
        channels = match.model.config.vision_config.hidden_size
        places = {name: place for place, name in enumerate(column(self.embedded, "id"))}
        seen = (read_regions(own.read(["features"]), "features", channels, device) for own in self.embedded)
        photos = torch.cat([own[:, 0].half() for own in seen])
        # Shards are shuffled, so the photos after a photo are a random sample.
        following = torch.arange(min(len(photos), _PHOTOS_TO_CHOOSE_FROM), device=device)

        def loss(batch: Batch) -> Loss:
            length = context.setup.max_words + 1
            samples = scored_samples(networks.captioner, batch.features, self.samples, length)
            own = following.new_tensor([places[name] for name in batch.ids])
            captions = [list(map(context.codec.text, rows)) for rows in samples.ids.tolist()]
            logits = match(captions, photos[(own[:, None] + following) % len(photos)])
            chances = logits.log_softmax(dim=2)[:, :, 0]
            reward = evenly_weighed(chances, samples.log_probability, _LEAST_NATS_SPREAD)
            found = (logits.argmax(dim=2) == 0).float().mean()
            return Loss(-reward, {"retrieval": reward, "photos_found": found})

        return loss
