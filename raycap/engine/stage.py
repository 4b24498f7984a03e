"""A job as plain data: stages, each with its sources of photos and the terms of its loss."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import pyarrow as pa
from PIL import Image
from torch import nn

from raycap.data.shards import Shard, Shards
from raycap.engine.loop import Loss, Step, Summand, SummedStep
from raycap.engine.model import Context, ModelSpec, Networks
from raycap.engine.settings import Schedule
from raycap.locations import Location
from raycap.metrics.captions import Scores
from raycap.models.captioner import Captioner
from raycap.models.trained import TrainedModel

if TYPE_CHECKING:
    from raycap.cluster.trainer import Worker


class RunningStage(NamedTuple):
    """What a source's `maker` is told of its stage."""

    context: Context
    captioner: Captioner
    worker: "Worker"
    steps: int
    first_step: int
    """Above 0 after a resume."""
    folder: Location
    """In the run, for the files that the maker keeps."""
    file_name: Callable[[Shard], str]
    """Names such a file for a shard, so that one made for another model or other data is never read."""


class BatchMaker(Protocol):
    """Makes a source's batches where that takes more than collating them."""

    def __next__(self) -> Any: ...

    def examples(self) -> list[dict[str, str]]:
        """The last batch, as rows of a table for the user."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


StartMaker = Callable[[RunningStage, Shards, Iterator[pa.Table]], AbstractContextManager[BatchMaker]]
"""Takes the stage, the source's shards and the stream of their rows."""


@dataclass(frozen=True)
class Source:
    name: str
    shards: Shards
    batch_size: int
    """Its photos in each batch of the stage."""
    columns: tuple[str, ...]
    maker: StartMaker | None = None


@dataclass(frozen=True)
class Term(ABC):
    """A part of a stage's loss. It weighs as much as its source has photos in a batch.

    Its fields are all that it knows. Their values and its `kind` go into the stage's identity.
    """

    kind: ClassVar[str]
    """Tells it from another term with equal values. By default the name of its class."""
    source: Source

    def __init_subclass__(cls) -> None:
        cls.kind = vars(cls).get("kind", cls.__name__)

    @property
    def sources(self) -> tuple[Source, ...]:
        return (self.source,)

    def without(self, source_name: str) -> "Term | None":
        return None if source_name == self.source.name else self

    @abstractmethod
    def bind(self, context: Context, networks: Networks) -> Callable[..., Loss] | Step:
        """The function from a batch of each of `sources` to the loss. It is called as the stage starts.

        Where networks take turns, as in a GAN, it is the stage's only term and gives the whole `Step`.
        """


class Review:
    """What a stage shows beside its captioner's scores. None of it may change a weight."""

    def picture(self, context: Context, networks: Networks) -> Image.Image | None:
        return None

    def scores(self, context: Context, networks: Networks, model: TrainedModel) -> Scores:
        return Scores({}, [])

    def variants(
        self, context: Context, networks: Networks, model: TrainedModel, shards: Shards
    ) -> dict[str, dict[str, str]]:
        """Other ways to caption with it, by a suffix to its name. Each is compared as a model of its own."""
        return {}


@dataclass(frozen=True)
class NewCaptioner:
    def __call__(self, context: Context) -> Captioner:
        return context.model.new_captioner(context.device)


@dataclass(frozen=True)
class Stage:
    name: str
    model: ModelSpec
    schedule: Schedule
    terms: Sequence[Term]
    """With none, the stage is its start as it is."""
    trains: Mapping[str, Callable[[Context], nn.Module]] = field(
        default_factory=lambda: {"captioner": NewCaptioner()}
    )
    """What builds each network that it trains. The others are frozen."""
    after: tuple["Stage", ...] = ()
    """Stages whose networks it starts from."""
    judged_with: tuple["Stage", ...] = ()
    """Stages whose networks it needs for its pictures and scores alone."""
    compared: bool = False
    """Whether it gets scores, a column in the table and a model folder."""
    keeps_best: bool = False
    """Whether it ends with the weights that were best on validation, and not with the last."""
    review: Review = field(default_factory=Review)
    may_be_stopped: bool = False
    """Whether a sweep reads its scores on the way. It then has them, even if they are slow to get."""

    @property
    def sources(self) -> tuple[Source, ...]:
        by_name = {source.name: source for term in self.terms for source in term.sources}
        return tuple(by_name.values())

    def without(self, *source_names: str, name: str, **changes: Any) -> "Stage":
        """Its control: the same start, updates and batches, less some sources and their terms."""
        terms = list(self.terms)
        for source_name in source_names:
            remaining = [term.without(source_name) for term in terms]
            terms = [term for term in remaining if term]
        return replace(self, name=name, terms=terms, **changes)


def needed_for(name: str, stages: Sequence[Stage]) -> list[Stage]:
    """One stage, with those that it needs. It alone is compared."""
    needed = {name}
    for stage in reversed(stages):
        if stage.name in needed:
            needed |= {earlier.name for earlier in stage.after + stage.judged_with}
    return [replace(stage, compared=stage.name == name) for stage in stages if stage.name in needed]


def make_step(stage: Stage, context: Context, networks: Networks) -> Step:
    """It takes a batch from each of the stage's sources."""
    summands = []
    for term in stage.terms:
        bound = term.bind(context, networks)
        if isinstance(bound, Step):
            return bound
        batch_indices = [stage.sources.index(source) for source in term.sources]
        summands.append(Summand(bound, batch_indices, weight=term.source.batch_size))

    (trained,) = stage.trains
    network = getattr(networks, trained)
    micro_batch_size = sys.maxsize
    if isinstance(network, Captioner):
        micro_batch_size = network.training_batch_limit(stage.model.captions_per_photo, context.max_tokens)
    learner = stage.model.learner(network, stage.schedule)
    return SummedStep(summands, learner, context.autocast, micro_batch_size)
