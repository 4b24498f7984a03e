"""All that the engine knows of a model: how to build its captioner, and how to make batches for it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import pyarrow as pa
import torch
from torch import Tensor, nn

from raycap.decoding.protocol import encode_captions
from raycap.engine.loop import Learner
from raycap.engine.settings import DecayedSchedule, Schedule
from raycap.metrics.ngrams import Tokens
from raycap.models.captioner import Captioner, Features
from raycap.models.folder import ModelConfig, StoredModel
from raycap.models.generation import EncodedPhoto
from raycap.models.precision import autocast
from raycap.models.trained import TrainedModel
from raycap.text.tokenizer import tokenize
from raycap.text.vocabulary import Tokenizer


@dataclass(frozen=True)
class Batch:
    """Each field has an entry for each photo."""

    ids: Sequence[str]
    features: Any
    """What the captioner takes, in the `Features` type of its kind."""
    captions: Tensor
    """(photos, captions, length): the ids of some references, drawn at random."""
    references: Sequence[Sequence[Tokens]]
    """All of each photo's captions, as the metrics tokenize them."""
    labels: Sequence[Sequence[str]]

    @property
    def photos(self) -> int:
        return len(self.ids)

    def parts(self, size: int) -> list[Self]:
        return [self._slice(slice(start, start + size)) for start in range(0, self.photos, size)]

    def _slice(self, photos: slice) -> Self:
        return replace(self, **{field.name: getattr(self, field.name)[photos] for field in fields(self)})


class Networks(nn.Module):
    """The networks that a stage or an earlier one trains, by name."""

    captioner: Captioner
    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


@dataclass(frozen=True, eq=False)
class ModelSpec(ABC):
    """The model of a stage, without its weights. The driver makes it, and workers build from it."""

    columns: ClassVar[tuple[str, ...]] = ("id", "captions", "labels", "features")
    """Those that `collate` reads from the rows."""
    is_quick_to_validate: ClassVar[bool] = True
    """If not, a stage is scored on its way only where that chooses its weights, or for a sweep."""

    config: ModelConfig
    captions_per_photo: int
    """How many of a photo's references a batch has."""
    start: StoredModel | None
    """The model whose captioner it begins with."""

    @property
    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @abstractmethod
    def new_captioner(self, device: torch.device) -> Captioner:
        """Untrained, or with the weights of `start`."""

    @abstractmethod
    def features(self, rows: pa.Table, device: torch.device) -> Features:
        """The captioner's input for these rows."""

    @abstractmethod
    def encoded_photos(self, rows: pa.Table, device: torch.device) -> list[EncodedPhoto]:
        """The rows as a trained model takes them for captioning."""

    @abstractmethod
    def trained_model(self, networks: Networks, device: torch.device) -> TrainedModel:
        """The networks as a user gets them. They are shared, not copied."""

    @abstractmethod
    def identity(self) -> list[object]:
        """All of it that decides a stage's batches."""

    def captioner_identity(self) -> list[object]:
        """What also decides a stage that trains the captioner."""
        return [self.start and self.start.version]

    def captioning_identity(self) -> list[object]:
        """All of it that decides its captions, beside the trained weights."""
        return [self.config]

    def learner(self, network: nn.Module, schedule: Schedule) -> Learner:
        assert isinstance(schedule, DecayedSchedule)
        return Learner.with_cosine_decay(network, schedule)

    def collate(self, rows: pa.Table, device: torch.device) -> Batch:
        references = rows["captions"].to_pylist()
        drawn = [caption for captions in references for caption in self._draw_captions(captions or [""])]
        ids = encode_captions(list(map(self.tokenizer.split, drawn)), self.tokenizer)
        return Batch(
            ids=rows["id"].to_pylist(),
            features=self.features(rows, device),
            captions=ids.unflatten(0, (len(rows), self.captions_per_photo)).to(device),
            references=[list(map(tokenize, captions)) for captions in references],
            labels=rows["labels"].to_pylist(),
        )

    def _draw_captions(self, captions: Sequence[str]) -> list[str]:
        """A photo with too few repeats them, so that every photo weighs the same."""
        order = torch.randperm(len(captions), device="cpu").tolist()
        return [captions[order[index % len(captions)]] for index in range(self.captions_per_photo)]


@dataclass(frozen=True)
class Context:
    """A stage's model on one worker's device."""

    model: ModelSpec
    device: torch.device

    @property
    def tokenizer(self) -> Tokenizer:
        return self.model.tokenizer

    @property
    def max_tokens(self) -> int:
        """Of a caption that the model writes, without its END."""
        return self.model.config.search.max_words

    def autocast(self) -> torch.autocast:
        return autocast(self.device, self.model.config.precision)

    def collate(self, rows: pa.Table) -> Batch:
        return self.model.collate(rows, self.device)
