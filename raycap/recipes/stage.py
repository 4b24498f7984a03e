"""A job is a recipe: settings, and a short list of stages."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol

import pyarrow as pa
import torch
from PIL import Image

from raycap.data.bottom_up import BottomUp
from raycap.data.prepared import PreparedData
from raycap.data.results import read_results
from raycap.evaluation.captions import score_validation
from raycap.evaluation.validation import caption_shards
from raycap.locations import Location
from raycap.metrics.captions import Scores
from raycap.models.backbone import check_network
from raycap.models.embeddings import fetch_embeddings
from raycap.models.settings import HUB
from raycap.recipes.lexicon import Lexicon
from raycap.recipes.supplies import Supplies
from raycap.recipes.workshop import Corpus, Networks, S, Workshop
from raycap.runs.folder import RunFolder
from raycap.training.features import FeatureRecipe
from raycap.training.learner import Learner
from raycap.training.peers import worker_count
from raycap.training.settings import Schedule
from raycap.training.steps import CrossEntropyStep, Step

if TYPE_CHECKING:
    from raycap.cluster.loop import Worker


class Feed(Protocol):
    """Gives a stage's step its second argument."""

    def __next__(self) -> Any: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class Feeding:
    worker: "Worker"
    batches: Iterator[pa.Table]
    folder: Location
    """The run's."""
    start: int = 0
    """Steps that were made before."""


@dataclass(frozen=True)
class SecondStream:
    reads: str
    columns: tuple[str, ...]
    batch_size: int
    feed: Callable[[Any, Networks, Feeding], AbstractContextManager[Feed]]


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
    """Stages whose networks it needs for its pictures and scores alone."""
    compared: bool = False
    """Whether it gets scores, a column in the table and a model folder."""
    reads: str = "train"
    """The attribute of the corpus that has its shards."""
    second: SecondStream | None = None
    inputs: object = None
    """Whatever else decides its result, as JSON."""


class Recipe(ABC, Generic[S]):
    name: ClassVar[str]
    gives_model: ClassVar[bool] = True
    order: ClassVar[Sequence[str]] = ()
    """Of the compared models in the table, where it is not that of their stages."""
    control: ClassVar[str] = "baseline"
    """The stage that the result is judged against."""
    only: str | None = None
    """Train this stage alone, with those that it needs."""

    def __init__(self, settings: S) -> None:
        self.settings = settings

    def __getstate__(self) -> dict[str, Any]:
        """Private attributes stay with the driver, since they may hold hidden captions."""
        return {name: value for name, value in vars(self).items() if name[0] != "_" and name != "bottom_up"}

    @cached_property
    def bottom_up(self) -> BottomUp | None:
        return BottomUp.open(Path(path)) if (path := self.settings.backbone.features) else None

    @abstractmethod
    def stages(self) -> Sequence[Stage]:
        """In order. The last one gives the job's model."""

    def chosen_stages(self) -> Sequence[Stage]:
        stages = self.stages()
        if self.only is None:
            return stages
        needed = {self.only}
        for stage in reversed(stages):
            if stage.name in needed:
                needed |= {other.name for other in (*stage.after, *stage.pictured_with)}
        return [replace(stage, compared=stage.name == self.only) for stage in stages if stage.name in needed]

    def seed(self, stage: Stage) -> int:
        earlier = {other.name for own in self.stages() for other in (*own.after, *own.pictured_with)}
        shared = self.settings.pretraining_seed
        return shared if shared is not None and stage.name in earlier else self.settings.seed

    def features(self) -> FeatureRecipe:
        return FeatureRecipe(backbone=self.settings.backbone, precision=self.settings.precision)

    def check_networks(self) -> None:
        if not self.bottom_up:
            check_network(self.settings.backbone.name, self.settings.backbone.pretrained)
        for source in self.settings.captioner.vector_sources:
            if source.startswith(HUB):
                fetch_embeddings(source.removeprefix(HUB))

    def facts(self) -> tuple[dict[str, int], list[str]]:
        """What it made of the data: counts for the record, and lines for the user."""
        return {}, []

    def parts(self, data: PreparedData, supplies: Supplies) -> list[tuple["Recipe[Any]", Corpus]]:
        """Itself with its corpus, after any recipes that it is compared with."""
        lexicon = Lexicon.of(data, self.settings.captioner)
        train, val = supplies.features(data.captioned("train"), data.captioned("val"))
        return [(self, Corpus(train, val, lexicon, data.source_format))]

    def workshop(self, corpus: Corpus, device: torch.device) -> Workshop[S]:
        return Workshop(self.settings, corpus, device)

    def picture(self, workshop: Any, networks: Networks) -> Image.Image | None:
        return None

    def validate(self, workshop: Any, networks: Networks) -> dict[str, float]:
        """Quick scores during a stage, on one validation shard for each worker. All of them call this."""
        shards = workshop.corpus.val[: worker_count()]
        captions = caption_shards(Workshop.model(workshop, networks), shards, workshop.collate)
        return score_validation(captions, shards, workshop.corpus.is_scenes, java=False).values

    def samples(self, workshop: Any, item: Any) -> list[dict[str, str]]:
        """Rows for the user to read, from an item of a second stream."""
        return []

    def more_captions(self, workshop: Any, networks: Networks) -> dict[str, dict[str, str]]:
        """By a suffix to the stage's name. One that starts with `_` is compared as a model of its own."""
        return {}

    def scores(self, name: str, corpus: Any, run: RunFolder) -> Scores:
        """Of a compared model's stored captions."""
        captions = read_results(run.captions(name))
        return score_validation(captions, corpus.val, corpus.is_scenes, self.settings.java_metrics)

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
