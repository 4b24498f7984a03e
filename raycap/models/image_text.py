"""The text side of SigLIP or CLIP: it draws a caption as the embedding that its photo should have."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raycap.errors import InputError
from raycap.models.encoders import checked_backbone
from raycap.models.settings import SIGLIP, BackboneSettings, is_image_text_model
from raycap.models.snapshots import whole_folder
from raycap.text.tokenizer import tokenize


def checked_matcher(name: str) -> BackboneSettings:
    """Its image side as a backbone, with the weights of both sides on disk."""
    if not is_image_text_model(name):
        raise InputError(f"--draws is {name}; give `features`, or a SigLIP or CLIP model such as {SIGLIP}.")
    settings = checked_backbone(BackboneSettings(name=name), wanted="--draws a SigLIP or CLIP model")
    check_text_side(settings, "save its tokenizer into the same folder")
    return settings


def check_text_side(model: BackboneSettings, fix: str) -> None:
    if not (whole_folder(model.name, model.revision) / "tokenizer.json").is_file():
        raise InputError(f"{model.name}: has no tokenizer.json; {fix}.")


class Matcher:
    def __init__(self, settings: BackboneSettings, device: torch.device) -> None:
        import transformers

        transformers.utils.logging.disable_progress_bar()
        folder = whole_folder(settings.name, settings.revision)
        self.model: Any = transformers.AutoModel.from_pretrained(
            folder, use_safetensors=True, trust_remote_code=False, dtype=torch.float32
        )
        del self.model.vision_model  # the cache has its outputs
        self.model.requires_grad_(False).eval().to(device)
        self.device = device
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    @torch.no_grad()
    def draw(self, captions: Sequence[str]) -> Tensor:
        """(captions, width), of length 1."""
        texts = [" ".join(tokenize(text)) for text in captions]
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
