"""What a worker builds once and all its stages share."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from raycap.data.prepared import PreparedData
from raycap.data.settings import SCENES
from raycap.data.shards import Shard, column
from raycap.errors import InputError
from raycap.files import fingerprint
from raycap.metrics.reward import Reward
from raycap.models.attngan import Damsm, Gan
from raycap.models.backbone import Backbone
from raycap.models.captioner import Captioner
from raycap.models.lstm import LSTMCaptioner
from raycap.models.precision import autocast
from raycap.models.settings import CaptionerSettings
from raycap.models.trained import Blueprint, TrainedModel
from raycap.objectives.captioning import CaptionObjective
from raycap.recipes.settings import JobSettings
from raycap.text.tokenizer import tokenize
from raycap.text.vectors import read_vectors
from raycap.text.vocabulary import SPECIAL_WORDS, Vocabulary
from raycap.training.features import Collator

S = TypeVar("S", bound=JobSettings)


@dataclass(frozen=True)
class Lexicon:
    """The words of the training captions, and their pre-trained vectors if there are any."""

    vocabulary: Vocabulary
    vectors: dict[str, NDArray[np.float32]]

    @classmethod
    def of(cls, data: PreparedData, settings: CaptionerSettings) -> "Lexicon":
        captions = (tokenize(text) for group in column(data.captioned("train"), "captions") for text in group)
        vocabulary = Vocabulary.from_captions(captions, settings.min_count)
        if len(vocabulary) == len(SPECIAL_WORDS):
            raise InputError(
                f"No word is in the captions {settings.min_count} times; lower --captioner.min-count."
            )
        return cls(vocabulary, read_vectors(Path(settings.vectors), vocabulary) if settings.vectors else {})

    @property
    def vectors_version(self) -> str:
        return fingerprint({word: vector.tobytes().hex() for word, vector in self.vectors.items()})


@dataclass(frozen=True)
class Corpus:
    """Feature shards, with the lexicon of their training part."""

    train: tuple[Shard, ...]
    val: tuple[Shard, ...]
    lexicon: Lexicon
    source_format: str

    @property
    def is_scenes(self) -> bool:
        return self.source_format == SCENES


class Networks(nn.Module):
    """The networks that learn. A stage has those that it or an earlier stage trains."""

    captioner: Captioner
    damsm: Damsm
    gan: Gan


class Workshop(Generic[S]):
    def __init__(self, settings: S, corpus: Corpus, device: torch.device) -> None:
        self.settings, self.corpus, self.device = settings, corpus, device
        self.vocabulary = corpus.lexicon.vocabulary
        self.backbone = Backbone(settings.backbone.name, settings.backbone.pretrained).to(device)
        self.collate = Collator(
            self.vocabulary,
            settings.search.max_words,
            self.backbone.channels,
            settings.captions_per_image,
            device,
        )

    def autocast(self) -> torch.autocast:
        return autocast(self.device, self.settings.precision)

    @cached_property
    def blueprint(self) -> Blueprint:
        values = {name: value for name, value in self.settings if name in Blueprint.model_fields}
        if vector := list(self.corpus.lexicon.vectors.values())[:1]:
            values["captioner"] = self.settings.captioner.model_copy(update={"embedding": len(vector[0])})
        return Blueprint(**values)

    @cached_property
    def reward(self) -> Reward:
        references = ([tokenize(text) for text in group] for group in column(self.corpus.train, "captions"))
        return Reward(self.settings.reward, self.vocabulary, references)

    def objective(self, captioner: Captioner, greedy_baseline: bool = False) -> CaptionObjective:
        settings = self.settings
        return CaptionObjective(captioner, self.reward, settings, settings.search.max_words, greedy_baseline)

    def build(self, name: str) -> nn.Module:
        """An untrained network of `Networks`."""
        blueprint, words, channels = self.blueprint, len(self.vocabulary), self.backbone.channels
        if name == "captioner":
            captioner = LSTMCaptioner(blueprint.captioner, words, channels)
            if self.corpus.lexicon.vectors:
                captioner.start_from_vectors(self.vocabulary, self.corpus.lexicon.vectors)
            return captioner
        assert blueprint.text_encoder and blueprint.drawing
        if name == "damsm":
            return Damsm(blueprint.text_encoder, words, channels)
        return Gan(blueprint.drawing, blueprint.text_encoder.width)

    def model(self, networks: Networks) -> TrainedModel:
        """The networks as a user gets them. They are shared, not copied."""
        return TrainedModel(self.blueprint, self.vocabulary, self.backbone, networks.captioner)
