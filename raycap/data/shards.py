"""What a stage reads: shards of photos with their texts and features, in an order that a seed decides."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raycap.errors import InputError
from raycap.files import writing
from raycap.locations import Location, Uri, retried

T = TypeVar("T")

SHARD_ROWS = 256
SHARD_BYTES = 64 << 20
GROUP_ROWS = 8
"""A file of the store can be read this many rows at a time."""
TEXTS = pa.schema({"id": pa.string(), "captions": pa.list_(pa.string()), "labels": pa.list_(pa.string())})
ALL_TEXTS = pa.schema([*TEXTS, ("facts", pa.list_(pa.string()))])
SHARD_SCHEMA = pa.schema([*ALL_TEXTS, ("pack", pa.string()), ("row", pa.int32())])
"""A shard's file has each photo's texts, and the place of its features in the store."""
FILE_THREADS = 16
"""So many small files are read or written at once, since each costs an object store several requests."""
_SHARDS_PER_WINDOW = 4


@dataclass(frozen=True)
class Shard:
    """Some photos' texts, and pointers to their features.

    Text comes from the shard's own file alone, so a caption that was left out of that cannot be read.
    """

    path: Location
    store: Location
    """The folder of the packs that hold the features."""
    rows: int
    size: int
    """The size of its features in bytes."""
    digest: str
    """A hash that depends on its texts, photos and encoder, and not on where they lie."""

    def read(self, columns: Sequence[str], start: int = 0, count: int | None = None) -> pa.Table:
        """Read these columns, of texts or of features, for `count` rows from `start` on."""
        table = read_table(self.path, SHARD_SCHEMA.names).slice(0, self.rows).slice(start, count)
        feature_columns = [name for name in columns if name not in ALL_TEXTS.names]
        if feature_columns:
            features = self._read_features(
                table["pack"].to_pylist(), table["row"].to_pylist(), feature_columns
            )
            for name in feature_columns:
                table = table.append_column(name, features[name])
        return table.select(list(columns))

    def _read_features(self, packs: list[str], rows: list[int], columns: list[str]) -> pa.Table:
        """Read the given row of each given pack, and load only the row groups that hold those rows."""
        groups_by_pack = defaultdict(set)
        for pack, row in zip(packs, rows, strict=True):
            groups_by_pack[pack].add(row // GROUP_ROWS)

        tables = []
        loaded_rows = 0
        group_starts = {}  # where each row group begins among all loaded rows
        for pack in sorted(groups_by_pack):
            groups = sorted(groups_by_pack[pack])
            for position, group in enumerate(groups):
                group_starts[pack, group] = loaded_rows + position * GROUP_ROWS
            table = read_table(self.store / pack, columns, groups)
            tables.append(table)
            loaded_rows += len(table)

        indices = []
        for pack, row in zip(packs, rows, strict=True):
            group, row_in_group = divmod(row, GROUP_ROWS)
            indices.append(group_starts[pack, group] + row_in_group)
        return pa.concat_tables(tables).take(indices)


Shards = tuple[Shard, ...]


def column(shards: Sequence[Shard], name: str) -> Iterator[Any]:
    """Yield one column's values, reading a few shards at a time."""
    with ThreadPoolExecutor(FILE_THREADS) as threads:
        for start in range(0, len(shards), FILE_THREADS):
            for table in threads.map(lambda shard: shard.read([name]), shards[start : start + FILE_THREADS]):
                yield from table[name].to_pylist()


def read_table(path: Location, columns: Sequence[str], groups: list[int] | None = None) -> pa.Table:
    """Read columns of one of raycap's Parquet files, from these row groups or from all."""

    def read(file: pq.ParquetFile) -> pa.Table:
        return file.read_row_groups(groups or range(file.num_row_groups), list(columns), use_threads=False)

    return _from_parquet(path, read)


def read_footer(path: Location) -> dict[bytes, bytes] | None:
    """Return a Parquet file's metadata, or None if the file is missing or cut short."""
    try:
        return _from_parquet(path, lambda file: file.metadata.metadata or {})
    except DamagedDataError:
        return None


def write_table(path: Location, table: pa.Table, group_rows: int | None = None) -> None:
    """Write a Parquet file uncompressed: JPEG bytes and features hardly shrink, and are read often."""
    with writing(path) as scratch:
        pq.write_table(
            table, scratch, group_rows, compression="none", use_dictionary=False, write_statistics=False
        )


