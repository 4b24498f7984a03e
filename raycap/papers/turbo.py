"""Turbo learning: pre-train both models, then train them on in the loop and, as a control, without it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

import torch
from torch import Tensor

from raycap.engine.context import Context, Networks
from raycap.engine.features import Batch, SmallView
from raycap.engine.job import Job
from raycap.engine.loader import NOTHING_READABLE, Loader
from raycap.engine.loop import Learner, Logged, Loss, descend
from raycap.engine.settings import CaptionLossSettings, Schedule
from raycap.engine.stage import AlternatingTerm, Corpus, Source, Stage, Term
from raycap.errors import InputError, Say
from raycap.methods.finetune import FirstCrossEntropy, xe_stage
from raycap.methods.loop import FeatureLoop
from raycap.models.backbone import check_network
from raycap.models.painter import Generator
from raycap.papers.attngan import Adversarial, GanStep, NewGan, observer_of
from raycap.papers.damsm import Matching, NewDamsm
from raycap.papers.drawings import Drawings
from raycap.papers.equations import Loop, turbo_loss, unlabelled_loss
from raycap.papers.pretrain import CaptionObjective, Rewarding, SelfCritical
from raycap.papers.reading import Reading
from raycap.papers.settings import LoopSchedule, LoopSettings, RewardSettings, TurboSettings
from raycap.papers.validation import PaperValidation, captioned_corpus
from raycap.photos.shards import Shards

ALPHA_COLUMNS = {"classes": "small_log_posterior", "pixels": "small_pixels", "damsm": "small_regions"}


def turbo(settings: TurboSettings, corpus: Corpus) -> list[Stage]:
    def captions(schedule: Schedule, *columns: str) -> Source:
        columns = tuple(dict.fromkeys(("captions", *columns)))
        return Source("captioned", corpus.captioned, schedule.batch_size, columns)

    source = captions(settings.xe, "features", "small_features")
    both_sizes = TwoSizes(source, settings.label_smoothing, settings.shrunk_share)
    xe = Stage("xe", corpus, settings.xe, [both_sizes])
    # The loop has the drawing's regions at every update, so its control must have them too.
    always = settings.matching.model_copy(update={"every": 1})
    matching = Matching(captions(settings.damsm, "small_regions"), always.model_copy(update={"weight": 1.0}))
    damsm = Stage("damsm", corpus, settings.damsm, [matching], {"damsm": NewDamsm(settings.text_encoder)})
    source = captions(settings.gan, "small_pixels")
    drawing = Adversarial(source, settings.gan.learning_rate, settings.adversarial, settings.matching)
    review = Drawings(cast(PaperValidation, corpus.validation), settings.judging.judge)
    new_gan: dict[str, Any] = {"gan": NewGan(settings.drawing, settings.text_encoder.width)}
    gan = Stage("gan", corpus, settings.gan, [drawing], new_gan, (damsm,), judged_with=(xe,), review=review)

    seen = ("features", "small_features") if settings.left_sees == "shrunk" else ("features",)
    source = captions(settings.turbo, *seen, "small_pixels", ALPHA_COLUMNS[settings.alpha])
    rewarding = Rewarding(settings.part(RewardSettings), corpus.captioned)
    drawing = replace(drawing, learning_rate=settings.turbo.drawing_learning_rate, matching=always)
    closed = TurboLoop(source, rewarding, settings.part(LoopSettings), settings.turbo, drawing)
    both, after = {**xe.trains, **new_gan}, (xe, damsm, gan)
    loop = Stage("turbo", corpus, settings.turbo, [closed], both, after, compared=True, review=review)
    source = captions(settings.turbo, "features", "small_pixels", "small_features")
    betas = LoopSettings(beta1=settings.beta1, beta2=settings.beta2)
    opened = replace(closed, source=source, settings=betas, control=settings.control)
    return [xe, damsm, gan, replace(loop, name="baseline", terms=[opened]), loop]


def semi_supervised(settings: TurboSettings, corpus: Corpus, bare: Shards) -> list[Stage]:
    """The captioner alone learns, from batches that are half captioned and half unlabelled."""
    half = settings.turbo.model_copy(update={"batch_size": max(settings.turbo.batch_size // 2, 1)})
    captions = Source("captioned", corpus.captioned, half.batch_size)
    unlabelled = Source("unlabelled", bare, half.batch_size)
    if settings.draws == "features":
        before = [xe_stage(settings, corpus)]
        term = FeatureLoop(captions, unlabelled, settings.part(CaptionLossSettings), settings.teacher)
        loop = Stage("turbo", corpus, half, [term], after=(before[0],), compared=True)
    else:
        *before, _, supervised = turbo(settings, corpus)
        drawn = replace(unlabelled, columns=(*unlabelled.columns, ALPHA_COLUMNS[settings.alpha]))
        rewarding = Rewarding(settings.part(RewardSettings), corpus.captioned)
        terms = [SelfCritical(captions, rewarding), PixelCycle(drawn, rewarding, settings.part(LoopSettings))]
        loop = replace(supervised, schedule=half, terms=terms, trains=before[0].trains)
    slower = half.model_copy(update={"learning_rate": settings.control_learning_rate or half.learning_rate})
    return [*before, loop.without("unlabelled", name="baseline", schedule=slower), loop]


def turbo_job(reading: Reading, say: Say) -> Job:
    """With --captioned the first images keep their captions: being shuffled, they are a random sample."""
    settings, table = reading.settings, reading.table
    is_semi = settings.captioned or settings.unlabelled
    if (settings.captioned or 0) > len(captioned := table.captioned("train")):
        raise InputError(f"--captioned: only {len(captioned)} images have captions; lower it.")
    kept = {one.key: one for one in captioned[: settings.captioned]}
    others = [one for one in table.of_split("train") if is_semi and one.key not in kept]
    bare = [replace(one, captions=(), labels=()) for one in others]
    if is_semi and not bare:
        raise InputError("No image is left unlabelled; lower --captioned, or give --unlabelled other photos.")
    if settings.draws == "pixels":
        for name in (settings.judging.classifier or settings.backbone.name, settings.judging.judge):
            check_network(name, settings.backbone.pretrained, classifies=True)
    if bare:
        say(f"{len(kept):,} images keep their captions, and {len(bare):,} are unlabelled")

    def stages(loader: Loader) -> list[Stage]:
        store = loader.features([*kept.values(), *table.captioned("val"), *bare])
        corpus, unlabelled = captioned_corpus(table, loader, store, list(kept.values())), store.shards(bare)
        if bare and not unlabelled:
            raise InputError(NOTHING_READABLE)
        return semi_supervised(settings, corpus, unlabelled) if bare else turbo(settings, corpus)

    return reading.job("turbo", stages, "turbo", "baseline", small_view=small_view(settings))


def small_view(settings: TurboSettings) -> SmallView | None:
    if settings.draws == "features":
        return None
    judging = settings.judging
    return SmallView(side=settings.drawing.size, classifier=judging.classifier, size=judging.size)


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


def under(prefix: str, terms: Logged) -> Logged:
    return {f"{prefix}/{name}": value for name, value in terms.items()}


@dataclass(frozen=True)
class TwoSizes(FirstCrossEntropy):
    """Some photos are seen at a drawing's size, to get the captioner ready for the loop's left step."""

    shrunk_share: float

    def features(self, batch: Batch) -> Tensor:
        if not self.shrunk_share:
            return batch.features
        shrunk = torch.rand_like(batch.features[:, :1, :1]) < self.shrunk_share
        return torch.where(shrunk, batch.small_features, batch.features)


@dataclass(frozen=True)
class TurboLoop(AlternatingTerm):
    rewarding: Rewarding
    settings: LoopSettings
    schedule: LoopSchedule
    gan: Adversarial
    control: Literal["reward", "supervised"] | None = None
    """Opens the loop: the same updates, with nothing passing between the two models."""

    def bind(self, context: Context, networks: Networks) -> TurboStep | ControlStep:
        learner = Learner.cosine(networks.captioner, self.schedule, updates_per_step=2)
        gan = self.gan.bind(context, networks)
        objective = self.rewarding.objective(context, networks)
        if self.control:
            return ControlStep(objective, learner, gan, self.settings, self.control == "reward")
        loop = _loop(context, networks, objective, networks.gan.generator, self.settings)
        return TurboStep(loop, learner, gan, self.settings)


@dataclass(frozen=True)
class PixelCycle(Term):
    """Equations 9 and 10: a frozen drawing model closes the loop for photos without captions."""

    rewarding: Rewarding
    settings: LoopSettings

    def bind(self, context: Context, networks: Networks) -> Callable[[Batch], Loss]:
        objective = self.rewarding.objective(context, networks)
        loop = _loop(context, networks, objective, networks.gan.average, self.settings)

        def loss(batch: Batch) -> Loss:
            alpha, cycle = loop.unlabelled(batch)
            logged = under("unlabelled", {"alpha": alpha, **cycle.logged})
            return Loss(unlabelled_loss(alpha, cycle, self.settings.beta1), logged)

        return loss


def _loop(
    context: Context, networks: Networks, objective: CaptionObjective, generator: Generator, own: LoopSettings
) -> Loop:
    damsm = networks.damsm
    return Loop(objective, damsm.text, generator, observer_of(context), own.alpha, damsm.image, own.left_sees)
