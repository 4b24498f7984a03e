"""The text side of SigLIP or CLIP: it draws a caption as the embedding that its photo should have."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raycap.errors import InputError
from raycap.models.encoders import checked_backbone, is_image_text_model
from raycap.models.settings import SIGLIP, BackboneSettings
from raycap.models.snapshots import whole_folder
from raycap.text.tokenizer import tokenize


def checked_matcher(name: str) -> BackboneSettings:
    """Its image side as a backbone, with the weights of both sides on disk."""
    if not is_image_text_model(name):
        raise InputError(f"--draws is {name}; give `features`, or a SigLIP or CLIP model such as {SIGLIP}.")
    settings = checked_backbone(BackboneSettings(name=name), wanted="--draws a SigLIP or CLIP model")
    if not (whole_folder(name, settings.revision) / "tokenizer.json").is_file():
        raise InputError(f"{name}: has no tokenizer.json; save its tokenizer into the same folder.")
    return settings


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
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    @torch.no_grad()
    def __call__(self, captions: Sequence[Sequence[str]], photos: Tensor) -> Tensor:
        """(images, captions, photos) logits, from the image side's (images, photos, channels) features."""
        texts = [" ".join(tokenize(text)) for own in captions for text in own]
        places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        # SigLIP reads its last position, so a text must be padded as in its training.
        length = self.model.config.text_config.max_position_embeddings
        ids = self.tokenizer(
            list(places), padding="max_length", max_length=length, truncation=True, return_tensors="pt"
        )["input_ids"]
        drawn = self.model.get_text_features(input_ids=ids.to(photos.device)).pooler_output
        drawn = drawn[[places[text] for text in texts]].float().unflatten(0, (len(captions), -1))
        with torch.autocast(photos.device.type, enabled=False):  # the cosines lie close together
            photos = getattr(self.model, "visual_projection", nn.Identity())(photos.float())
            return self.model.logit_scale.exp() * F.normalize(drawn, dim=2) @ F.normalize(photos, dim=2).mT