class DamagedDataError(InputError):
    """A Parquet file of raycap's own is missing or cut short."""


def _from_parquet(path: Location, read: Callable[[pq.ParquetFile], T]) -> T:
    def open_and_read() -> T:
        source = path.open("rb") if isinstance(path, Uri) else pa.OSFile(str(path))
        with source:
            return read(pq.ParquetFile(source, pre_buffer=isinstance(path, Uri)))

    try:
        return retried(open_and_read, path)
    except (OSError, pa.ArrowInvalid) as error:
        if not _is_damage(error, path):
            raise
        raise DamagedDataError(
            f"{path}: is missing, cut short or damaged; copy it again, or delete its folder so that "
            "raycap makes it anew."
        ) from None


def _is_damage(error: Exception, path: Location) -> bool:
    """Tell bad bytes from a failure of the storage. Arrow may report either as an OSError with no number."""
    if isinstance(error, pa.ArrowInvalid | FileNotFoundError):
        return True
    if isinstance(path, Uri):
        # Parquet's headers are in Thrift, so that word marks a fault of the parser.
        return "thrift" in str(error).lower()
    return getattr(error, "errno", None) is None


class Window(NamedTuple):
    """A few shards that are read together, and whose rows are shuffled together."""

    number: int
    """Its place in the stream, which seeds its shuffle."""
    shards: tuple[int, ...]
    """The indices of its shards."""
    rows: int
    """How many of the shuffled rows the stream takes."""
    skipped: int = 0
    """How many of those were trained on before a resume."""


@dataclass(frozen=True)
class Stream:
    """Exactly `steps` batches, from as many passes over the shards as that takes.

    Each pass shuffles the shards and then the rows within each window, so every row comes once a
    pass and no reader holds more than a window.
    """

    shards: Shards
    columns: tuple[str, ...]
    steps: int
    batch_size: int
    seed: int
    start: int = 0
    """The number of batches that are left out at the start, since they were trained on before."""

    def windows(self) -> Iterator[Window]:
        """Yield the windows that still have rows to train on."""
        rows_left = self.steps * self.batch_size
        rows_to_skip = self.start * self.batch_size
        shard_groups = self._shuffled_shard_groups()
        number = 0
        while rows_left:
            group = next(shard_groups)
            rows = min(rows_left, sum(self.shards[index].rows for index in group))
            if not rows:
                continue
            if rows_to_skip < rows:
                yield Window(number, group, rows, rows_to_skip)
            number += 1
            rows_left -= rows
            rows_to_skip = max(rows_to_skip - rows, 0)

    def _shuffled_shard_groups(self) -> Iterator[tuple[int, ...]]:
        """Yield the shards' indices a window at a time, pass after pass, without end."""
        generator = np.random.default_rng(self.seed)
        windows_per_pass = math.ceil(len(self.shards) / _SHARDS_PER_WINDOW)
        while True:
            order = generator.permutation(len(self.shards))
            for group in np.array_split(order, windows_per_pass):
                yield tuple(group.tolist())

    def loads(self) -> Iterator[list[Window]]:
        """Group the windows for one Ray task each. Small ones share a task, which costs more than a step."""
        row_bytes = max(shard.size // shard.rows for shard in self.shards)
        rows_of_full_shard = min(SHARD_ROWS, SHARD_BYTES // row_bytes)
        max_rows = _SHARDS_PER_WINDOW * rows_of_full_shard
        load: list[Window] = []
        load_rows = 0
        for window in self.windows():
            if load and load_rows + window.rows > max_rows:
                yield load
                load = []
                load_rows = 0
            load.append(window)
            load_rows += window.rows
        if load:
            yield load

    def read(self, window: Window, *more: Window) -> pa.Table:
        """Return these windows' rows in training order. A shard that several windows share is read once."""
        windows = (window, *more)
        shard_indices = {index for window in windows for index in window.shards}
        tables = {index: self.shards[index].read(self.columns) for index in shard_indices}
        parts = []
        for window in windows:
            table = pa.concat_tables(tables[index] for index in window.shards)
            generator = np.random.default_rng((self.seed, window.number))
            order = generator.permutation(len(table))
            parts.append(table.take(order[window.skipped : window.rows]))
        return pa.concat_tables(parts)
