"""The two frozen sides of a SigLIP or CLIP model, which embed photos and texts in one space."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from raycap.data.images import squash
from raycap.data.record import Record, Records
from raycap.data.shards import Shards, column
from raycap.errors import InputError
from raycap.files import fingerprint
from raycap.models.features import Encode, Extract, FeatureExtractor, ImageFeatures
from raycap.models.hub import (
    NO_CODE,
    SIGLIP2,
    HubModel,
    absolute_if_folder,
    model_type,
    quietly,
    revision_of,
    whole_folder,
)
from raycap.models.precision import autocast
from raycap.settings import Precision
from raycap.text.tokenizer import tokenize

_VISION_CLASSES = {"siglip": "SiglipVisionModel", "clip": "CLIPVisionModel"}
_PHOTOS_AT_ONCE = 8
_TEXTS_AT_ONCE = 32
_TEXT_EMBEDDINGS = "text_embeddings"


class ImageEncoder:
    """Sees photos squashed to its own size."""

    def __init__(self, model: HubModel, device: torch.device) -> None:
        import transformers

        folder = whole_folder(model.name, model.revision)
        network_class = getattr(transformers, _VISION_CLASSES[str(model_type(model.name, model.revision))])
        with quietly():
            self.network: Any = network_class.from_pretrained(folder, dtype=torch.float32, **NO_CODE)
            processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        self.network.requires_grad_(False).eval().to(device)
        for module in self.network.modules():
            if isinstance(module, nn.MultiheadAttention):  # SigLIP's pooling head
                module.register_forward_pre_hook(_with_patches_first_in_memory)
        self.device = device
        self.mean = torch.tensor(processor.image_mean, device=device).view(1, 3, 1, 1)
        self.std = torch.tensor(processor.image_std, device=device).view(1, 3, 1, 1)

    @torch.no_grad()
    def run(self, pictures: Sequence[Image.Image], size: int | None = None) -> Any:
        """The output of transformers' vision model. A `size` below its own saves most of the work."""
        side = min(size or self.network.config.image_size, self.network.config.image_size)
        pixels = torch.from_numpy(np.stack([squash(picture, side) for picture in pictures])).to(self.device)
        pixel_values = (pixels.permute(0, 3, 1, 2) / 255 - self.mean) / self.std
        return self.network(pixel_values=pixel_values, interpolate_pos_encoding=bool(size))

    def embed(self, pictures: Sequence[Image.Image], size: int | None = None) -> Tensor:
        """(photos, width): the pooled output, which is what was trained to match captions."""
        return self.run(pictures, size).pooler_output.float()


