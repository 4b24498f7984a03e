"""Frozen encoders: a timm network, either side of SigLIP or CLIP, or a base's own tower."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from raycap.data.images import squash
from raycap.errors import InputError
from raycap.models.backbone import ARCHITECTURES, Backbone, View, check_network, timm_config, to_pictures
from raycap.models.base import LoadedBase, Pictures
from raycap.models.hub import (
    NO_CODE,
    description_folder,
    is_pipeline,
    quietly,
    read_config,
    revision_of,
    whole_folder,
)
from raycap.models.paths import encoder_of
from raycap.models.pipeline import Pipeline
from raycap.models.settings import SIGLIP, SIGLIP2, BackboneSettings, Base, is_image_text_model
from raycap.settings import Precision
from raycap.text.tokenizer import tokenize

_IMAGE_TEXT_MODELS = {"siglip": "SiglipVisionModel", "clip": "CLIPVisionModel"}


class ImageTextEncoder:
    """Sees photos at its own size. Its pooled output is what was trained to match captions."""

    def __init__(self, settings: BackboneSettings, device: torch.device) -> None:
        import transformers

        folder = whole_folder(settings.name, settings.revision)
        kind = getattr(transformers, _IMAGE_TEXT_MODELS[read_config(folder)["model_type"]])
        with quietly():
            self.network: Any = kind.from_pretrained(folder, dtype=torch.float32, **NO_CODE)
            processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        self.network.requires_grad_(False).eval().to(device)
        self.mean = torch.tensor(processor.image_mean, device=device).view(1, 3, 1, 1)
        self.std = torch.tensor(processor.image_std, device=device).view(1, 3, 1, 1)
        self.grid = settings.grid
        self.channels: int = self.network.config.hidden_size

    def features(self, photos: Sequence[Image.Image]) -> Tensor:
        pictures = _pictures(photos, self.network.config.image_size, self.mean.device)
        output = self.network(pixel_values=((pictures + 1) / 2 - self.mean) / self.std)
        pooled = output.pooler_output[:, None].float()
        if self.grid == 1:
            return pooled
        side = self.network.config.image_size // self.network.config.patch_size
        patches = torch.nn.functional.layer_norm(output.last_hidden_state[:, -side * side :], [self.channels])
        return View(patches.float(), pooled).grid(self.grid) * pooled.std(dim=2, keepdim=True) + pooled


ImageEncoder = Backbone | ImageTextEncoder | LoadedBase | Pictures


def checked_backbone(
    settings: BackboneSettings, wanted: str = "--backbone.name SigLIP, CLIP or a timm model"
) -> BackboneSettings:
    """With its revision pinned and its weights on disk, so that no worker fails for want of them."""
    if not is_image_text_model(settings.name):
        check_network(settings.name, settings.pretrained, size=settings.size)
        return settings
    family = read_config(description_folder(settings.name, settings.revision)).get("model_type")
    if family not in _IMAGE_TEXT_MODELS:
        raise InputError(f"{settings.name}: is a {family} model; give {wanted}.")
    whole_folder(settings.name, settings.revision)
    return settings.model_copy(update={"revision": revision_of(settings.name, settings.revision)})


def fixed_side(name: str) -> int | None:
    """Of a timm network that takes one size alone. Photos squashed to a smaller one would lose detail."""
    if is_image_text_model(name) or name in ARCHITECTURES:
        return None
    config = timm_config(name)
    return int(config.input_size[-1]) if config.fixed_input_size else None


def build_encoder(
    settings: BackboneSettings, base: Base | None, device: torch.device, precision: Precision
) -> ImageEncoder:
    if base:
        return encoder_of(base, device, precision)
    if is_image_text_model(settings.name):
        return ImageTextEncoder(settings, device)
    return Backbone(settings.name, settings.pretrained).to(device)


def photo_features(
    encoder: ImageEncoder, photos: Sequence[Image.Image], settings: BackboneSettings
) -> Tensor:
    """What a captioner sees of photos, in the feature cache and at inference alike."""
    if not isinstance(encoder, Backbone):
        return encoder.features(photos)
    return encoder(_pictures(photos, settings.size, encoder.mean.device), settings.size).grid(settings.grid)


def _pictures(photos: Sequence[Image.Image], side: int, device: torch.device) -> Tensor:
    return to_pictures(torch.from_numpy(np.stack([squash(photo, side) for photo in photos])).to(device))


class Drawers(NamedTuple):
    """The frozen networks of the loop."""

    siglip: BackboneSettings | None
    pipeline: Pipeline | None


def checked_drawing(draws: str, seen_by: BackboneSettings) -> Drawers:
    """With their weights on disk. `seen_by` embeds the run's photos already, and may have a text side."""
    if draws != "features" and not is_image_text_model(draws):
        raise InputError(f"--draws is {draws}; give a pipeline of diffusers, or a model such as {SIGLIP}.")
    if draws != "features" and seen_by.features:
        raise InputError(f"--draws {draws} needs the photos; leave it out, or --backbone.features.")
    if draws != "features" and not is_pipeline(draws):
        return Drawers(checked_matcher(draws), None)
    is_pooled = is_image_text_model(seen_by.name) and seen_by.grid == 1 and not seen_by.features
    reads = is_pooled and _has_text_side(seen_by)
    return Drawers(seen_by if reads else None, None if draws == "features" else Pipeline.checked(draws))


