"""Offline PS3: each round of EM completes every partial caption, and then trains on the stored ones."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from raycap.data.shards import Shard
from raycap.files import read_lines, writing
from raycap.locations import Location
from raycap.models.captioner import Captioner
from raycap.training.completion import COLUMNS, Completed, Completer

_BATCH = 32


def completion_file(shard: Shard, folder: Location) -> Location:
    return folder / f"{shard.digest}.jsonl"


def complete_shard(
    completer: Completer,
    model: Captioner,
    shard: Shard,
    draw: int,
    folder: Location,
    count: Callable[[int], None] = lambda photos: None,
) -> None:
    """Write a JSON line for each image. A file that is there is finished work, and is kept."""
    if (path := completion_file(shard, folder)).exists():
        return
    table, lines = shard.read(COLUMNS), []
    table = table.take(list({name: row for row, name in enumerate(table["id"].to_pylist())}.values()))
    for start in range(0, len(table), _BATCH):
        rows = table.slice(start, _BATCH)
        images = rows.select(["id", "labels"]).to_pylist()
        demands, captions = completer.demands(rows, draw), completer(model, rows, draw)
        for image, demand, words in zip(images, demands, captions, strict=True):
            lines.append(
                image | {"mention": str(demand), "caption": None if words is None else " ".join(words)}
            )
        count(len(rows))
    with writing(path) as scratch:
        scratch.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")


@dataclass
class OfflineCompletions:
    """A batch of stored completions for each step."""

    batches: Iterator[pa.Table]
    complete_all: Callable[[int], Iterable[Location]]
    """Completes with today's weights for the numbered round, and gives the files. All workers call it."""
    steps_per_round: int
    step: int = 0
    _captions: dict[str, str | None] = field(default_factory=dict)

    def __next__(self) -> Completed:
        began = time.perf_counter()
        number, age = divmod(self.step, self.steps_per_round)
        if not age or not self._captions:
            files = self.complete_all(number)
            lines = (json.loads(line) for file in files for _, line in read_lines(file))
            self._captions = {line["id"]: line["caption"] for line in lines}
        rows = next(self.batches)
        texts = (self._captions[name] for name in rows["id"].to_pylist())
        self.step += 1
        captions = [None if text is None else text.split() for text in texts]
        return Completed(rows, captions, number, age, time.perf_counter() - began)

    def state_dict(self) -> dict[str, Any]:
        return {}  # the round's files are its state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
