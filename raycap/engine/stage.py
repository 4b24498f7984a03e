"""A job as plain data: stages, each with its sources of photos and the terms of its loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import pyarrow as pa
from PIL import Image

from raycap.data.shards import Shard
from raycap.decoding.labels import LabelConstraints
from raycap.evaluation.validation import MERIT, Validation
from raycap.metrics.captions import Scores
from raycap.models.settings import BackboneSettings
from raycap.models.word_table import WordTable
from raycap.training.loop import Loss, Step
from raycap.training.settings import Schedule

if TYPE_CHECKING:
    from raycap.engine.context import Context, Networks
    from raycap.engine.stage_run import StageRun


class Embedded(NamedTuple):
    """Photos as an image-text model sees them."""

    model: BackboneSettings
    shards: tuple[Shard, ...]


@dataclass(frozen=True, eq=False)
class Corpus:
    """Shards with features, by the kind of photo. No training shard holds a hidden caption."""

    captioned: tuple[Shard, ...]
    validation: Validation
    words: WordTable | None
    """None where a pretrained base brings its own pieces."""
    labelled: tuple[Shard, ...] = ()
    unlabelled: tuple[Shard, ...] = ()
    labels: LabelConstraints | None = None
    unmentioned: tuple[str, ...] = ()
    """The new labels that captioned photos can be taken to lack."""
    earlier_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The labels that the starting model was taught, with their forms."""
    channels: int | None = None
    """Of bottom-up features, which take the place of a backbone."""
    embedded: Embedded | None = None
    """The unlabelled photos again, where such a model closes the loop."""
    drawn_captions: tuple[Shard, ...] = ()
    """Captions of the captioned photos with their embeddings, where they pick among the model's samples."""


class BatchMaker(Protocol):
    """Makes a source's batches where that takes more than collating its rows."""

    def __next__(self) -> Any: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def examples(self, batch: Any) -> list[dict[str, str]]:
        """Rows for the user to read."""


@dataclass(frozen=True)
class Source:
    name: str
    shards: tuple[Shard, ...]
    batch_size: int
    """Its photos in each batch of the stage."""
    columns: tuple[str, ...] = ("captions", "features")
    maker: Callable[["StageRun", Iterator[pa.Table]], AbstractContextManager[BatchMaker]] | None = None


@dataclass(frozen=True)
class Term(ABC):
    """A part of a stage's loss. It weighs as much as its source has photos in a batch."""

    source: Source
    decided_by: ClassVar[tuple[str, ...]] = ()
    """The settings and groups that its value depends on."""

    @property
    def sources(self) -> tuple[Source, ...]:
        return (self.source,)

    def inputs(self, corpus: Corpus) -> list[object]:
        """Whatever else it depends on, as JSON."""
        return []

    def without(self, source: str) -> "Term | None":
        return None if source == self.source.name else self

    @abstractmethod
    def bind(self, context: "Context", networks: "Networks") -> Callable[..., Loss] | Step:
        """The function from a batch of each of `sources` to the loss. Called as the stage starts."""


class AlternatingTerm(Term):
    """A GAN's players take turns, so this is its stage's only term, and `bind` gives the whole step."""


class Start(NamedTuple):
    """A model folder whose captioner a stage begins with."""

    folder: str
    version: str


@dataclass(frozen=True)
class Stage:
    name: str
    corpus: Corpus
    schedule: Schedule
    terms: Sequence[Term]
    """With none, the stage is its start as it is."""
    trains: tuple[str, ...] = ("captioner",)
    """Attributes of `Networks`. They make up its checkpoint, and the others are frozen."""
    after: tuple["Stage", ...] = ()
    """Stages whose networks it starts from."""
    start: Start | None = None
    judged_with: tuple["Stage", ...] = ()
    """Stages whose networks it needs for its pictures and scores alone."""
    compared: bool = False
    """Whether it gets scores, a column in the table and a model folder."""
    keeps_best: bool = False
    """Whether it ends with the weights that were best on validation, and not with the last."""
    merit: str = MERIT
    """The validation score that decides which those are."""
    picture: Callable[["Context", "Networks"], Image.Image] | None = None
    more_scores: Callable[["Context", "Networks"], Scores] | None = None
    variants: Callable[["Context", "Networks", Sequence[Shard]], Mapping[str, dict[str, str]]] | None = None
    """Other ways to caption with it, by a suffix to its name. Each is compared as a model of its own."""
    sources: tuple[Source, ...] = field(init=False)

    def __post_init__(self) -> None:
        named = {source.name: source for term in self.terms for source in term.sources}
        object.__setattr__(self, "sources", tuple(named.values()))

    def without(self, *sources: str, name: str, **changes: Any) -> "Stage":
        """Its control: the same start, updates and batches, less some sources and their terms."""
        terms = list(self.terms)
        for source in sources:
            terms = [rest for term in terms if (rest := term.without(source))]
        return replace(self, name=name, terms=terms, **changes)


def needed_for(name: str, stages: Sequence[Stage]) -> list[Stage]:
    """One stage, with those that it needs. It alone is compared."""
    needed = {name}
    for stage in reversed(stages):
        if stage.name in needed:
            needed |= {other.name for other in (*stage.after, *stage.judged_with)}
    return [replace(stage, compared=stage.name == name) for stage in stages if stage.name in needed]
