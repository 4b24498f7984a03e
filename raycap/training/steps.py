"""What each stage does with one batch. A step returns its terms by name, for the log."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from raycap.models.attngan import Damsm, Gan
from raycap.models.backbone import Observer, resize
from raycap.models.captioner import Captioner
from raycap.models.damsm import Text
from raycap.models.discriminator import Discriminator
from raycap.models.generator import Drawing
from raycap.objectives.adversarial import discriminator_loss, generator_loss, layout_loss
from raycap.objectives.batch import Batch
from raycap.objectives.captioning import CaptionObjective, CaptionTerms, cross_entropy
from raycap.objectives.matching import matching_loss
from raycap.objectives.settings import AdversarialSettings, LoopSettings, MatchingSettings
from raycap.objectives.teacher import TaughtObjective
from raycap.objectives.turbo import Loop, turbo_loss, unlabelled_loss
from raycap.training.learner import Learner, descend

Terms = dict[str, Tensor]
Step = Callable[..., Terms]
"""Takes a batch, and then an item of the stage's second stream if it has one."""
Autocast = Callable[[], torch.autocast]


@dataclass
class CrossEntropyStep:
    captioner: Captioner
    learner: Learner
    autocast: Autocast
    label_smoothing: float
    shrunk_share: float = 0.0
    """The share of photos seen at a drawing's size, to get the captioner ready for the left step."""

    def __call__(self, batch: Batch) -> Terms:
        features = batch.features
        if self.shrunk_share:
            shrunk = torch.rand_like(features[:, :1, :1]) < self.shrunk_share
            features = torch.where(shrunk, batch.small_features, features)
        with self.autocast():
            loss = cross_entropy(self.captioner, features, batch.captions, self.label_smoothing)
        descend(loss, self.learner)
        return {"cross_entropy": loss}


@dataclass
class SelfCriticalStep:
    objective: CaptionObjective
    learner: Learner
    autocast: Autocast

    def __call__(self, batch: Batch) -> Terms:
        with self.autocast():
            terms = self.objective(batch.features, batch.captions, batch.references)
        descend(terms.caption_loss, self.learner)
        return _caption_terms(terms)


@dataclass
class MatchingStep:
    damsm: Damsm
    learner: Learner
    autocast: Autocast
    settings: MatchingSettings

    def __call__(self, batch: Batch) -> Terms:
        with self.autocast():
            image, text = self.damsm.image(batch.small_regions), self.damsm.text(batch.captions[:, 0])
            loss = matching_loss(image, text, self.settings)
        descend(loss.word + loss.sentence, self.learner)
        return loss._asdict()


class GanStep:
    """AttnGAN's own training, which goes on inside the loop so that it cannot just fool the classifier."""

    def __init__(
        self,
        gan: Gan,
        damsm: Damsm,
        observer: Observer,
        autocast: Autocast,
        learning_rate: float,
        adversarial: AdversarialSettings,
        matching: MatchingSettings,
    ) -> None:
        self.gan, self.damsm, self.observer, self.autocast = gan, damsm, observer, autocast
        self.adversarial, self.matching = adversarial, matching
        self.generator = Learner.adversarial(gan.generator, learning_rate)
        self.discriminators = Learner.adversarial(
            gan.discriminators, learning_rate * adversarial.discriminator_speed
        )

    @property
    def updates(self) -> int:
        return self.generator.schedule.last_epoch

    def __call__(self, batch: Batch) -> Terms:
        regions = None
        with self.autocast():
            text = self.damsm.text(batch.captions[:, 0])
            drawing = self.gan.generator(text, self.gan.generator.noise(len(text.ids)))
            if self.matching.weight and self.updates % self.matching.every == 0:
                regions = self.observer.backbone(drawing.pictures[-1], self.observer.size).regions
        return self.update(batch, text, drawing, regions)

    def update(
        self,
        batch: Batch,
        text: Text,
        drawing: Drawing,
        regions: Tensor | None,
        loop_loss: Tensor | float = 0.0,
        *others: Learner,
    ) -> Terms:
        """Update the discriminators; then the generator and `others`, on its own losses plus `loop_loss`."""
        with self.autocast():
            judging = self._discriminator_loss(batch, text, drawing)
        descend(judging, self.discriminators)
        with self.autocast():
            loss, terms = self._generator_loss(batch, text, drawing, regions)
        descend(loop_loss + loss, self.generator, *others)
        self.gan.update_average(self.adversarial.average_decay)
        return {"discriminator": judging, **terms}

    def _stages(self, drawing: Drawing) -> Iterable[tuple[Discriminator, Tensor]]:
        return zip(cast(Iterable[Discriminator], self.gan.discriminators), drawing.pictures, strict=True)

    def _discriminator_loss(self, batch: Batch, text: Text, drawing: Drawing) -> Tensor:
        losses = []
        for judge, drawn in self._stages(drawing):
            real = resize(batch.small_pictures, drawn.shape[-1])
            losses.append(discriminator_loss(judge, real, drawn, text.sentence, self.adversarial))
        return torch.stack(losses).sum()

    def _generator_loss(
        self, batch: Batch, text: Text, drawing: Drawing, regions: Tensor | None
    ) -> tuple[Tensor, Terms]:
        settings = self.adversarial
        fooling = [generator_loss(*stage, text.sentence, settings) for stage in self._stages(drawing)]
        terms = {"generator": torch.stack(fooling).sum(), "conditioning_kl": drawing.conditioning_kl}
        loss = terms["generator"] + settings.kl_weight * drawing.conditioning_kl
        if settings.layout_weight:
            errors = [layout_loss(drawn, batch.small_pictures) for drawn in drawing.pictures]
            terms["layout"] = torch.stack(errors).sum()
            loss = loss + settings.layout_weight * terms["layout"]
        loss = settings.weight * loss
        if regions is not None:
            matching = matching_loss(self.damsm.image(regions), text, self.matching)
            terms["damsm"] = matching.word + matching.sentence
            loss = loss + self.matching.weight * terms["damsm"]
        return loss, terms


