"""What a worker builds once for a corpus, and all its stages share."""

from functools import cached_property
from typing import Any

import torch
from torch import nn

from raycap.data.shards import column
from raycap.engine.stage import Corpus, Start
from raycap.locations import location
from raycap.metrics.reward import Reward
from raycap.models.attngan import Damsm, Gan, Painter
from raycap.models.backbone import Backbone, Observer
from raycap.models.base import channels_of, codec_of
from raycap.models.captioner import Captioner
from raycap.models.encoders import ImageEncoder, build_encoder
from raycap.models.precision import autocast
from raycap.models.predictor import LabelPredictor
from raycap.models.pretrained import PretrainedCaptioner
from raycap.models.trained import WEIGHTS, ModelConfig, TrainedModel, new_captioner
from raycap.models.weights import read_tensors
from raycap.objectives.captioning import CaptionObjective
from raycap.text.codec import Codec
from raycap.text.tokenizer import tokenize
from raycap.training.features import Collator

_COPIED = ("backbone", "captioner", "search", "precision", "text_encoder", "drawing", "names_once")


class Networks(nn.Module):
    """The networks that learn. A stage has those that it or an earlier stage trains."""

    captioner: Captioner
    damsm: Damsm
    gan: Gan
    predictor: LabelPredictor


class Context:
    def __init__(self, settings: Any, corpus: Corpus, device: torch.device) -> None:
        """`settings` are the job's. A term reads those that it names in `decided_by`."""
        self.settings, self.corpus, self.device = settings, corpus, device
        base = settings.pretrained
        self.codec: Codec = corpus.words.vocabulary if corpus.words else codec_of(base)
        self.channels: int = channels_of(base) if base else corpus.channels or self.backbone.channels
        self.collate = Collator(
            self.codec, settings.search.max_words, self.channels, settings.captions_per_image, device
        )

    @cached_property
    def backbone(self) -> ImageEncoder:
        return build_encoder(self.settings.backbone, None, self.device, self.settings.precision)

    @cached_property
    def observer(self) -> Observer:
        judging, pretrained = self.settings.judging, self.settings.backbone.pretrained
        assert isinstance(self.backbone, Backbone)
        return Observer.around(self.backbone, judging.classifier, judging.size, pretrained).to(self.device)

    def autocast(self) -> torch.autocast:
        return autocast(self.device, self.settings.precision)

    @cached_property
    def config(self) -> ModelConfig:
        values = {name: value for name, value in self.settings if name in _COPIED}
        if self.corpus.words and self.corpus.words.vectors:
            values["captioner"] = values["captioner"].model_copy(
                update={"embedding": self.corpus.words.width}
            )
        values["names"] = dict(self.corpus.earlier_names)
        if labels := self.corpus.labels:
            values["names"] |= {label: labels.forms[label] for label in sorted(labels.new)}
        return ModelConfig(**values, channels=self.corpus.channels, base=self.settings.pretrained)

    @cached_property
    def reward(self) -> Reward:
        groups = column(self.corpus.captioned, "captions")
        return Reward(self.settings.reward, self.codec, (list(map(tokenize, group)) for group in groups))

    def objective(self, captioner: Captioner, greedy_baseline: bool = False) -> CaptionObjective:
        settings = self.settings
        return CaptionObjective(captioner, self.reward, settings, settings.search.max_words, greedy_baseline)

    def build(self, name: str, start: Start | None = None) -> nn.Module:
        """A network of `Networks`: untrained, or the captioner of `start`."""
        config, words = self.config, len(self.codec)
        if name == "captioner":
            return self._captioner(start)
        if name == "predictor":
            assert self.corpus.labels
            return LabelPredictor(self.channels, len(self.corpus.labels.forms))
        assert config.text_encoder and config.drawing
        if name == "damsm":
            return Damsm(config.text_encoder, words, self.channels)
        return Gan(config.drawing, config.text_encoder.width)

    def model(self, networks: Networks) -> TrainedModel:
        """The networks as a user gets them. They are shared, not copied."""
        captioner = networks.captioner
        if isinstance(captioner, PretrainedCaptioner):
            return TrainedModel(self.config, self.codec, captioner.base, captioner)
        backbone = None if self.corpus.channels else self.backbone
        if hasattr(networks, "gan"):
            painter = Painter(networks.damsm.text, networks.gan.average)
            return TrainedModel(self.config, self.codec, backbone, captioner, painter)
        config = self.config.model_copy(update={"text_encoder": None, "drawing": None})
        return TrainedModel(config, self.codec, backbone, captioner)

    def _captioner(self, start: Start | None) -> Captioner:
        captioner, table = (
            new_captioner(self.config, len(self.codec), self.channels, self.device),
            self.corpus.words,
        )
        if table and table.vectors:
            captioner.start_from_vectors(table.vocabulary, table.vectors)
        if start:
            weights = read_tensors(location(start.folder) / WEIGHTS, "captioner")
            if table:  # words that came later keep their vectors
                known = weights["embedding.weight"]
                weights["embedding.weight"] = torch.cat([known, captioner.embedding.weight[len(known) :]])
            captioner.load_state_dict(weights)
        return captioner
