"""Photos in, captions out: what the Python API, `raycap caption` and a served model share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple

import torch
from PIL import Image, ImageOps
from torch import Tensor

from raycap.data.images import UnreadableImageError, as_rgb, open_image
from raycap.decoding.automata import Automaton
from raycap.decoding.settings import SearchSettings
from raycap.decoding.wishes import Wishes
from raycap.errors import InputError
from raycap.locations import Location, location
from raycap.models.trained import TrainedModel
from raycap.text.forms import WordForms
from raycap.text.tokenizer import tokenize

Photo = str | Location | bytes | Image.Image
"""A path or URI, a file's bytes, or a picture."""
_BATCH = 8


class Captioned(NamedTuple):
    name: str
    text: str
    problem: str = ""
    """Why the file cannot be read."""


@dataclass(frozen=True)
class Model:
    """What `raycap.load` gives."""

    trained: TrainedModel
    """The networks, and the vocabulary."""

    def caption(
        self,
        photos: Photo | Sequence[Photo],
        *,
        must: str | Sequence[str] = (),
        never: str | Sequence[str] = (),
        pattern: str | None = None,
        beam_size: int | None = None,
    ) -> list[str]:
        """A caption for each photo. A phrase in `must` or `never` stands for its plural too."""
        model, search, automaton = self.trained, self.trained.blueprint.search, None
        if beam_size is not None:
            search = SearchSettings.model_validate(search.model_dump() | {"beam_size": beam_size})
        if must or never or pattern:
            wanted, unwanted = ([own] if isinstance(own, str) else own for own in (must, never))
            automaton = Wishes.of(wanted, unwanted, pattern, WordForms()).within(
                model.vocabulary, search.max_words
            )
        pictures, captions = map(_opened, [photos] if isinstance(photos, Photo) else photos, count()), []
        while batch := list(islice(pictures, _BATCH)):
            captions += captions_of(model, model.features(batch), search, automaton)
        return captions

    def draw(self, text: str, seed: int = 0) -> Image.Image:
        """A picture of the sentence, by a model from the turbo job."""
        if not any(word in self.trained.vocabulary for word in tokenize(text)):
            raise InputError(f"The model knows no word of {text!r}; use words from its training captions.")
        return Image.fromarray(self.trained.draw([text], [f"{seed}-0"])[0].cpu().numpy())


def chosen_device(name: str) -> str:
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise InputError("--device is cuda, but this machine has no GPU; give --device cpu.")
    return name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


def captions_of(
    model: TrainedModel,
    features: Tensor,
    search: SearchSettings,
    automaton: Automaton | None,
    sampled: bool = False,
) -> list[str]:
    if not automaton:
        return model.caption_features(features, search, sampled)
    texts = model.complete_features(features, [automaton] * len(features), search)
    if None in texts:
        raise InputError("The model's search settings rule out every accepted caption; drop a constraint.")
    return list(map(str, texts))


def in_batches(files: Mapping[str, Location]) -> Iterator[tuple[dict[str, Image.Image], list[Captioned]]]:
    """A few photos at a time, each time with the files among them that cannot be read."""
    left = iter(files.items())
    while batch := list(islice(left, _BATCH)):
        photos, unreadable = {}, []
        for name, file in batch:
            try:
                photos[name] = open_image(file)
            except UnreadableImageError as error:
                unreadable.append(Captioned(name, "", str(error)))
        yield photos, unreadable


def _opened(photo: Photo, number: int) -> Image.Image:
    if isinstance(photo, Image.Image):
        return as_rgb(ImageOps.exif_transpose(photo))
    try:
        return open_image(photo if isinstance(photo, bytes) else location(photo))
    except UnreadableImageError as error:
        name = f"Photo {number}" if isinstance(photo, bytes) else photo
        raise InputError(f"{name}: {error}; give a whole JPEG, PNG or WebP file.") from None
