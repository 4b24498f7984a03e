"""The terms that draw pixels: DAMSM, the AttnGAN, the turbo loop and its control."""

from collections.abc import Callable

from PIL import Image

from raycap.engine.context import Context, Networks
from raycap.engine.stage import AlternatingTerm, Term
from raycap.evaluation.drawings import DrawingScorer
from raycap.evaluation.grid import loop_grid
from raycap.metrics.captions import Scores
from raycap.models.backbone import Backbone
from raycap.models.generator import Generator
from raycap.objectives.batch import Batch
from raycap.objectives.matching import matching_loss
from raycap.objectives.turbo import Loop, unlabelled_loss
from raycap.training.adversarial import ControlStep, GanStep, TurboStep, under
from raycap.training.learner import Learner
from raycap.training.loop import Loss

_WEIGHTS = ("beta1", "beta2", "gamma", "reward", "samples")


class Matching(Term):
    decided_by = ("text_encoder", "matching.gamma1", "matching.gamma2", "matching.gamma3")

    def bind(self, context: Context, networks: Networks) -> Callable[[Batch], Loss]:
        def loss(batch: Batch) -> Loss:
            image, text = networks.damsm.image(batch.small_regions), networks.damsm.text(batch.captions[:, 0])
            parts = matching_loss(image, text, context.settings.matching)
            return Loss(parts.word + parts.sentence, parts._asdict())

        return loss


class Adversarial(AlternatingTerm):
    decided_by = ("drawing", "adversarial", "matching")

    def bind(self, context: Context, networks: Networks) -> GanStep:
        return _gan_step(context, networks, in_loop=False)


class TurboLoop(AlternatingTerm):
    decided_by = (*_WEIGHTS, "alpha", "left_sees")

    def bind(self, context: Context, networks: Networks) -> TurboStep:
        loop = pixel_loop(context, networks, networks.gan.generator)
        learner = Learner.cosine(networks.captioner, context.settings.turbo, updates_per_step=2)
        return TurboStep(loop, learner, _gan_step(context, networks, in_loop=True), context.settings)


class OpenLoop(AlternatingTerm):
    """The turbo loop's updates, with nothing passing between the two models."""

    decided_by = (*_WEIGHTS, "control")

    def bind(self, context: Context, networks: Networks) -> ControlStep:
        settings, objective = context.settings, context.objective(networks.captioner)
        learner = Learner.cosine(networks.captioner, settings.turbo, updates_per_step=2)
        gan = _gan_step(context, networks, in_loop=True)
        return ControlStep(objective, learner, gan, settings, settings.control == "reward")


class PixelCycle(Term):
    """Equations 9 and 10: a frozen drawing model closes the loop for photos without captions."""

    decided_by = (*_WEIGHTS, "alpha")

    def bind(self, context: Context, networks: Networks) -> Callable[[Batch], Loss]:
        loop = pixel_loop(context, networks, networks.gan.average)

        def loss(batch: Batch) -> Loss:
            alpha, cycle = loop.unlabelled(batch)
            value = unlabelled_loss(alpha, cycle, context.settings.beta1)
            return Loss(value, under("unlabelled", {"alpha": alpha, **cycle.logged}))

        return loss


def pixel_loop(context: Context, networks: Networks, generator: Generator) -> Loop:
    objective, damsm, own = context.objective(networks.captioner), networks.damsm, context.settings
    return Loop(objective, damsm.text, generator, context.observer, own.alpha, damsm.image, own.left_sees)


def loop_picture(context: Context, networks: Networks) -> Image.Image:
    return loop_grid(context.model(networks), context.corpus.validation.captioned[0], context.collate)


def drawing_scores(context: Context, networks: Networks) -> Scores:
    settings, validation = context.settings, context.corpus.validation
    judge = Backbone(settings.judging.judge, settings.backbone.pretrained).to(context.device)
    score = DrawingScorer(context.observer, judge, networks.damsm, context.collate, validation.is_scenes)
    return score(context.model(networks), validation.captioned)


def _gan_step(context: Context, networks: Networks, in_loop: bool) -> GanStep:
    settings = context.settings
    # The loop has the drawing's regions at every update, so its control must have them too.
    matching = settings.matching.model_copy(update={"every": 1}) if in_loop else settings.matching
    rate = settings.turbo.drawing_learning_rate if in_loop else settings.gan.learning_rate
    return GanStep(
        networks.gan, networks.damsm, context.observer, context.autocast, rate, settings.adversarial, matching
    )
