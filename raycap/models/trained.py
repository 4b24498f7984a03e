"""A finished model, and the folder that holds it: `model.json` and `weights.safetensors`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from pydantic import ValidationError
from torch import Tensor, nn

from raycap.data.images import squash
from raycap.decoding.automata import Automaton
from raycap.decoding.ids import encode_captions
from raycap.decoding.sampling import sample
from raycap.decoding.search import beam_search
from raycap.decoding.settings import SearchSettings
from raycap.decoding.tables import Tables
from raycap.errors import InputError
from raycap.files import check_format, read_json, write_json, writing
from raycap.locations import Location
from raycap.models.attngan import Painter
from raycap.models.backbone import Backbone, to_pictures, to_pixels
from raycap.models.captioner import Captioner
from raycap.models.damsm import TextEncoder
from raycap.models.generator import Generator
from raycap.models.lstm import LSTMCaptioner
from raycap.models.precision import autocast
from raycap.models.settings import BackboneSettings, CaptionerSettings, DrawingSettings, TextEncoderSettings
from raycap.models.updown import UpDownCaptioner
from raycap.models.weights import load_weights, save_weights
from raycap.settings import Precision, Settings
from raycap.text.tokenizer import tokenize
from raycap.text.vocabulary import Vocabulary

FORMAT = 2
DESCRIPTION = "model.json"
WEIGHTS = "weights.safetensors"


class Blueprint(Settings):
    """All that it takes to build a model's networks again. A captioner alone has no drawing parts."""

    backbone: BackboneSettings
    captioner: CaptionerSettings
    search: SearchSettings
    precision: Precision
    text_encoder: TextEncoderSettings | None = None
    drawing: DrawingSettings | None = None
    channels: int | None = None
    """Of bottom-up features, which take the place of a backbone."""


def build_captioner(settings: CaptionerSettings, words: int, channels: int) -> Captioner:
    return (UpDownCaptioner if settings.kind == "updown" else LSTMCaptioner)(settings, words, channels)


def photo_features(backbone: Backbone, photos: Sequence[Image.Image], settings: BackboneSettings) -> Tensor:
    """What a captioner sees of photos, in the feature cache and at inference alike."""
    pixels = torch.from_numpy(np.stack([squash(photo, settings.size) for photo in photos]))
    return backbone(to_pictures(pixels.to(backbone.mean.device)), settings.size).grid(settings.grid)


@dataclass(frozen=True)
class TrainedModel:
    blueprint: Blueprint
    vocabulary: Vocabulary
    backbone: Backbone | None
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
            ids = beam_search(self.captioner, features, search).ids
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
        tokens = [tokenize(caption) for caption in captions]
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
            settings = self.blueprint.model_dump(mode="json")
            write_json(
                scratch / DESCRIPTION,
                {"format": FORMAT, "settings": settings, "words": self.vocabulary.words},
            )

    @classmethod
    def load(cls, folder: Location, device: torch.device | str = "cpu") -> "TrainedModel":
        """From a model folder, or the run that holds it. It needs no download, no cache and no Ray."""
        folder = folder / "model" if (folder / "model" / DESCRIPTION).is_file() else folder
        blueprint, vocabulary = read_description(folder)
        backbone = None if blueprint.channels else Backbone(blueprint.backbone.name, pretrained=False)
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

    def _networks(self) -> dict[str, nn.Module]:
        networks = {"backbone": self.backbone, "captioner": self.captioner, "painter": self.painter}
        return {name: network for name, network in networks.items() if network}


def read_description(folder: Location) -> tuple[Blueprint, Vocabulary]:
    path = folder / DESCRIPTION
    if not path.is_file():
        raise InputError(f"{folder}: has no {DESCRIPTION}; give the `model` folder of a run.")
    description = read_json(path)
    try:
        check_format(path, description["format"], FORMAT)
        blueprint, vocabulary = Blueprint(**description["settings"]), Vocabulary(description["words"])
    except (KeyError, TypeError, ValidationError):
        raise InputError(f"{path}: does not describe a raycap model; restore it from the run.") from None
    return blueprint, vocabulary
