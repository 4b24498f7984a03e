"""A prepared data set: a folder of shards and the manifest that lists them."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace

from raycap.data.entries import Entry
from raycap.data.record import RawData, Record, Skipped, Split
from raycap.data.selection import Texts, shard_texts
from raycap.data.shards import Shard, is_whole
from raycap.errors import InputError
from raycap.files import check_format, fingerprint, read_json, write_json
from raycap.locations import Location, remove, stamps

FORMAT = 1
MANIFEST = "raycap-data.json"
SKIPPED = "skipped.json"
UNFINISHED = "raycap-unfinished.json"
_SHARDS_CHECKED_AT_ONCE = 16


class DamagedDataError(InputError):
    """A file of a prepared data set is missing or cut short."""


@dataclass(frozen=True)
class PreparedData:
    folder: Location
    source_format: str
    shards: tuple[Shard, ...]
    skipped: int

    @property
    def version(self) -> str:
        """Depends on the content alone, not on where it lies."""
        return fingerprint([(shard.digest, shard.rows) for shard in self.shards])

    def captioned(self, split: Split) -> tuple[Shard, ...]:
        return tuple(shard for shard in self.shards if shard.captioned and shard.split == split)

    def split(self, split: Split) -> tuple[Shard, ...]:
        return tuple(shard for shard in self.shards if shard.split == split)

    def texts(self, split: Split) -> Iterator[Texts]:
        return (texts for shard in self.split(split) for texts in shard_texts(shard))

    def read_skipped(self) -> list[Skipped]:
        entries = Entry.read(self.folder / SKIPPED).entries()
        return [Skipped(*map(entry.text, Skipped._fields)) for entry in entries]

    def limited(self, max_images: int | None) -> "PreparedData":
        """At most `max_images` training images, and a quarter as many of each other split."""
        if max_images is None:
            return self
        room: dict[tuple[Split, bool], int] = {}
        shards = []
        for shard in self.shards:
            group = (shard.split, shard.captioned)
            room.setdefault(group, split_limit(shard.split, max_images))
            if rows := min(shard.rows, room[group]):
                shards.append(replace(shard, rows=rows))
                room[group] -= rows
        return replace(self, shards=tuple(shards))

    def describe(self) -> str:
        train, val = (sum(shard.rows for shard in self.captioned(split)) for split in ("train", "val"))
        text = f"{self.source_format}: {train:,} training and {val:,} validation images with captions"
        if others := sum(shard.rows for shard in self.shards if not shard.captioned):
            text = f"{text}, {others:,} without" if train else f"{self.source_format}: {others:,} images"
        if self.skipped:
            text += f"; {self.skipped:,} skipped, named in {self.folder / SKIPPED}"
        return text


def split_limit(split: Split, max_images: int) -> int:
    return max_images if split == "train" else max(max_images // 4, 1)


def is_prepared(folder: Location) -> bool:
    return (folder / MANIFEST).is_file()


def is_prepared_from(folder: Location, raw: RawData) -> bool:
    return is_prepared(folder) and read_json(folder / MANIFEST).get("source_key") == source_key(raw)


def source_key(raw: RawData) -> str:
    """Changes when an annotation changes, or a photo's size or time does. No photo is read."""

    files = stamps(record.image for record in raw.records if not isinstance(record.image, bytes))

    def stamp(image: Location | bytes) -> object:
        return image.hex() if isinstance(image, bytes) else (str(image), *files.get(image, ()))

    def row(record: Record) -> str:
        turned = [record.rotation] if record.rotation else []
        return fingerprint(
            (record.id, record.split, record.captions, record.labels, stamp(record.image), *turned)
        )

    rows = list(map(row, raw.records))
    return fingerprint((FORMAT, rows, raw.unlisted, raw.missing))


def write_manifest(
    folder: Location, source_format: str, shards: list[Shard], skipped: list[Skipped], key: str = ""
) -> None:
    write_json(folder / SKIPPED, [entry._asdict() for entry in skipped])
    listed = [asdict(shard) | {"path": shard.path.name} for shard in shards if shard.rows]
    manifest = {"format": FORMAT, "source_format": source_format, "skipped": len(skipped), "shards": listed}
    write_json(folder / MANIFEST, manifest | {"source_key": key})


def open_prepared(folder: Location) -> PreparedData:
    path = folder / MANIFEST
    manifest = read_json(path)
    try:
        check_format(path, manifest["format"], FORMAT)
        shards = tuple(Shard(**entry | {"path": folder / entry["path"]}) for entry in manifest["shards"])
        data = PreparedData(folder, manifest["source_format"], shards, manifest["skipped"])
    except (KeyError, TypeError) as error:
        raise DamagedDataError(
            f"{path}: damaged ({error!r}); delete the folder and prepare it again."
        ) from None
    present = stamps(shard.path for shard in shards)
    with ThreadPoolExecutor(_SHARDS_CHECKED_AT_ONCE) as threads:
        verdicts = list(threads.map(is_whole, [shard.path for shard in shards]))
    for shard, whole in zip(shards, verdicts, strict=True):
        if not whole:
            problem = "cut short or damaged" if shard.path in present else "missing"
            raise DamagedDataError(f"{shard.path}: {problem}; delete {folder} and prepare it again.")
    return data


def discard_if_damaged(folder: Location) -> None:
    """For a folder of the cache alone, which is then made again. A user's folder is never deleted."""
    if not is_prepared(folder):
        return
    try:
        json.loads((folder / MANIFEST).read_bytes())
        open_prepared(folder)
    except (ValueError, DamagedDataError):
        remove(folder)