def checked_matcher(name: str) -> BackboneSettings:
    """Its image side as a backbone, with the weights of both sides on disk."""
    settings = checked_backbone(BackboneSettings(name=name), wanted="--draws a SigLIP or CLIP model")
    if not _has_text_side(settings):
        raise InputError(f"{name}: has no tokenizer.json; save its tokenizer into the same folder.")
    return settings


def checked_tagger(name: str) -> BackboneSettings:
    """The model whose embeddings the tagger reads."""
    is_siglip = is_image_text_model(name) and read_config(description_folder(name))["model_type"] == "siglip"
    if not is_siglip:
        raise InputError(f"--tagger is {name}; give a SigLIP model such as {SIGLIP2}.")
    return checked_matcher(name)


def _has_text_side(model: BackboneSettings) -> bool:
    return (whole_folder(model.name, model.revision) / "tokenizer.json").is_file()


class Matcher:
    def __init__(self, settings: BackboneSettings, device: torch.device) -> None:
        import transformers

        folder = whole_folder(settings.name, settings.revision)
        with quietly():
            self.model: Any = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32, **NO_CODE)
            self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        del self.model.vision_model  # the cache has its outputs
        self.model.requires_grad_(False).eval().to(device)
        self.device = device

    def draw(self, captions: Sequence[str]) -> Tensor:
        return self.embed([" ".join(tokenize(text)) for text in captions])

    @torch.no_grad()
    def embed(self, texts: Sequence[str]) -> Tensor:
        """(texts, width), of length 1."""
        places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        # SigLIP reads its last position, so a text must be padded as in its training.
        length = self.model.config.text_config.max_position_embeddings
        ids = self.tokenizer(
            list(places), padding="max_length", max_length=length, truncation=True, return_tensors="pt"
        )["input_ids"]
        drawn = self.model.get_text_features(input_ids=ids.to(self.device)).pooler_output
        return F.normalize(drawn[[places[text] for text in texts]].float())

    def photo_side(self) -> Callable[[Tensor], Tensor]:
        """From the image side's features to embeddings of length 1. It does not keep the text side alive."""
        project = getattr(self.model, "visual_projection", nn.Identity())
        return lambda features: F.normalize(project(features.float()), dim=-1)

    @torch.no_grad()
    def __call__(self, captions: Sequence[Sequence[str]], photos: Tensor) -> Tensor:
        """(images, captions, photos) logits, from the image side's (images, photos, channels) features."""
        drawn = self.draw([text for own in captions for text in own]).unflatten(0, (len(captions), -1))
        with torch.autocast(photos.device.type, enabled=False):  # the cosines lie close together
            return self.model.logit_scale.exp() * drawn @ self.photo_side()(photos).mT
