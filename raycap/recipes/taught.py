"""Semi-supervised learning in a loop without pixels: captions are drawn as backbone features."""

from copy import deepcopy
from dataclasses import replace

import torch

from raycap.metrics.captions import Scores
from raycap.objectives.teacher import Teacher
from raycap.recipes.semi import SemiSupervised
from raycap.recipes.stage import Recipe, Stage
from raycap.recipes.turbo import TurboWorkshop
from raycap.recipes.workshop import Networks
from raycap.text.tokenizer import tokenize
from raycap.training.features import FeatureRecipe
from raycap.training.learner import Learner
from raycap.training.steps import Step, TaughtStep


class Taught(SemiSupervised):
    def stages(self) -> list[Stage]:
        xe, decided_by = self.cross_entropy_stage(), ("gamma", "reward", "samples", "teacher")
        turbo = Stage("turbo", self.settings.turbo, (), (), decided_by, _taught, after=(xe,), compared=True)
        return [xe, *self.halved(replace(turbo, name="baseline"), turbo, ("captions", "features"))]

    def features(self) -> FeatureRecipe:
        return Recipe.features(self)

    def check_networks(self) -> None:
        Recipe.check_networks(self)

    def more_scores(self, workshop: TurboWorkshop, networks: Networks) -> Scores:
        return Scores({}, [])


def _taught(workshop: TurboWorkshop, networks: Networks) -> Step:
    """The teacher is the captioner as the stage finds it, also after a resume."""
    settings, features, references = workshop.settings, [], list[list[list[str]]]()
    for shard in workshop.corpus.train:
        if room := settings.teacher.memory - len(references):
            rows = shard.read(["captions", "features"]).slice(0, room)
            features.append(workshop.collate.regions(rows, "features").mean(dim=1, keepdim=True))
            references += [list(map(tokenize, group)) for group in rows["captions"].to_pylist()]
    frozen, longest = deepcopy(networks.captioner).requires_grad_(False), settings.search.max_words
    teacher = Teacher(frozen, torch.cat(features), references, workshop.vocabulary, longest, settings.teacher)
    learner = Learner.cosine(networks.captioner, settings.turbo)
    return TaughtStep(workshop.objective(networks.captioner), teacher, learner, workshop.autocast)