def _with_patches_first_in_memory(attention: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The same values, laid out as `nn.MultiheadAttention` multiplies them.

    With any other layout torch copies a frozen weight once for each patch, which doubles SigLIP's time.
    """
    query, patches, _ = inputs  # the patches are both the keys and the values
    patches = patches.transpose(0, 1).contiguous().transpose(0, 1)
    return query, patches, patches


class TextEncoder:
    def __init__(self, model: HubModel, device: torch.device, precision: Precision = "float32") -> None:
        import transformers

        folder = whole_folder(model.name, model.revision)
        with quietly():
            self.network: Any = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32, **NO_CODE)
            self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        del self.network.vision_model
        self.network.requires_grad_(False).eval().to(device)
        self.device = device
        self.precision = precision

    @property
    def logit_scale(self) -> float:
        return float(self.network.logit_scale.exp())

    @property
    def logit_bias(self) -> float:
        """SigLIP alone has one."""
        return float(self.network.logit_bias)

    @torch.no_grad()
    def embed(self, texts: Sequence[str]) -> Tensor:
        """(texts, width), each of length 1."""
        row_of = {text: row for row, text in enumerate(dict.fromkeys(texts))}
        # SigLIP reads its last position, so a text must be padded as in its training.
        length = self.network.config.text_config.max_position_embeddings
        inputs = self.tokenizer(
            list(row_of), padding="max_length", max_length=length, truncation=True, return_tensors="pt"
        )
        batches = inputs["input_ids"].to(self.device).split(_TEXTS_AT_ONCE)
        with autocast(self.device, self.precision):
            embeddings = torch.cat(
                [self.network.get_text_features(input_ids=ids).pooler_output for ids in batches]
            )
        return F.normalize(embeddings[[row_of[text] for text in texts]].float())

    def embed_captions(self, captions: Sequence[str]) -> Tensor:
        """In lower case and with no punctuation, as SigLIP was trained."""
        return self.embed([" ".join(tokenize(caption)) for caption in captions])

    def image_projection(self) -> Callable[[Tensor], Tensor]:
        """From the image side's embeddings into the texts' space. It does not keep this encoder alive."""
        projection = getattr(self.network, "visual_projection", nn.Identity())  # CLIP has one
        return lambda embeddings: F.normalize(projection(embeddings.float()), dim=-1)

    @torch.no_grad()
    def match_logits(self, captions: Sequence[str], image_embeddings: Tensor) -> Tensor:
        """For each photo, SigLIP's logit that its caption belongs to it."""
        images = self.image_projection()(image_embeddings.to(self.device))
        return self.logit_scale * (self.embed_captions(captions) * images).sum(dim=1) + self.logit_bias


def image_projection(model: HubModel, device: torch.device) -> Callable[[Tensor], Tensor]:
    """From the image side's embeddings into the texts' space. SigLIP needs no weights for that."""
    if model_type(model.name, model.revision) == "siglip":
        return lambda embeddings: F.normalize(embeddings.float(), dim=-1)
    return TextEncoder(model, device).image_projection()


@dataclass(frozen=True)
class ImageEmbeddings(ImageFeatures):
    """Each photo's pooled embedding, stored as its one region."""

    model: HubModel
    precision: Precision
    size: int | None = None
    """Of the photos, where it is below the model's own."""

    def identity(self) -> list[object]:
        of_any_size: list[object] = ["image embeddings", self.model.name, self.model.revision, self.precision]
        return [*of_any_size, self.size] if self.size else of_any_size

    def encoder(self, device: torch.device) -> Encode:
        image_encoder = ImageEncoder(self.model, device)

        def encode(pictures: Sequence[Image.Image]) -> Tensor:
            with autocast(device, self.precision):
                return image_encoder.embed(pictures, self.size)[:, None]

        return encode


@dataclass(frozen=True)
class CaptionEmbeddings(FeatureExtractor):
    """The embeddings of each photo's captions."""

    title: ClassVar[str] = "embeddings"
    model: HubModel

    def identity(self) -> list[object]:
        return ["caption embeddings", self.model.name, self.model.revision]

    def key(self, photo: Record) -> str:
        return fingerprint(photo.captions)

    def load(self, device: torch.device) -> Extract:
        return partial(_caption_rows, TextEncoder(self.model, device))


def _caption_rows(encoder: TextEncoder, photos: Records) -> Iterator[pa.Table]:
    for start in range(0, len(photos), _PHOTOS_AT_ONCE):
        batch = photos[start : start + _PHOTOS_AT_ONCE]
        embeddings = encoder.embed_captions([caption for photo in batch for caption in photo.captions])
        by_photo = embeddings.split([len(photo.captions) for photo in batch])
        cells = [photo_embeddings.flatten().tolist() for photo_embeddings in by_photo]
        yield pa.table({_TEXT_EMBEDDINGS: pa.array(cells, pa.list_(pa.float32()))})


def read_caption_embeddings(shards: Shards) -> list[Tensor]:
    """For each photo (captions, width), from the store of `CaptionEmbeddings`."""
    cells = zip(column(shards, _TEXT_EMBEDDINGS), column(shards, "captions"), strict=True)
    return [torch.tensor(values).view(len(captions), -1) for values, captions in cells]


def checked_image_side(name: str, revision: str | None, wanted: str) -> HubModel:
    """With its revision pinned and its weights on disk. `wanted` ends the message for any other model."""
    family = model_type(name, revision)
    if family not in _VISION_CLASSES:
        raise InputError(f"{name}: is a {family} model; give {wanted}.")
    whole_folder(name, revision)
    return HubModel(name=name, revision=revision_of(name, revision))


def checked_both_sides(name: str, option: str = "--draws") -> HubModel:
    model = checked_image_side(name, None, wanted=f"{option} a SigLIP or CLIP model")
    if not has_text_side(model):
        raise InputError(f"{name}: has no tokenizer.json; save its tokenizer into the same folder.")
    return model


def checked_tagger(name: str) -> HubModel:
    """The model whose embeddings the tagger reads."""
    name = absolute_if_folder(name)
    if "/" not in name or model_type(name) != "siglip":
        raise InputError(f"--tagger is {name}; give a SigLIP model such as {SIGLIP2}.")
    return checked_both_sides(name)


def has_text_side(model: HubModel) -> bool:
    return (whole_folder(model.name, model.revision) / "tokenizer.json").is_file()
