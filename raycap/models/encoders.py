"""Image encoders: a timm network, the image side of SigLIP or CLIP, or a base's own tower."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from raycap.data.images import squash
from raycap.errors import InputError
from raycap.models import dinov2
from raycap.models.backbone import Backbone, View, check_network, timm_config, to_pictures
from raycap.models.base import LoadedBase
from raycap.models.settings import BackboneSettings, Base, is_image_text_model
from raycap.models.snapshots import description_folder, read_config, revision_of, whole_folder
from raycap.settings import Precision

_IMAGE_TEXT_MODELS = {"siglip": "SiglipVisionModel", "clip": "CLIPVisionModel"}


class ImageTextEncoder:
    """Sees photos at its own size. Its pooled output is what was trained to match captions."""

    def __init__(self, settings: BackboneSettings, device: torch.device) -> None:
        import transformers

        transformers.utils.logging.disable_progress_bar()
        folder = whole_folder(settings.name, settings.revision)
        kind = getattr(transformers, _IMAGE_TEXT_MODELS[read_config(folder)["model_type"]])
        verbosity = transformers.utils.logging.get_verbosity()
        transformers.utils.logging.set_verbosity_error()  # it would list the text side's weights as unused
        self.network: Any = kind.from_pretrained(folder, use_safetensors=True, dtype=torch.float32)
        transformers.utils.logging.set_verbosity(verbosity)
        self.network.requires_grad_(False).eval().to(device)
        processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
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


ImageEncoder = Backbone | ImageTextEncoder | LoadedBase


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
    if is_image_text_model(name) or name in dinov2.ARCHITECTURES:
        return None
    config = timm_config(name)
    return int(config.input_size[-1]) if config.fixed_input_size else None


def build_encoder(
    settings: BackboneSettings, base: Base | None, device: torch.device, precision: Precision
) -> ImageEncoder:
    if base:
        return LoadedBase(base, device, precision)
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
