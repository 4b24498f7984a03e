"""Rows of the feature cache: made once from photos, and turned into batches many times."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from raycap.data.bottom_up import BottomUp
from raycap.data.images import open_image, squash
from raycap.decoding.ids import encode_captions
from raycap.files import fingerprint
from raycap.models.backbone import Backbone, Observer, to_pictures
from raycap.models.encoders import build_encoder, photo_features
from raycap.models.precision import autocast
from raycap.models.settings import BackboneSettings, Base
from raycap.objectives.batch import Batch
from raycap.settings import Precision, Settings
from raycap.text.codec import Codec
from raycap.text.tokenizer import tokenize

FORMAT = 1
_STORED_AS = {
    "features": torch.float16,
    "small_features": torch.float16,
    "small_regions": torch.float16,
    "small_log_posterior": torch.float32,
    "small_pixels": torch.uint8,
}


class SmallView(Settings):
    """How a photo is shrunk to a drawing's size and shown to the frozen networks."""

    side: int
    classifier: str | None
    size: int | None


class FeatureRecipe(Settings):
    """All that decides a photo's cached row."""

    backbone: BackboneSettings
    precision: Precision
    small: SmallView | None = None
    base: Base | None = None
    """Its image tower takes the place of the backbone."""

    @property
    def name(self) -> str:
        """Settings that format 1 began without count only where they are used, so its caches still serve."""
        if self.base:
            return fingerprint([FORMAT, self.base.name, self.base.revision, self.precision])
        later = ("grid", "features", "revision")
        unused = {name for name in later if getattr(self.backbone, name) in (1, None)}
        return fingerprint([FORMAT, self.model_dump(exclude={"backbone": unused, "base": True})])


class Extractor:
    """Turns rows with images into rows with features. Arrays are stored as their raw bytes."""

    def __init__(self, recipe: FeatureRecipe, device: torch.device) -> None:
        self.recipe, self.device = recipe, device
        pretrained = recipe.backbone.pretrained
        self.backbone = build_encoder(recipe.backbone, recipe.base, device, recipe.precision)
        if small := recipe.small:
            assert isinstance(self.backbone, Backbone)
            self.observer = Observer.around(self.backbone, small.classifier, small.size, pretrained).to(
                device
            )

    def __call__(self, rows: pa.Table, count: Callable[[int], None] = lambda photos: None) -> pa.Table:
        at_once = 8 if self.device.type == "cpu" else 64  # on a CPU, larger batches fall out of the cache
        parts = []
        for part in rows.to_batches(at_once // 4 if self.recipe.base else at_once):
            parts.append(self._arrays(part["image"].to_pylist()))
            count(len(part))
        table = rows.select(["id", "captions", "labels"])
        for name in parts[0]:
            values = torch.cat([part[name].to("cpu", _STORED_AS[name]) for part in parts]).numpy()
            table = table.append_column(name, pa.array([row.tobytes() for row in values], pa.binary()))
        return table

    @torch.no_grad()
    def _arrays(self, images: Sequence[bytes]) -> dict[str, Tensor]:
        photos = [open_image(image) for image in images]
        with autocast(self.device, self.recipe.precision):
            arrays = {"features": photo_features(self.backbone, photos, self.recipe.backbone)}
            if small := self.recipe.small:
                pixels = torch.from_numpy(np.stack([squash(photo, small.side) for photo in photos]))
                view = self.observer(to_pictures(pixels.to(self.device)))
                arrays["small_features"], arrays["small_regions"] = view.pooled, view.regions
                arrays["small_log_posterior"], arrays["small_pixels"] = view.log_posterior, pixels
        return arrays


def given_features(rows: pa.Table, source: BottomUp) -> pa.Table:
    """What `Extractor` gives, from a user's bottom-up features."""
    regions = (source.place(name).read(source.channels) for name in rows["id"].to_pylist())
    stored = pa.array([array.astype(np.float16).tobytes() for array in regions], pa.binary())
    return rows.select(["id", "captions", "labels"]).append_column("features", stored)


class Collator:
    """Turns cached rows into a `Batch` on a device."""

    def __init__(
        self,
        vocabulary: Codec,
        max_words: int,
        channels: int,
        captions_per_image: int,
        device: torch.device,
    ) -> None:
        self.vocabulary, self.max_words, self.channels = vocabulary, max_words, channels
        self.captions_per_image, self.device = captions_per_image, device

    def __call__(self, rows: pa.Table) -> Batch:
        texts = rows["captions"].to_pylist()
        references = [[tokenize(text) for text in group] for group in texts]
        chosen = []
        for group in (group or [""] for group in texts):
            # An image with too few captions repeats them, so that every image weighs the same.
            order = torch.randperm(len(group), device="cpu").tolist()
            chosen += [group[order[place % len(group)]] for place in range(self.captions_per_image)]
        ids = encode_captions(list(map(self.vocabulary.split, chosen)), self.vocabulary, self.max_words)
        return Batch(
            references=references,
            captions=ids.unflatten(0, (len(rows), -1)).to(self.device),
            features=self.regions(rows, "features"),
            small_features=self.regions(rows, "small_features"),
            small_regions=self.regions(rows, "small_regions"),
            small_log_posterior=self._array(rows, "small_log_posterior"),
            small_pictures=to_pictures(self.pixels(rows)),
            labels=rows["labels"].to_pylist() if "labels" in rows.column_names else [[]] * len(rows),
            ids=rows["id"].to_pylist() if "id" in rows.column_names else (),
        )

    def regions(self, rows: pa.Table, name: str) -> Tensor:
        return read_regions(rows, name, self.channels, self.device)

    def pixels(self, rows: pa.Table) -> Tensor:
        values = self._array(rows, "small_pixels")
        side = math.isqrt(values.shape[1] // 3)
        return values.view(len(rows), side, side, 3)

    def _array(self, rows: pa.Table, name: str) -> Tensor:
        return _array(rows, name, self.device)


def read_regions(rows: pa.Table, name: str, channels: int, device: torch.device) -> Tensor:
    """(images, regions, channels). An image with fewer regions than others gets regions of zeros."""
    values = _array(rows, name, device)
    return values.float().view(len(rows), values.shape[1] // channels, channels)


def _array(rows: pa.Table, name: str, device: torch.device) -> Tensor:
    if name not in rows.column_names:
        return torch.empty(len(rows), 0, dtype=_STORED_AS[name], device=device)
    buffers = [value.as_buffer() for value in rows[name]]
    # From pinned memory a GPU copies while the last step still runs.
    shape, pinned = (len(buffers), max(map(len, buffers))), device.type == "cuda"
    joined = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    for row, buffer in zip(joined.numpy(), buffers, strict=True):
        row[: len(buffer)], row[len(buffer) :] = np.frombuffer(buffer, np.uint8), 0
    return joined.view(_STORED_AS[name]).to(device, non_blocking=pinned)
