"""What every reader produces."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from raycap.locations import Location

Split = Literal["train", "val", "test"]
DRAWN_VALIDATION = "A tenth is set aside for validation, by a hash of each name"


@dataclass(frozen=True, slots=True)
class Record:
    """One image. `image` is its file, or the file's bytes."""

    id: str
    image: Location | bytes
    split: Split
    captions: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    rotation: int = 0
    """Degrees anticlockwise that turn the file's picture upright. `images.stored_photo` applies them."""

    @property
    def file(self) -> str:
        """Where the photo is, for a message."""
        return self.id if isinstance(self.image, bytes) else str(self.image)


class Skipped(NamedTuple):
    """An image that was left out, and why."""

    id: str
    file: str
    reason: str


@dataclass(frozen=True)
class RawData:
    """A data set as its annotation files describe it. No image has been opened yet."""

    format: str
    source: str
    records: list[Record]
    unlisted: list[Skipped] = field(default_factory=list)
    """Left out with no harm to the rest: in no split, or without both a caption and a file."""
    missing: list[Skipped] = field(default_factory=list)
    """In a split, but without a file."""
    notes: list[str] = field(default_factory=list)
    """What the reader made of a layout that no standard fixes, and the files that it did not use."""
    annotations: list[Location] = field(default_factory=list)
    """The files that a reader of a published layout used."""
    validation_is_drawn: bool = False
    """Whether the reader set its validation photos aside, since the data names none."""
