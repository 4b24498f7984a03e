"""Semi-supervised learning in a loop without pixels: captions are drawn as backbone features."""

from dataclasses import replace
from functools import partial

import torch

from raycap.metrics.captions import Scores
from raycap.objectives.teacher import TaughtObjective, Teacher
from raycap.recipes.semi import SemiSupervised
from raycap.recipes.stage import Recipe, Stage
from raycap.recipes.turbo import TurboWorkshop
from raycap.recipes.workshop import Networks
from raycap.text.tokenizer import tokenize
from raycap.training.features import FeatureRecipe
from raycap.training.learner import Learner
from raycap.training.settings import DecayedSchedule
from raycap.training.steps import Step, TaughtStep


class Taught(SemiSupervised):
    def stages(self) -> list[Stage]:
        """The control has the teacher too, so the two differ in the unlabelled photos alone."""
        xe, schedule = self.cross_entropy_stage(), self.settings.turbo
        decided_by, make_step = ("gamma", "samples", "teacher"), partial(_taught, schedule)
        turbo = Stage("turbo", schedule, (), (), decided_by, make_step, after=(xe,), compared=True)
        baseline, turbo = self.halved(replace(turbo, name="baseline"), turbo, ("captions", "features"))
        assert isinstance(baseline.schedule, DecayedSchedule)
        control = replace(baseline, settings=decided_by, make_step=partial(_taught, baseline.schedule))
        return [xe, control, turbo]

    def features(self) -> FeatureRecipe:
        return Recipe.features(self)

    def check_networks(self) -> None:
        Recipe.check_networks(self)

    def more_scores(self, workshop: TurboWorkshop, networks: Networks) -> Scores:
        return Scores({}, [])


def _taught(schedule: DecayedSchedule, workshop: TurboWorkshop, networks: Networks) -> Step:
    settings, features, references = workshop.settings, [], list[list[list[str]]]()
    for shard in workshop.corpus.train:
        if room := settings.teacher.memory - len(references):
            rows = shard.read(["captions", "features"]).slice(0, room)
            features.append(workshop.collate.regions(rows, "features").mean(dim=1, keepdim=True))
            references += [list(map(tokenize, group)) for group in rows["captions"].to_pylist()]
    teacher = Teacher(torch.cat(features), references, workshop.reward, settings.teacher.ridge)
    objective = TaughtObjective(workshop.objective(networks.captioner), teacher, settings.teacher.share)
    return TaughtStep(objective, Learner.cosine(networks.captioner, schedule), workshop.autocast)
