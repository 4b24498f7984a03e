"""What a worker builds once and all its stages share."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, TypeVar

import torch
from torch import nn

from raycap.data.settings import SCENES
from raycap.data.shards import Shard, column
from raycap.metrics.reward import Reward
from raycap.models.attngan import Damsm, Gan
from raycap.models.backbone import Backbone
from raycap.models.captioner import Captioner
from raycap.models.precision import autocast
from raycap.models.predictor import LabelPredictor
from raycap.models.trained import Blueprint, TrainedModel, build_captioner
from raycap.objectives.captioning import CaptionObjective
from raycap.recipes.lexicon import Lexicon
from raycap.recipes.settings import JobSettings
from raycap.text.tokenizer import tokenize
from raycap.training.features import Collator

S = TypeVar("S", bound=JobSettings)


@dataclass(frozen=True)
class Corpus:
    """Feature shards, with the lexicon of their training part."""

    train: tuple[Shard, ...]
    val: tuple[Shard, ...]
    lexicon: Lexicon
    source_format: str
    channels: int | None = field(default=None, kw_only=True)
    """Of bottom-up features, which take the place of a backbone."""

    @property
    def is_scenes(self) -> bool:
        return self.source_format == SCENES


class Networks(nn.Module):
    """The networks that learn. A stage has those that it or an earlier stage trains."""

    captioner: Captioner
    damsm: Damsm
    gan: Gan
    predictor: LabelPredictor


class Workshop(Generic[S]):
    def __init__(self, settings: S, corpus: Corpus, device: torch.device) -> None:
        self.settings, self.corpus, self.device = settings, corpus, device
        self.vocabulary = corpus.lexicon.vocabulary
        self.channels = corpus.channels or self.backbone.channels
        self.collate = Collator(
            self.vocabulary,
            settings.search.max_words,
            self.channels,
            settings.captions_per_image,
            device,
        )

    @cached_property
    def backbone(self) -> Backbone:
        return Backbone(self.settings.backbone.name, self.settings.backbone.pretrained).to(self.device)

    def autocast(self) -> torch.autocast:
        return autocast(self.device, self.settings.precision)

    @cached_property
    def blueprint(self) -> Blueprint:
        values = {name: value for name, value in self.settings if name in Blueprint.model_fields}
        if getattr(self.settings, "draws", None) == "features":
            values |= {"text_encoder": None, "drawing": None}
        if vector := list(self.corpus.lexicon.vectors.values())[:1]:
            values["captioner"] = self.settings.captioner.model_copy(update={"embedding": len(vector[0])})
        return Blueprint(**values, channels=self.corpus.channels)

    @cached_property
    def reward(self) -> Reward:
        references = ([tokenize(text) for text in group] for group in column(self.corpus.train, "captions"))
        return Reward(self.settings.reward, self.vocabulary, references)

    def objective(self, captioner: Captioner, greedy_baseline: bool = False) -> CaptionObjective:
        settings = self.settings
        return CaptionObjective(captioner, self.reward, settings, settings.search.max_words, greedy_baseline)

    def build(self, name: str) -> nn.Module:
        """An untrained network of `Networks`."""
        blueprint, words, channels = self.blueprint, len(self.vocabulary), self.channels
        if name == "captioner":
            captioner = build_captioner(blueprint.captioner, words, channels)
            if self.corpus.lexicon.vectors:
                captioner.start_from_vectors(self.vocabulary, self.corpus.lexicon.vectors)
            return captioner
        assert blueprint.text_encoder and blueprint.drawing
        if name == "damsm":
            return Damsm(blueprint.text_encoder, words, channels)
        return Gan(blueprint.drawing, blueprint.text_encoder.width)

    def model(self, networks: Networks) -> TrainedModel:
        """The networks as a user gets them. They are shared, not copied."""
        backbone = None if self.corpus.channels else self.backbone
        return TrainedModel(self.blueprint, self.vocabulary, backbone, networks.captioner)
