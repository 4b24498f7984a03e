"""A prepared data set: Parquet files with the photos and their keys, and the manifest that lists them."""

import io
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa

from raycap.data.images import SEEN_SIDE, open_image
from raycap.data.readers.entries import Entry
from raycap.data.record import (
    DataSet,
    Record,
    Records,
    Skipped,
    check_skipped,
    each_readable,
    key_of,
    version_of,
)
from raycap.data.settings import SCENES
from raycap.data.shards import (
    FILE_THREADS,
    SHARD_BYTES,
    SHARD_ROWS,
    TEXTS,
    DamagedDataError,
    read_table,
    write_table,
)
from raycap.errors import InputError
from raycap.files import check_format, file_fingerprint, read_json, write_json
from raycap.locations import Location, Stamp, remove, stamps

FORMAT = 1
PREPARED = "Prepared"
MANIFEST = "raycap-data.json"
SKIPPED = "skipped.json"
UNFINISHED = "raycap-unfinished.json"
"""This file marks a folder that is being written, so that the next try may delete the folder."""
_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "split": pa.string(),
        "image": pa.binary(),
        "captions": pa.list_(pa.string()),
        "labels": pa.list_(pa.string()),
        "key": pa.string(),
    }
)
_WITHOUT_KEYS = (
    "it is from an earlier release or was edited, so every job hashes its photos; `raycap prepare` with "
    "--out makes a copy that holds their keys"
)
_PHOTOS_READ_AT_ONCE = 16
_image_cache_lock = threading.Lock()


class _StoredPhoto(NamedTuple):
    """A photo's place in a prepared data set."""

    file: Location
    digest: str
    row: int
    key: str
    """It is empty if the file holds none that can be trusted."""

    def read_bytes(self) -> bytes:
        with _image_cache_lock:  # or several threads would each load the same file
            content: bytes = _images_in(self.file, self.digest)[self.row].as_py()
        if self.key and key_of(content) != self.key:
            raise DamagedDataError(
                f"{self.file}: the photo in row {self.row + 1} is not the one that was prepared; copy the "
                "file again, or prepare the data anew."
            )
        return content


@lru_cache(maxsize=2)  # photos are read in their order
def _images_in(file: Location, digest: str) -> pa.ChunkedArray:
    """Load a file's photos. `digest` is only part of the cache's key, so that a new file is loaded anew."""
    return read_table(file, ["image"])["image"]


def is_prepared(folder: Location) -> bool:
    return (folder / MANIFEST).is_file()


def is_prepared_from(folder: Location, photos: Records) -> bool:
    return is_prepared(folder) and read_json(folder / MANIFEST).get("source_key") == version_of(photos)


def is_known_to_decode(photo: Record) -> bool:
    """Preparing decodes each photo, and its key vouches that the bytes are still the same."""
    return isinstance(photo.image, _StoredPhoto) and bool(photo.image.key)


def read_prepared(folder: Location) -> DataSet:
    """Read the texts and the keys, and no photo."""
    manifest = Entry.read(folder / MANIFEST)
    check_format(manifest.path, int(manifest.number("format")), FORMAT)
    shards = list(manifest.entries("shards"))
    files = [folder / shard.text("path") for shard in shards]
    file_stamps = map(stamps(files).get, files)
    with ThreadPoolExecutor(FILE_THREADS) as threads:
        records = [
            record for part in threads.map(_read_records, files, shards, file_stamps) for record in part
        ]
    skipped = [
        Skipped(entry.text("id"), entry.text("file"), entry.text("reason"))
        for entry in Entry.read(folder / SKIPPED).entries()
    ]
    source_format = manifest.text("source_format")
    shown_format = SCENES if source_format == SCENES else f"{PREPARED} from {source_format}"
    notes = [] if all(record.key for record in records) else [_WITHOUT_KEYS]
    return DataSet(shown_format, str(folder), records, unlisted=skipped, notes=notes)


