"""A finished model, and the folder that holds it: `model.json` and `weights.safetensors`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from pydantic import Field, ValidationError
from torch import Tensor, nn

from raycap.decoding.automata import Automaton
from raycap.decoding.ids import encode_captions
from raycap.decoding.once import naming_once
from raycap.decoding.protocol import Decoder
from raycap.decoding.sampling import fixed_samples, sample
from raycap.decoding.search import beam_search
from raycap.decoding.settings import SearchSettings
from raycap.decoding.tables import Tables
from raycap.errors import InputError
from raycap.files import check_format, read_json, write_json, writing
from raycap.locations import Location
from raycap.metrics.agreement import agreement
from raycap.models.attngan import Painter
from raycap.models.backbone import to_pixels
from raycap.models.base import LoadedBase
from raycap.models.captioner import Captioner
from raycap.models.damsm import TextEncoder
from raycap.models.encoders import ImageEncoder, build_encoder, photo_features
from raycap.models.generator import Generator
from raycap.models.lstm import LSTMCaptioner
from raycap.models.precision import autocast
from raycap.models.pretrained import PretrainedCaptioner
from raycap.models.settings import (
    BASE_SEARCH,
    BackboneSettings,
    Base,
    CaptionerSettings,
    DrawingSettings,
    TextEncoderSettings,
)
from raycap.models.updown import UpDownCaptioner
from raycap.models.weights import load_weights, save_weights
from raycap.settings import Precision, Settings
from raycap.text.codec import Codec
from raycap.text.vocabulary import Vocabulary

FORMAT = 3
DESCRIPTION = "model.json"
WEIGHTS = "weights.safetensors"
_ALTERNATIVES = 12


class ModelConfig(Settings):
    """All that it takes to build a model's networks again. A captioner alone has no drawing parts."""

    backbone: BackboneSettings = BackboneSettings()
    captioner: CaptionerSettings = CaptionerSettings()
    search: SearchSettings
    precision: Precision
    text_encoder: TextEncoderSettings | None = None
    drawing: DrawingSettings | None = None
    channels: int | None = None
    """Of bottom-up features, which take the place of a backbone."""
    base: Base | None = None
    """A pretrained model, which takes the place of the backbone and the captioner."""
    names: dict[str, tuple[str, ...]] = Field(default={})
    """The labels that it was taught, each with the phrases that name it."""
    names_once: bool = False

    def stored(self) -> tuple[int, dict[str, Any]]:
        """With the oldest format that can hold it."""
        if self.base:
            return FORMAT, self.model_dump(mode="json", exclude={"backbone", "captioner"})
        if self.names or self.backbone.revision:
            return FORMAT, self.model_dump(mode="json")
        later: dict[str, Any] = {"base": True, "names": True, "names_once": True, "backbone": {"revision"}}
        return 2, self.model_dump(mode="json", exclude=later)


Blueprint = ModelConfig  # its name in 0.2.0


def build_captioner(settings: CaptionerSettings, words: int, channels: int) -> Captioner:
    return (UpDownCaptioner if settings.kind == "updown" else LSTMCaptioner)(settings, words, channels)


def new_captioner(config: ModelConfig, words: int, channels: int, device: torch.device) -> Captioner:
    """Untrained, or a base with an adapter that changes nothing yet."""
    if config.base:
        return PretrainedCaptioner(LoadedBase(config.base, device, config.precision))
    return build_captioner(config.captioner, words, channels)


