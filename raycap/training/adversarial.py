"""The steps that update a GAN. Its players take turns, so their losses cannot be summed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from raycap.models.attngan import Damsm, Gan
from raycap.models.backbone import Observer, resize
from raycap.models.damsm import Text
from raycap.models.discriminator import Discriminator
from raycap.models.generator import Drawing
from raycap.objectives.adversarial import discriminator_loss, generator_loss, layout_loss
from raycap.objectives.batch import Batch
from raycap.objectives.captioning import CaptionObjective
from raycap.objectives.matching import matching_loss
from raycap.objectives.settings import AdversarialSettings, LoopSettings, MatchingSettings
from raycap.objectives.turbo import Loop, turbo_loss
from raycap.training.learner import Learner, descend
from raycap.training.loop import Autocast, Logged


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

    def __call__(self, batch: Batch) -> Logged:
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
    ) -> Logged:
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
    ) -> tuple[Tensor, Logged]:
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

    def __call__(self, batch: Batch) -> Logged:
        logged: Logged = {}
        for side, half in (("left", self.loop.left), ("right", self.loop.right)):
            with self.gan.autocast():
                terms = half(batch)
            loss = turbo_loss(terms.alpha, terms.captions, self.settings.beta1, self.settings.beta2)
            own = self.gan.update(batch, terms.text, terms.drawing, terms.view.regions, loss, self.captioner)
            logged |= under(side, {"loss": loss, "alpha": terms.alpha, **terms.captions.logged, **own})
        return logged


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

    def __call__(self, batch: Batch) -> Logged:
        logged: Logged = {}
        for side, features in (("left", batch.small_features), ("right", batch.features)):
            with self.gan.autocast():
                terms = self.objective(features, batch.captions, batch.references)
            loss = terms.caption_loss
            if self.with_reward:
                loss = turbo_loss(0.0, terms, self.settings.beta1, self.settings.beta2)
            descend(loss, self.captioner)
            logged |= under(side, {"loss": loss, **terms.logged, **self.gan(batch)})
        return logged


def learners_in(step: object, prefix: str = "") -> Iterator[tuple[str, Learner]]:
    """A step's learners, by attribute. Beside the networks they are all the state that it may have."""
    for name, part in vars(step).items():
        if isinstance(part, Learner):
            yield prefix + name, part
        elif isinstance(part, GanStep):
            yield from learners_in(part, f"{prefix}{name}.")


def under(prefix: str, terms: Logged) -> Logged:
    return {f"{prefix}/{name}": value for name, value in terms.items()}
