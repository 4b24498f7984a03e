"""Some rows of a shard, with other text. The large columns stay where they are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from raycap.data.shards import SCHEMA, Shard, is_whole, read_table, write_table
from raycap.files import fingerprint
from raycap.locations import Location


class Texts(NamedTuple):
    id: str
    captions: Sequence[str]
    labels: Sequence[str]


_SCHEMA = pa.schema([("row", pa.int32()), *(SCHEMA.field(name) for name in Texts._fields)])


@dataclass(frozen=True)
class Selection(Shard):
    """Text comes from its own file alone, so a caption that was left out of it cannot be read."""

    arrays: Location

    def read(self, columns: Sequence[str]) -> pa.Table:
        table = read_table(self.path, _SCHEMA.names).slice(0, self.rows)
        if others := [name for name in columns if name not in _SCHEMA.names]:
            arrays = read_table(self.arrays, others).take(table["row"])
            for name in others:
                table = table.append_column(name, arrays[name])
        return table.select(list(columns))


def shard_texts(shard: Shard) -> list[Texts]:
    return [Texts(**row) for row in shard.read(Texts._fields).to_pylist()]


def select(
    shards: Sequence[Shard],
    rewrite: Callable[[Texts], Texts | None],
    folder: Location,
    repeats: Callable[[Texts], int] | None = None,
) -> tuple[Selection, ...]:
    """The rows for which `rewrite` gives new text, each `repeats` times. Content names the files."""
    selections = []
    for shard in shards:
        rewritten = enumerate(map(rewrite, shard_texts(shard)))
        if rows := [
            {"row": row, **texts._asdict()}
            for row, texts in rewritten
            if texts
            for _ in range(repeats(texts) if repeats else 1)
        ]:
            digest = fingerprint([shard.path.parent.name, shard.path.name, rows])
            path = folder / f"{digest}.parquet"
            if not is_whole(path):
                write_table(path, pa.Table.from_pylist(rows, _SCHEMA))
            captioned = bool(rows[0]["captions"])
            selections.append(Selection(path, shard.split, captioned, len(rows), digest, shard.path))
    return tuple(selections)
