"""What goes into a model when it captions photos, and what comes out."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple

from PIL import Image, ImageOps
from torch import Tensor

from raycap.data.images import SEEN_SIDE, as_rgb, open_image, shrunk
from raycap.data.record import Record
from raycap.decoding.caption_constraints import UNCONSTRAINED, Constraints
from raycap.decoding.settings import SearchSettings
from raycap.errors import InputError
from raycap.locations import Location, location
from raycap.text.facts import Values
from raycap.text.labels import Phrases

Photo = str | Location | bytes | Image.Image
"""A path or URI, a file's bytes, or a picture."""
Tags = Mapping[str, tuple[Phrases, ...]]
"""By photo, the phrases for each of its tags."""
MAX_TAGS = 5
"""Each doubles the beams of the small captioner's search."""
CUT_WARNING = "its caption reached the model's length limit, and may lack its end"
UNREADABLE_FIX = "a whole JPEG, PNG or WebP file"


class GenerationConfig(NamedTuple):
    """What holds for all photos of a call."""

    search: SearchSettings
    constraints: Constraints = UNCONSTRAINED
    do_sample: bool = False
    with_confidence: bool = False
    with_embeddings: bool = False
    """Whether each photo must get its embedding, also where its caption needs none."""
    template: str | None = None
    max_characters: int | None = None
    samples: int = 0
    """How many other captions to sample for each photo."""
    may_postpone: bool = False
    """Whether a caption that runs long may come after those of later photos, so that they need not wait."""


class EncodedPhoto(NamedTuple):
    """One photo after the model's image encoder, with what the user knows of it."""

    features: Any
    """In the form of its kind of model."""
    embedding: Tensor | None = None
    """By which similar photos are found."""
    tags: tuple[Phrases, ...] = ()
    facts: Values = ()


class Generated(NamedTuple):
    text: str
    is_cut: bool
    """Whether the length limit ended it, and not the model."""
    is_postponed: bool = False
    """If so, it has no text yet."""


class Caption(NamedTuple):
    """A model's answer for one photo."""

    name: str
    """The photo's."""
    text: str = ""
    problem: str = ""
    """Why the photo has no caption."""
    fix: str = ""
    """What the user should give instead."""
    confidence: float | None = None
    names: Sequence[str] = ()
    """Those of the model's names that the caption has."""
    is_cut: bool = False
    attributes: Mapping[str, str] = {}
    """Each of the model's attributes: as given, else as read from the photo, else empty."""
    doubtful: Sequence[str] = ()
    """The words that lower its confidence most."""
    accepted: bool | None = None
    """Whether it can go out unread, by a sample that the user has checked."""
    samples: Sequence[str] = ()
    """Other captions that the model might have written."""
    encoded: EncodedPhoto | None = None


CaptionStream = Generator[Caption, None, None]


def open_photo(photo: Photo | Record) -> Image.Image:
    """Upright, in RGB, and no larger than any model sees it."""
    if isinstance(photo, Image.Image):
        return shrunk(as_rgb(ImageOps.exif_transpose(photo)), SEEN_SIDE)
    if isinstance(photo, Record):
        return photo.open()
    return open_image(location(photo) if isinstance(photo, str) else photo, SEEN_SIDE)


def refusal(photo: object, problem: str, fix: str) -> InputError:
    """For a caller that cannot skip a photo."""
    return InputError(f"{photo}: {problem}; give {fix}.")
