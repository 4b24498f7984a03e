"""A job is a recipe: settings, and a short list of stages."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic

import torch
from PIL import Image

from raycap.metrics.captions import Scores
from raycap.models.backbone import check_network
from raycap.recipes.workshop import Corpus, Networks, S, Workshop
from raycap.training.features import FeatureRecipe
from raycap.training.learner import Learner
from raycap.training.settings import Schedule
from raycap.training.steps import CrossEntropyStep, Step


@dataclass(frozen=True)
class Stage:
    name: str
    schedule: Schedule
    columns: tuple[str, ...]
    """What its stream carries beside the captions."""
    trains: tuple[str, ...]
    """Attributes of `Networks`. They make up its checkpoint, and the others are frozen."""
    settings: tuple[str, ...]
    """Those that decide its result, beside its schedule, the seed, the data and its earlier stages."""
    make_step: Callable[[Any, Networks], Step]
    """From the workshop and the networks."""
    after: tuple["Stage", ...] = ()
    """Stages whose checkpoints it starts from."""
    pictured_with: tuple["Stage", ...] = ()
    """Stages whose networks it needs for its pictures alone."""
    compared: bool = False
    """Whether it gets scores, a column in the table and a model folder."""


class Recipe(ABC, Generic[S]):
    name: ClassVar[str]

    def __init__(self, settings: S) -> None:
        self.settings = settings

    @abstractmethod
    def stages(self) -> Sequence[Stage]:
        """In order. The last one gives the job's model."""

    def features(self) -> FeatureRecipe:
        return FeatureRecipe(backbone=self.settings.backbone, precision=self.settings.precision)

    def check_networks(self) -> None:
        check_network(self.settings.backbone.name, self.settings.backbone.pretrained)

    def workshop(self, corpus: Corpus, device: torch.device) -> Workshop[S]:
        return Workshop(self.settings, corpus, device)

    def picture(self, workshop: Any, networks: Networks) -> Image.Image | None:
        return None

    def more_scores(self, workshop: Any, networks: Networks) -> Scores:
        """Those that need the networks. Every worker calls this together."""
        return Scores({}, [])

    def cross_entropy_stage(self, shrunk_share: float = 0.0, compared: bool = False) -> Stage:
        settings = self.settings

        def make_step(workshop: Workshop[S], networks: Networks) -> Step:
            learner = Learner.cosine(networks.captioner, settings.xe)
            return CrossEntropyStep(
                networks.captioner, learner, workshop.autocast, settings.label_smoothing, shrunk_share
            )

        columns = ("features", "small_features") if shrunk_share else ("features",)
        decided_by = ("captioner", "label_smoothing", "shrunk_share")
        return Stage("xe", settings.xe, columns, ("captioner",), decided_by, make_step, compared=compared)