def _read_records(file: Location, shard: Entry, stamp: Stamp | None) -> list[Record]:
    """A file's keys count only while it has the size that it was written with, which the manifest gives."""
    has_keys = bool(stamp and shard.has("bytes") and shard.number("bytes") == stamp.st_size)
    columns = ["split", *TEXTS.names, "key"] if has_keys else ["split", *TEXTS.names]
    digest = shard.text("digest")
    records = []
    for index, row in enumerate(read_table(file, columns).to_pylist()):
        key = row.get("key", "")
        image = _StoredPhoto(file, digest, index, key)
        captions, labels = tuple(row["captions"]), tuple(row["labels"])
        records.append(Record(row["id"], image, row["split"], captions, labels, key=key))
    return records


def write_prepared(data: DataSet, photos: Records, folder: Location, max_skipped: float) -> None:
    """Write the photos into `folder`. The manifest comes last, so an unfinished folder is never read."""
    if (folder / UNFINISHED).exists():
        remove(folder)
    write_json(folder / UNFINISHED, {"source": data.source})
    shards, unreadable = _write_shards(photos, folder)
    lost = data.missing + unreadable
    try:
        check_skipped(data.source, lost, len(photos) + len(data.missing), max_skipped)
    except InputError:
        remove(folder)
        raise
    skipped = data.unlisted + lost
    write_json(folder / SKIPPED, [entry._asdict() for entry in skipped])
    manifest = {
        "format": FORMAT,
        "source_format": data.format.removeprefix(f"{PREPARED} from "),
        "skipped": len(skipped),
        "shards": shards,
        "source_key": version_of(photos),
    }
    write_json(folder / MANIFEST, manifest)
    remove(folder / UNFINISHED)


def _write_shards(photos: Records, folder: Location) -> tuple[list[dict[str, Any]], list[Skipped]]:
    """Write the Parquet files. Return their entries for the manifest, and the photos that cannot be read."""
    groups = defaultdict(list)
    for photo in photos:
        name = photo.split if photo.captions else f"{photo.split}-uncaptioned"
        groups[name].append(photo)
    shards = []
    unreadable: list[Skipped] = []
    for name, group in sorted(groups.items()):
        for number, rows in enumerate(_rows_of_each_shard(group, unreadable)):
            file = folder / f"{name}-{number:05d}.parquet"
            write_table(file, pa.Table.from_pylist(rows, _SCHEMA))
            entry = {
                "path": file.name,
                "split": group[0].split,
                "captioned": bool(group[0].captions),
                "digest": file_fingerprint(file),
                "bytes": file.stat().st_size,
                "rows": len(rows),
            }
            shards.append(entry)
    return shards, unreadable


def _rows_of_each_shard(photos: Records, unreadable: list[Skipped]) -> Iterator[list[dict[str, Any]]]:
    """Yield as many rows at a time as one file may hold. Photos that cannot be read join `unreadable`."""
    shard: list[dict[str, Any]] = []
    shard_bytes = 0
    for start in range(0, len(photos), _PHOTOS_READ_AT_ONCE):
        rows, skipped = each_readable(photos[start : start + _PHOTOS_READ_AT_ONCE], _stored_row)
        unreadable.extend(skipped)
        for row in rows:
            is_full = len(shard) == SHARD_ROWS or shard_bytes + len(row["image"]) > SHARD_BYTES
            if shard and is_full:
                yield shard
                shard = []
                shard_bytes = 0
            shard.append(row)
            shard_bytes += len(row["image"])
    if shard:
        yield shard


def _stored_row(photo: Record) -> dict[str, Any]:
    """Return a photo's row, with bytes that are known to decode to an upright picture."""
    content = photo.content()
    if photo.rotation:
        upright = io.BytesIO()
        open_image(content).rotate(photo.rotation, expand=True).save(upright, "JPEG", quality=95)
        content = upright.getvalue()
    else:
        open_image(content, SEEN_SIDE)  # it raises if the photo is damaged
    return {
        "id": photo.id,
        "split": photo.split,
        "image": content,
        "captions": photo.captions,
        "labels": photo.labels,
        "key": key_of(content),
    }
