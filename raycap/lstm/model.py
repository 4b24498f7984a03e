"""A trained small captioner, perhaps with the drawing model that a turbo job trained beside it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from raycap.decoding.caption_constraints import UNCONSTRAINED, Constraints
from raycap.decoding.protocol import Decoder, encode_captions
from raycap.decoding.sampling import sample
from raycap.decoding.search import beam_search
from raycap.decoding.settings import SearchSettings
from raycap.errors import InputError
from raycap.locations import Location
from raycap.lstm.attention_maps import attention_picture
from raycap.lstm.backbone import Backbone, to_pixels
from raycap.lstm.captionbot import LSTMCaptioner
from raycap.lstm.captioner import NamesOnce, WordCaptioner
from raycap.lstm.config import LstmConfig
from raycap.lstm.encoders import Encoder, load_encoder, photo_features
from raycap.lstm.painter import Generator, Painter, TextEncoder
from raycap.lstm.settings import CaptionerSettings, is_image_text_model
from raycap.lstm.updown import UpDownCaptioner
from raycap.lstm.vocabulary import Vocabulary
from raycap.models.generation import EncodedPhoto, Generated, GenerationConfig
from raycap.models.hub import description_folder, quietly
from raycap.models.precision import autocast
from raycap.models.trained import TrainedModel
from raycap.models.weights import load_weights
from raycap.text.tokenizer import tokenize


def build_captioner(settings: CaptionerSettings, vocabulary: Vocabulary, channels: int) -> WordCaptioner:
    captioner_class = UpDownCaptioner if settings.kind == "updown" else LSTMCaptioner
    return captioner_class(settings, vocabulary, channels)


def stores_its_backbone(config: LstmConfig) -> bool:
    """A timm network goes into the model's weights file. SigLIP or CLIP is only named."""
    return config.takes_photos and not is_image_text_model(config.backbone.name)


