"""Turbo learning: pre-train both models, then train them on in the loop and, as a control, without it."""

from dataclasses import replace
from functools import cached_property

import torch
from PIL import Image

from raycap.evaluation.drawings import DrawingScorer
from raycap.evaluation.grid import loop_grid
from raycap.metrics.captions import Scores
from raycap.models.attngan import Painter
from raycap.models.backbone import Backbone, Observer, check_network
from raycap.models.generator import Generator
from raycap.models.trained import TrainedModel
from raycap.objectives.turbo import Loop
from raycap.recipes.settings import TurboSettings
from raycap.recipes.stage import Recipe, Stage
from raycap.recipes.workshop import Corpus, Networks, Workshop
from raycap.training.features import FeatureRecipe, SmallView
from raycap.training.learner import Learner
from raycap.training.steps import ControlStep, GanStep, MatchingStep, Step, TurboStep

ALPHA_COLUMNS = {"classes": "small_log_posterior", "pixels": "small_pixels", "damsm": "small_regions"}


class TurboWorkshop(Workshop[TurboSettings]):
    @cached_property
    def observer(self) -> Observer:
        judging, pretrained = self.settings.judging, self.settings.backbone.pretrained
        return Observer.around(self.backbone, judging.classifier, judging.size, pretrained).to(self.device)

    def loop(self, networks: Networks, generator: Generator) -> Loop:
        objective, damsm = self.objective(networks.captioner), networks.damsm
        return Loop(objective, damsm.text, generator, self.observer, self.settings.alpha, damsm.image)

    def model(self, networks: Networks) -> TrainedModel:
        if not hasattr(networks, "gan"):
            return super().model(networks)
        return replace(super().model(networks), painter=Painter(networks.damsm.text, networks.gan.average))


class Turbo(Recipe[TurboSettings]):
    name = "turbo"

    def stages(self) -> list[Stage]:
        settings = self.settings
        xe = self.cross_entropy_stage(settings.shrunk_share)
        gammas = ("matching.gamma1", "matching.gamma2", "matching.gamma3")
        damsm = Stage(
            "damsm", settings.damsm, ("small_regions",), ("damsm",), ("text_encoder", *gammas), _damsm
        )
        gan = Stage(
            "gan",
            settings.gan,
            ("small_pixels",),
            ("gan",),
            ("drawing", "adversarial", "matching"),
            _gan,
            after=(damsm,),
            pictured_with=(xe,),
        )
        weights = ("beta1", "beta2", "gamma", "reward", "samples")
        turbo = Stage(
            "turbo",
            settings.turbo,
            columns=tuple(dict.fromkeys(("features", "small_pixels", ALPHA_COLUMNS[settings.alpha]))),
            trains=("captioner", "gan"),
            settings=(*weights, "alpha"),
            make_step=_turbo,
            after=(xe, damsm, gan),
            compared=True,
        )
        baseline = replace(
            turbo,
            name="baseline",
            columns=("features", "small_pixels", "small_features"),
            settings=(*weights, "control"),
            make_step=_control,
        )
        return [xe, damsm, gan, baseline, turbo]

    def features(self) -> FeatureRecipe:
        judging = self.settings.judging
        small = SmallView(side=self.settings.drawing.size, classifier=judging.classifier, size=judging.size)
        return super().features().model_copy(update={"small": small})

    def check_networks(self) -> None:
        super().check_networks()
        backbone, judging = self.settings.backbone, self.settings.judging
        for name in (judging.classifier or backbone.name, judging.judge):
            check_network(name, backbone.pretrained, classifies=True)

    def workshop(self, corpus: Corpus, device: torch.device) -> TurboWorkshop:
        return TurboWorkshop(self.settings, corpus, device)

    def picture(self, workshop: TurboWorkshop, networks: Networks) -> Image.Image | None:
        if not hasattr(networks, "gan"):
            return None
        return loop_grid(workshop.model(networks), workshop.corpus.val[0], workshop.collate)

    def more_scores(self, workshop: TurboWorkshop, networks: Networks) -> Scores:
        judge = Backbone(self.settings.judging.judge, self.settings.backbone.pretrained).to(workshop.device)
        score = DrawingScorer(
            workshop.observer, judge, networks.damsm, workshop.collate, workshop.corpus.is_scenes
        )
        return score(workshop.model(networks), workshop.corpus.val)


def _damsm(workshop: TurboWorkshop, networks: Networks) -> Step:
    learner = Learner.cosine(networks.damsm, workshop.settings.damsm)
    return MatchingStep(networks.damsm, learner, workshop.autocast, workshop.settings.matching)


def _gan(workshop: TurboWorkshop, networks: Networks, in_loop: bool = False) -> GanStep:
    settings = workshop.settings
    # The loop has the drawing's regions at every update, so its control must have them too.
    matching = settings.matching.model_copy(update={"every": 1}) if in_loop else settings.matching
    rate = settings.turbo.drawing_learning_rate if in_loop else settings.gan.learning_rate
    return GanStep(
        networks.gan,
        networks.damsm,
        workshop.observer,
        workshop.autocast,
        rate,
        settings.adversarial,
        matching,
    )


def _turbo(workshop: TurboWorkshop, networks: Networks) -> Step:
    loop = workshop.loop(networks, networks.gan.generator)
    learner = Learner.cosine(networks.captioner, workshop.settings.turbo, updates_per_step=2)
    return TurboStep(loop, learner, _gan(workshop, networks, in_loop=True), workshop.settings)


def _control(workshop: TurboWorkshop, networks: Networks) -> Step:
    settings = workshop.settings
    learner = Learner.cosine(networks.captioner, settings.turbo, updates_per_step=2)
    gan = _gan(workshop, networks, in_loop=True)
    return ControlStep(
        workshop.objective(networks.captioner), learner, gan, settings, settings.control == "reward"
    )