@dataclass(frozen=True)
class TrainedModel:
    blueprint: ModelConfig
    vocabulary: Codec
    backbone: ImageEncoder | None
    captioner: Captioner
    painter: Painter | None = None

    @property
    def device(self) -> torch.device:
        return self.captioner.embedding.weight.device

    def autocast(self) -> torch.autocast:
        return autocast(self.device, self.blueprint.precision)

    @torch.no_grad()
    def caption(
        self, photos: Sequence[Image.Image], search: SearchSettings | None = None, sampled: bool = False
    ) -> list[str]:
        """Caption RGB photos by beam search, or else with one sample from the model's distribution."""
        return self.caption_features(self.features(photos), search, sampled)

    @torch.no_grad()
    def caption_features(
        self, features: Tensor, search: SearchSettings | None = None, sampled: bool = False
    ) -> list[str]:
        search = search or self.blueprint.search
        if sampled:
            ids = sample(self.captioner, features, 1, search.max_words).ids[:, 0]
        else:
            ids = beam_search(self._decoder(), features, search).ids
        return [self.vocabulary.text(row) for row in ids.tolist()]

    @torch.no_grad()
    def complete(
        self,
        photos: Sequence[Image.Image],
        automata: Sequence[Automaton],
        search: SearchSettings | None = None,
    ) -> list[str | None]:
        """For each photo the best caption that its automaton accepts, or None where it accepts none."""
        return self.complete_features(self.features(photos), automata, search)

    def complete_features(
        self, features: Tensor, automata: Sequence[Automaton], search: SearchSettings | None = None
    ) -> list[str | None]:
        if len(features) != len(automata):
            raise ValueError(
                f"Got {len(features)} photos and {len(automata)} automata; give one for each photo."
            )
        tables = Tables.of(automata, self.vocabulary, self.device)
        found = beam_search(self.captioner, features, search or self.blueprint.search, tables)
        rows = zip(found.ids.tolist(), found.exists.tolist(), strict=True)
        return [self.vocabulary.text(ids) if exists else None for ids, exists in rows]

    def alternatives(self, features: Tensor) -> list[list[str]]:
        """For each photo, samples of what else the model might say. They are the same at every call."""
        ids = fixed_samples(self.captioner, features, _ALTERNATIVES, self.blueprint.search.max_words)
        return [list(map(self.vocabulary.text, rows)) for rows in ids.tolist()]

    def confidence(self, features: Tensor, captions: Sequence[str]) -> list[float]:
        """From 0 to 1 for each photo's caption."""
        return list(map(agreement, captions, self.alternatives(features)))

    @torch.no_grad()
    def features(self, photos: Sequence[Image.Image]) -> Tensor:
        if self.backbone is None:
            raise InputError(
                "This model learnt from bottom-up features; give the photos' own with --features."
            )
        with self.autocast():
            features = photo_features(self.backbone, photos, self.blueprint.backbone)
        return features.half().float()  # rounded as the cache is

    def encode(self, captions: Sequence[str]) -> Tensor:
        tokens = [self.vocabulary.split(caption) for caption in captions]
        return encode_captions(tokens, self.vocabulary, self.blueprint.search.max_words).to(self.device)

    @torch.no_grad()
    def draw(self, captions: Sequence[str], seeds: Sequence[str]) -> Tensor:
        """(captions, side, side, 3) bytes."""
        if self.painter is None:
            raise InputError("This model is a captioner alone; `raycap turbo` trains one that draws.")
        with self.autocast():
            return to_pixels(self.painter(self.encode(captions), seeds))

    def save(self, folder: Location) -> None:
        with writing(folder) as scratch:
            save_weights(scratch / WEIGHTS, self._networks())
            version, settings = self.blueprint.stored()
            words = self.vocabulary.words if isinstance(self.vocabulary, Vocabulary) else ()
            write_json(scratch / DESCRIPTION, {"format": version, "settings": settings, "words": words})

    @classmethod
    def of_base(cls, base: Base, device: torch.device | str = "cpu") -> "TrainedModel":
        """A pretrained model as it is published."""
        return cls._on_base(
            ModelConfig(search=BASE_SEARCH, precision="auto", base=base), torch.device(device)
        )

    @classmethod
    def _on_base(cls, config: ModelConfig, device: torch.device) -> "TrainedModel":
        assert config.base
        captioner = PretrainedCaptioner(LoadedBase(config.base, device, config.precision))
        return cls(config, captioner.codec, captioner.base, captioner.eval())

    @classmethod
    def load(cls, folder: Location, device: torch.device | str = "cpu") -> "TrainedModel":
        """From a model folder, or the run that holds it. It needs no Ray, and downloads only its base."""
        folder, device = model_folder(folder), torch.device(device)
        blueprint, vocabulary = read_description(folder)
        if blueprint.base:
            model = cls._on_base(blueprint, device)
            load_weights(folder / WEIGHTS, model._networks())
            return model
        backbone = None
        if not blueprint.channels:
            unfilled = blueprint.backbone.model_copy(update={"pretrained": False})
            backbone = build_encoder(unfilled, None, device, blueprint.precision)
        painter = None
        if blueprint.text_encoder and blueprint.drawing:
            text_encoder = TextEncoder(blueprint.text_encoder, len(vocabulary))
            painter = Painter(text_encoder, Generator(blueprint.drawing, blueprint.text_encoder.width))
        captioner = build_captioner(
            blueprint.captioner, len(vocabulary), backbone.channels if backbone else blueprint.channels or 0
        )
        model = cls(blueprint, vocabulary, backbone, captioner, painter)
        load_weights(folder / WEIGHTS, model._networks())
        for network in model._networks().values():
            network.to(device).eval()
        return model

    def _decoder(self) -> Decoder:
        can_say_them = not self.captioner.spoken  # they come last in the vocabulary
        names = self.blueprint.names.values() if self.blueprint.names_once and can_say_them else ()
        return naming_once(self.captioner, self.vocabulary, names, self.device)

    def _networks(self) -> dict[str, nn.Module]:
        """A network from the hub is named, and not stored."""
        networks = {"backbone": self.backbone, "captioner": self.captioner, "painter": self.painter}
        return {name: network for name, network in networks.items() if isinstance(network, nn.Module)}


def model_folder(folder: Location) -> Location:
    return folder / "model" if (folder / "model" / DESCRIPTION).is_file() else folder


def read_description(folder: Location) -> tuple[ModelConfig, Vocabulary]:
    path = folder / DESCRIPTION
    if not path.is_file():
        raise InputError(f"{folder}: has no {DESCRIPTION}; give the `model` folder of a run.")
    description = read_json(path)
    try:
        check_format(path, description["format"], FORMAT)
        blueprint, vocabulary = ModelConfig(**description["settings"]), Vocabulary(description["words"])
    except (KeyError, TypeError, ValidationError):
        raise InputError(f"{path}: does not describe a raycap model; restore it from the run.") from None
    return blueprint, vocabulary