@dataclass(frozen=True, eq=False)
class LstmModel(TrainedModel):
    config: LstmConfig
    captioner: WordCaptioner
    backbone: Backbone | None = None
    """Where it is stored with the model."""
    painter: Painter | None = None

    @classmethod
    def from_weights(cls, config: LstmConfig, weights: Location, device: torch.device) -> "LstmModel":
        vocabulary = Vocabulary(config.words)
        backbone = Backbone(config.backbone.name, pretrained=False) if stores_its_backbone(config) else None
        channels = backbone.channels if backbone else config.channels or _embedding_width(config)

        painter = None
        if config.text_encoder and config.drawing:
            text_encoder = TextEncoder(config.text_encoder, len(vocabulary))
            painter = Painter(text_encoder, Generator(config.drawing, config.text_encoder.width))

        model = cls(config, build_captioner(config.captioner, vocabulary, channels), backbone, painter)
        load_weights(weights, model.stored_networks())
        for network in model.stored_networks().values():
            network.to(device).eval()
        return model

    def stored_networks(self) -> dict[str, nn.Module]:
        networks = {"backbone": self.backbone, "captioner": self.captioner, "painter": self.painter}
        return {name: network for name, network in networks.items() if network is not None}

    # Captioning

    def encode_images(self, pictures: Sequence[Image.Image]) -> Sequence[Tensor]:
        features = photo_features(self._encoder, self.config.backbone, self.config.precision, pictures)
        return features.half().float().unbind()

    def encode(self, pictures: Sequence[Image.Image], with_embeddings: bool = False) -> list[EncodedPhoto]:
        return [
            EncodedPhoto(regions, embedding=regions.mean(dim=0)) for regions in self.encode_images(pictures)
        ]

    def collate(self, photos: Sequence[EncodedPhoto], constraints: Constraints) -> Tensor:
        return pad_sequence([photo.features for photo in photos], batch_first=True).to(self.captioner.device)

    @torch.no_grad()
    def generate(
        self, photos: Sequence[EncodedPhoto], generation: GenerationConfig, prefill: Callable[[], Decoder]
    ) -> list[Generated | None]:
        search = generation.search
        features = self.collate(photos, generation.constraints)
        constraints = [generation.constraints.requiring(photo.tags) for photo in photos]
        free = [row for row in range(len(photos)) if constraints[row] == UNCONSTRAINED]
        bound = [row for row in range(len(photos)) if constraints[row] != UNCONSTRAINED]

        texts: dict[int, str] = {}
        if free:
            texts.update(
                zip(free, self.caption_features(features[free], search, generation.do_sample), strict=True)
            )
        if bound:
            decoder = self.captioner.prefill(features[bound])
            found = self.captioner.constrained_search(decoder, [constraints[row] for row in bound], search)
            for row, ids in zip(bound, found.rows(), strict=True):
                if ids is not None:
                    texts[row] = self.captioner.tokenizer.text(ids)

        return [
            Generated(texts[row], is_cut=len(tokenize(texts[row])) >= search.max_words)
            if row in texts
            else None
            for row in range(len(photos))
        ]

    @torch.no_grad()
    def caption_features(
        self, features: Tensor, search: SearchSettings | None = None, do_sample: bool = False
    ) -> list[str]:
        """With no constraints."""
        search = search or self.config.search
        vocabulary = self.captioner.tokenizer
        decoder = self.captioner.prefill(features)
        if do_sample:
            ids = sample(decoder, count=1, max_tokens=search.max_words).ids[:, 0]
        else:
            can_write_names = not self.captioner.output_words  # they come last in the vocabulary
            if self.config.names_once and can_write_names:
                decoder = NamesOnce.around(decoder, vocabulary, self.config.names.values())
            ids = beam_search(decoder, search).ids
        return list(map(vocabulary.text, ids.tolist()))

    @cached_property
    def _encoder(self) -> Encoder:
        if not self.config.takes_photos:
            raise InputError("This model learnt from bottom-up features; give them with --features.")
        return self.backbone or load_encoder(self.config.backbone, self.captioner.device)

    # Drawings and attention

    def drawings(self, text: str, seed: int, count: int) -> list[Image.Image]:
        if not any(word in self.captioner.tokenizer for word in tokenize(text)):
            raise InputError(f"The model knows no word of {text!r}; use words from its training captions.")
        if self.painter is None:
            return super().drawings(text, seed, count)
        seeds = [f"{seed}-{number}" for number in range(count)]
        return list(map(Image.fromarray, self.pixels([text] * count, seeds).cpu().numpy()))

    @torch.no_grad()
    def pixels(self, captions: Sequence[str], seeds: Sequence[str]) -> Tensor:
        """Their drawings, as (captions, side, side, 3) bytes."""
        assert self.painter
        with autocast(self.captioner.device, self.config.precision):
            return to_pixels(self.painter(self.caption_ids(captions), seeds))

    def caption_ids(self, captions: Sequence[str]) -> Tensor:
        return encode_captions(list(map(tokenize, captions)), self.captioner.tokenizer).to(
            self.captioner.device
        )

    @property
    def attends_to_a_grid(self) -> bool:
        return isinstance(self.captioner, UpDownCaptioner) and self.config.takes_photos

    @torch.no_grad()
    def attention_maps(self, regions: Tensor, caption: str) -> NDArray[np.float32]:
        """(words, side, side) weights for one photo's (regions, channels) features. Each map sums to 1."""
        assert isinstance(self.captioner, UpDownCaptioner)
        weights = self.captioner.attention(regions[None], self.caption_ids([caption]))[0, :-1]  # less END's
        return weights.unflatten(1, (self.config.backbone.grid, -1)).cpu().numpy()

    def illustrations(self, photo: Image.Image, caption: str, seed: str) -> dict[str, Image.Image]:
        pictures = {}
        if self.painter:
            pictures["drawing"] = Image.fromarray(self.pixels([caption], [seed])[0].cpu().numpy())
        if self.attends_to_a_grid:
            (regions,) = self.encode_images([photo])
            pictures["attention"] = attention_picture(photo, caption, self.attention_maps(regions, caption))
        return pictures


def _embedding_width(config: LstmConfig) -> int:
    """Of a SigLIP or CLIP backbone."""
    from transformers import AutoConfig

    folder = description_folder(config.backbone.name, config.backbone.revision)
    with quietly():
        return int(AutoConfig.from_pretrained(folder, trust_remote_code=False).vision_config.hidden_size)
