"""A prepared data set: Parquet files that hold the photos, and the manifest that lists them."""

import io
import threading
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa

from raycap.data.images import open_image
from raycap.errors import InputError
from raycap.files import check_format, file_fingerprint, read_json, write_json
from raycap.locations import Location, remove
from raycap.photos.readers.entries import Entry
from raycap.photos.record import DataSet, Record, Records, Skipped, check_skipped, each_readable, version_of
from raycap.photos.settings import SCENES
from raycap.photos.shards import SHARD_ROWS, TEXTS, read_table, write_table

FORMAT = 1
PREPARED = "Prepared"
MANIFEST = "raycap-data.json"
SKIPPED = "skipped.json"
UNFINISHED = "raycap-unfinished.json"
_SCHEMA = TEXTS.insert(1, pa.field("split", pa.string())).insert(2, pa.field("image", pa.binary()))
_one_reader = threading.Lock()


class _Inside(NamedTuple):
    """A photo's place in a prepared data set."""

    file: Location
    digest: str
    row: int

    def read_bytes(self) -> bytes:
        with _one_reader:
            return _images(self.file, self.digest)[self.row].as_py()


@lru_cache(maxsize=2)  # photos are read in their order
def _images(file: Location, digest: str) -> pa.ChunkedArray:
    return read_table(file, ["image"])["image"]


def is_prepared(folder: Location) -> bool:
    return (folder / MANIFEST).is_file()


def read_prepared(folder: Location) -> DataSet:
    manifest, records = Entry.read(folder / MANIFEST), []
    check_format(manifest.path, int(manifest.number("format")), FORMAT)
    for entry in manifest.entries("shards"):
        file, digest = folder / entry.text("path"), entry.text("digest")
        for number, row in enumerate(read_table(file, ["split", *TEXTS.names]).to_pylist()):
            texts = tuple(row["captions"]), tuple(row["labels"])
            records.append(Record(row["id"], _Inside(file, digest, number), row["split"], *texts))
    skipped = [Skipped(*map(entry.text, Skipped._fields)) for entry in Entry.read(folder / SKIPPED).entries()]
    kind = manifest.text("source_format")
    return DataSet(kind if kind == SCENES else f"{PREPARED} from {kind}", str(folder), records, skipped)


def is_prepared_from(folder: Location, photos: Records) -> bool:
    return is_prepared(folder) and read_json(folder / MANIFEST).get("source_key") == version_of(photos)


def write_prepared(data: DataSet, photos: Records, folder: Location, max_skipped: float) -> None:
    """The manifest comes last, so a folder without one counts for nothing."""
    if (folder / UNFINISHED).exists():
        remove(folder)
    write_json(folder / UNFINISHED, {"source": data.source})
    groups, shards, skipped = defaultdict(list), [], list(data.missing)
    for photo in photos:
        groups[photo.split + ("" if photo.captions else "-uncaptioned")].append(photo)
    for name, group in sorted(groups.items()):
        for number, start in enumerate(range(0, len(group), SHARD_ROWS)):
            rows, unreadable = each_readable(group[start : start + SHARD_ROWS], _stored_row)
            skipped += unreadable
            if rows:
                file = folder / f"{name}-{number:05d}.parquet"
                write_table(file, pa.Table.from_pylist(rows, _SCHEMA))
                kind: dict[str, object] = {"split": group[0].split, "captioned": bool(group[0].captions)}
                kind["digest"] = file_fingerprint(file)
                shards.append({"path": file.name, **kind, "rows": len(rows)})
    try:
        check_skipped(data.source, skipped, len(photos) + len(data.missing), max_skipped)
    except InputError:
        remove(folder)
        raise
    write_json(folder / SKIPPED, [entry._asdict() for entry in data.unlisted + skipped])
    manifest = {"format": FORMAT, "source_format": data.format, "skipped": len(data.unlisted + skipped)}
    write_json(folder / MANIFEST, manifest | {"shards": shards, "source_key": version_of(photos)})
    remove(folder / UNFINISHED)


def _stored_row(photo: Record) -> dict[str, object]:
    """Its bytes are known to decode, and to an upright picture."""
    picture = open_image(content := photo.content())
    if photo.rotation:
        picture.rotate(photo.rotation, expand=True).save(turned := io.BytesIO(), "JPEG", quality=95)
        content = turned.getvalue()
    return {name: getattr(photo, name) for name in _SCHEMA.names} | {"image": content}
