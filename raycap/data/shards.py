"""Parquet shards: one row for each image, with the image file's bytes inside."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raycap.data.images import UnreadableImageError, stored_photo
from raycap.data.record import Record, Skipped, Split
from raycap.errors import InputError
from raycap.files import file_fingerprint, writing
from raycap.locations import Location, Uri

SHARD_ROWS = 256
SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("split", pa.string()),
        ("image", pa.binary()),
        ("captions", pa.list_(pa.string())),
        ("labels", pa.list_(pa.string())),
    ]
)


@dataclass(frozen=True)
class Shard:
    """A file whose rows share a split, and either all have captions or all have none."""

    path: Location
    split: Split
    captioned: bool
    rows: int
    digest: str

    def read(self, columns: Sequence[str]) -> pa.Table:
        return read_table(self.path, columns).slice(0, self.rows)


def column(shards: Sequence[Shard], name: str) -> Iterator[Any]:
    """One column's values, a shard at a time."""
    for shard in shards:
        yield from shard.read([name])[name].to_pylist()


def group_into_shards(records: Sequence[Record]) -> dict[str, list[Record]]:
    """File names, each with the records that go into it."""
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(record.split + ("" if record.captions else "-uncaptioned"), []).append(record)
    return {
        f"{name}-{start // SHARD_ROWS:05d}.parquet": group[start : start + SHARD_ROWS]
        for name, group in sorted(groups.items())
        for start in range(0, len(group), SHARD_ROWS)
    }


def write_shard(path: Location, records: Sequence[Record]) -> tuple[Shard, list[Skipped]]:
    """Store the records whose image decodes, and name the others."""
    rows, skipped = [], []
    for record in records:
        try:
            image = stored_photo(record)
        except (OSError, UnreadableImageError) as error:
            skipped.append(Skipped(record.id, record.file, str(error)))
        else:
            rows.append({name: getattr(record, name) for name in SCHEMA.names} | {"image": image})
    with writing(path) as scratch:
        _write(scratch, pa.Table.from_pylist(rows, SCHEMA))
        digest = file_fingerprint(scratch)
    return Shard(path, records[0].split, bool(records[0].captions), len(rows), digest), skipped


def read_table(path: Location, columns: Sequence[str]) -> pa.Table:
    try:
        with _open(path) as source:
            file = pq.ParquetFile(source, pre_buffer=isinstance(path, Uri))
            return file.read(list(columns), use_threads=False)
    except (OSError, pa.ArrowInvalid) as error:
        if not _is_damage(error, path):
            raise
        raise InputError(
            f"{path}: is missing, cut short or damaged; copy it again, or delete its folder so that "
            "raycap makes it anew."
        ) from None


def is_whole(path: Location) -> bool:
    """Whether a Parquet file is there and not cut short. Only its footer is read."""
    try:
        with _open(path) as source:
            pq.read_metadata(source)
    except (OSError, pa.ArrowInvalid) as error:
        if not _is_damage(error, path):
            raise
        return False
    return True


def _open(path: Location) -> Any:
    return path.open("rb") if isinstance(path, Uri) else pa.OSFile(str(path))


def _is_damage(error: Exception, path: Location) -> bool:
    """Arrow reports bad bytes as an OSError with no number, as it does a storage server's failure."""
    if isinstance(error, pa.ArrowInvalid | FileNotFoundError):
        return True
    if isinstance(path, Uri):
        return "thrift" in str(error).lower()
    return getattr(error, "errno", None) is None


def write_table(path: Location, table: pa.Table) -> None:
    with writing(path) as scratch:
        _write(scratch, table)


def _write(file: Path, table: pa.Table) -> None:
    # JPEG bytes and features hardly compress, and streams read them many times.
    pq.write_table(table, file, compression="none", use_dictionary=False, write_statistics=False)