@dataclass
class TurboStep:
    """The left step and then the right step on one batch. Each updates both models."""

    loop: Loop
    captioner: Learner
    gan: GanStep
    settings: LoopSettings

    def __call__(self, batch: Batch) -> Terms:
        logged: Terms = {}
        for side, half in (("left", self.loop.left), ("right", self.loop.right)):
            with self.gan.autocast():
                terms = half(batch)
            loss = turbo_loss(terms.alpha, terms.captions, self.settings.beta1, self.settings.beta2)
            own = self.gan.update(batch, terms.text, terms.drawing, terms.view.regions, loss, self.captioner)
            logged |= _under(
                side, {"loss": loss, "alpha": terms.alpha, **_caption_terms(terms.captions), **own}
            )
        return logged


@dataclass
class SemiSupervisedStep:
    """One update of the captioner alone, on as many unlabelled photos as captioned ones."""

    loop: Loop
    learner: Learner
    autocast: Autocast
    beta1: float

    def __call__(self, batch: Batch, unlabelled: Batch) -> Terms:
        with self.autocast():
            supervised = self.loop.caption(batch.features, batch.captions, batch.references)
            alpha, cycle = self.loop.unlabelled(unlabelled)
        loss = (supervised.caption_loss + unlabelled_loss(alpha, cycle, self.beta1)) / 2
        descend(loss, self.learner)
        own = _under("unlabelled", {"alpha": alpha, **_caption_terms(cycle)})
        return {"loss": loss, **_caption_terms(supervised), **own}


@dataclass
class TaughtStep:
    """Self-critical training on a teacher's rewards, which unlabelled photos can join."""

    objective: TaughtObjective
    learner: Learner
    autocast: Autocast

    def __call__(self, batch: Batch, unlabelled: Batch | None = None) -> Terms:
        with self.autocast():
            terms = self.objective(batch, unlabelled)
        descend(terms.caption_loss, self.learner)
        return _caption_terms(terms)


@dataclass
class ControlStep:
    """As many updates of each model as `TurboStep` makes, with nothing passing between the two.

    The captioner sees the shrunk photo where the left step shows it a drawing. It keeps the reward,
    which needs no loop, unless `with_reward` is off.
    """

    objective: CaptionObjective
    captioner: Learner
    gan: GanStep
    settings: LoopSettings
    with_reward: bool = True

    def __call__(self, batch: Batch) -> Terms:
        logged: Terms = {}
        for side, features in (("left", batch.small_features), ("right", batch.features)):
            with self.gan.autocast():
                terms = self.objective(features, batch.captions, batch.references)
            loss = terms.caption_loss
            if self.with_reward:
                loss = turbo_loss(0.0, terms, self.settings.beta1, self.settings.beta2)
            descend(loss, self.captioner)
            logged |= _under(side, {"loss": loss, **_caption_terms(terms), **self.gan(batch)})
        return logged


def learners_in(step: object, prefix: str = "") -> Iterator[tuple[str, Learner]]:
    """A step's learners, by attribute. Beside the networks they are all the state that it may have."""
    for name, part in vars(step).items():
        if isinstance(part, Learner):
            yield prefix + name, part
        elif isinstance(part, GanStep):
            yield from learners_in(part, f"{prefix}{name}.")


def _caption_terms(terms: CaptionTerms) -> Terms:
    return {"reward": terms.reward, "cross_entropy": terms.cross_entropy, "caption_loss": terms.caption_loss}


def _under(prefix: str, terms: Terms) -> Terms:
    return {f"{prefix}/{name}": value for name, value in terms.items()}
