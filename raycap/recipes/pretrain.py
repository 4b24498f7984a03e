"""A captioner alone: cross-entropy, then self-critical training."""

from raycap.recipes.settings import PretrainSettings
from raycap.recipes.stage import Recipe, Stage
from raycap.recipes.workshop import Networks, Workshop
from raycap.training.learner import Learner
from raycap.training.steps import SelfCriticalStep, Step


class Pretrain(Recipe[PretrainSettings]):
    name = "pretrain"
    control = "xe"

    def stages(self) -> list[Stage]:
        xe = self.cross_entropy_stage(compared=True)
        decided_by = ("gamma", "reward", "samples", "baseline")
        scst = Stage(
            "scst",
            self.settings.scst,
            ("features",),
            ("captioner",),
            decided_by,
            _scst,
            after=(xe,),
            compared=True,
        )
        return [xe, scst]


def _scst(workshop: Workshop[PretrainSettings], networks: Networks) -> Step:
    objective = workshop.objective(networks.captioner, greedy_baseline=workshop.settings.baseline == "greedy")
    return SelfCriticalStep(
        objective, Learner.cosine(networks.captioner, workshop.settings.scst), workshop.autocast
    )
