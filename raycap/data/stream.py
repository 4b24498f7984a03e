"""The order in which a stage sees its rows, as a pure function of the shards and a seed."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raycap.data.shards import SHARD_ROWS, Shard

_SHARDS_PER_WINDOW = 4
_ROWS_PER_LOAD = _SHARDS_PER_WINDOW * SHARD_ROWS


class Window(NamedTuple):
    """A few shards that are read together and shuffled, and how many of their rows are used."""

    number: int
    shards: tuple[int, ...]
    rows: int
    skipped: int = 0
    """Of those, how many were used before a resume."""


@dataclass(frozen=True)
class Stream:
    """Exactly `steps` batches, from as many passes over the shards as that takes.

    Each pass shuffles the shards and then the rows within each window, so every row comes once a
    pass and no reader holds more than a window.
    """

    shards: tuple[Shard, ...]
    columns: tuple[str, ...]
    steps: int
    batch_size: int
    seed: int
    start: int = 0
    """Batches that are left out, since they were trained on before."""

    def windows(self) -> Iterator[Window]:
        wanted, skipped = self.steps * self.batch_size, self.start * self.batch_size
        chance = np.random.default_rng(self.seed)
        numbers = count()
        while wanted:
            order = chance.permutation(len(self.shards))
            for group in np.array_split(order, -(-len(order) // _SHARDS_PER_WINDOW)):
                if rows := min(wanted, sum(self.shards[index].rows for index in group)):
                    window = Window(next(numbers), tuple(group.tolist()), rows, skipped)
                    if skipped < rows:
                        yield window
                    wanted, skipped = wanted - rows, max(skipped - rows, 0)

    def loads(self) -> Iterator[list[Window]]:
        """Windows for one task each. Small ones share a task, which costs more than a step on them."""
        load: list[Window] = []
        room = _ROWS_PER_LOAD
        for window in self.windows():
            if load and window.rows > room:
                yield load
                load, room = [], _ROWS_PER_LOAD
            load.append(window)
            room -= window.rows
        yield from filter(None, [load])

    def read(self, window: Window, *more: Window) -> pa.Table:
        windows = (window, *more)
        wanted = {index for window in windows for index in window.shards}
        tables = {index: self.shards[index].read(self.columns) for index in wanted}
        parts = []
        for window in windows:
            table = pa.concat_tables(tables[index] for index in window.shards)
            order = np.random.default_rng((self.seed, window.number)).permutation(len(table))
            parts.append(table.take(order[window.skipped : window.rows]))
        return pa.concat_tables(parts)
