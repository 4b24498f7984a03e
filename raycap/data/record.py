"""What every reader produces: a data set with a record for each photo, and the photos that it skipped."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.pool import ThreadPool
from typing import Literal, NamedTuple, Protocol, TypeVar, get_args

from PIL import Image

from raycap.data.images import SEEN_SIDE, UnreadableImageError, open_image, sidecar_rotation
from raycap.errors import InputError
from raycap.files import fingerprint
from raycap.locations import Location

SplitName = Literal["train", "val", "test"]
Use = Literal["data", "labelled", "unlabelled"]
"""The option that a data set was given with: --data, --labelled or --unlabelled."""
WITHDRAWN = "(withdrawn)"
"""As a caption, a label or a fact, it takes back what was said of the photo before."""
_THREADS = 8
T = TypeVar("T")


class Readable(Protocol):
    def read_bytes(self) -> bytes: ...


@dataclass(frozen=True, slots=True)
class Record:
    """One photo. `image` is its file, its place inside a larger file, or the file's bytes."""

    id: str
    image: Readable | bytes
    split: SplitName
    captions: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    rotation: int = 0
    """Degrees anticlockwise that turn the file's picture upright."""
    corrected: bool = False
    """Whether its captions replace any others of the same photo."""
    key: str = ""
    """The hash of the file's bytes. A prepared set holds it, and any other photo gets it in a table."""
    facts: tuple[str, ...] = ()
    """The photo's value in each column that the prompt names."""
    relabelled: bool = False
    """Whether its labels, of which there may be none, replace any others of the same photo."""
    has_no_name: bool = False
    """Whether the user said that it shows none of the known names. It is a counter-example for the tagger."""
    overruled: tuple[str, ...] = ()
    """The captions, labels and facts that the user has replaced or withdrawn."""
    corrects_facts: bool = False
    """Whether its facts are from a review page, and replace those of any table."""

    @property
    def path(self) -> Location | None:
        """The photo's file, if it has one to itself."""
        return self.image if isinstance(self.image, Location) else None

    @property
    def is_annotated(self) -> bool:
        """Whether the user has said anything of it, or has taken something back."""
        return bool(self.captions or self.labels or any(self.facts) or self.has_no_name or self.overruled)

    def content(self) -> bytes:
        """Return the file's bytes, and check that they still have the record's key."""
        try:
            content = self.image if isinstance(self.image, bytes) else self.image.read_bytes()
        except OSError as error:
            raise UnreadableImageError(error.strerror or str(error)) from None
        if self.key and key_of(content) != self.key:
            raise InputError(f"{self.path or self.id}: was changed while raycap ran; run the command again.")
        return content

    @property
    def must_be_read_for_its_key(self) -> bool:
        return not (self.key or self._key_of_its_place or isinstance(self.image, bytes))

    @property
    def _key_of_its_place(self) -> str:
        """A photo inside a larger file was hashed when that file was written or searched."""
        return getattr(self.image, "key", "")

    def with_key(self) -> "Record":
        return replace(self, key=self._key_of_its_place or key_of(self.content()))

    def with_sidecar_rotation(self) -> "Record":
        return replace(self, rotation=sidecar_rotation(self.path)) if self.path else self

    def open(self) -> Image.Image:
        """Decode the photo, upright and no larger than any network needs it."""
        return open_image(self.content(), SEEN_SIDE).rotate(self.rotation, expand=True)


Records = Sequence[Record]


class Skipped(NamedTuple):
    """An image that was left out, and why."""

    id: str
    file: str
    reason: str
    """A text that holds nothing particular to this image, so that images with one fault share it."""


@dataclass(frozen=True)
class DataSet:
    """A data set as its annotation files describe it."""

    format: str
    source: str
    records: list[Record]
    unlisted: list[Skipped] = field(default_factory=list)
    """Images whose absence does no harm: those in no split, or with neither a caption nor a file."""
    missing: list[Skipped] = field(default_factory=list)
    """Images that are in a split, but have no readable file."""
    notes: list[str] = field(default_factory=list)
    """What the reader made of a layout that no standard fixes, and the files that it did not use."""
    annotations: list[Location] = field(default_factory=list)
    """The files that a reader of a published layout used."""
    used_for: Use = "data"
    corrections: list[Record] = field(default_factory=list)
    """Rows from the review page. Each has its photo's key, and its `image` is where that photo may be."""
    around: list[Location] = field(default_factory=list)
    """Photos beside a table of such corrections, which are no part of the data unless it corrects them."""
    column_options: frozenset[str] = frozenset()
    """The settings, such as `caption_column`, that name a column of one of its tables."""

    @property
    def names_validation(self) -> bool:
        """Whether the data set has a validation split of its own."""
        return any(record.split == "val" for record in self.records)


def most_held_out(splits: Iterable[SplitName]) -> SplitName:
    """Test wins over validation, and validation over training."""
    return max(splits, key=get_args(SplitName).index)


def key_of(content: bytes) -> str:
    """Return the hash that identifies a photo by its file's bytes."""
    return hashlib.sha256(content).hexdigest()[:32]


def version_of(photos: Iterable[Record]) -> str:
    """Return a hash of the photos and their annotations, which does not depend on where the files lie."""
    hashes = []
    for photo in photos:
        fields = [
            photo.key,
            photo.id,
            photo.split,
            photo.captions,
            photo.labels,
            photo.rotation,
            *photo.facts,
        ]
        if photo.has_no_name:
            fields.append(True)
        hashes.append(fingerprint(fields))
    return fingerprint(hashes)


def each_readable(records: Records, read: Callable[[Record], T]) -> tuple[list[T], list[Skipped]]:
    """Call `read` on each record, in threads. Return its results, and the photos that it cannot read."""

    def attempt(record: Record) -> T | Skipped:
        try:
            return read(record)
        except UnreadableImageError as error:
            return Skipped(record.id, str(record.path or record.id), str(error))

    results: list[T] = []
    skipped = []
    with ThreadPool(_THREADS) as threads:
        for outcome in threads.imap(attempt, records):
            if isinstance(outcome, Skipped):
                skipped.append(outcome)
            else:
                results.append(outcome)
    return results, skipped


def damaged(records: Records) -> list[Skipped]:
    """Decode every photo, and return those that cannot be decoded."""
    _, skipped = each_readable(records, lambda record: record.open().size)
    return skipped


def check_skipped(source: str, skipped: list[Skipped], total: int, limit: float) -> None:
    """Refuse a data set of which more than the share `limit` was skipped."""
    if len(skipped) > limit * total:
        raise InputError(
            f"{source}: {len(skipped):,} of {total:,} images cannot be read, such as {skipped[0].file} "
            f"({skipped[0].reason}); restore them, or raise --max-skipped above {limit:g}."
        )


def skipped_lines(skipped: Iterable[Skipped]) -> list[str]:
    """Return one line for each reason, with the images that were skipped for it."""
    ids_by_reason = defaultdict(list)
    for entry in skipped:
        ids_by_reason[entry.reason].append(entry.id)
    return [f"Skipped {len(ids):,}, {reason}: {some_names(ids)}" for reason, ids in ids_by_reason.items()]


def some_names(names: Iterable[str], most: int = 8) -> str:
    """List the first few names for a message, and count the rest."""
    in_order = sorted(names)
    listed = ", ".join(in_order[:most])
    if len(in_order) > most:
        return f"{listed} and {len(in_order) - most:,} more"
    return listed
