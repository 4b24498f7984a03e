"""Passes of a network over shards, on a Ray Data actor pool. Each shard's result is cached."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa
import ray
import torch
from ray.util.queue import Queue

from raycap.cluster.nodes import on_node
from raycap.cluster.plan import Plan, Slots
from raycap.cluster.process import take_slot
from raycap.cluster.streams import attempt, each_in_a_task, numbered, outcome
from raycap.data.bottom_up import BottomUp
from raycap.data.shards import Shard, is_whole, write_table
from raycap.locations import Location
from raycap.runs.events import Progress
from raycap.runs.home import cache
from raycap.training.features import given_features

_SECONDS_BETWEEN_COUNTS = 0.5


class Pass(NamedTuple):
    title: str
    columns: Sequence[str]
    build: Callable[[torch.device], Callable[[pa.Table, Callable[[int], None]], pa.Table]]
    """Gives the function from a shard's columns to its new ones, which counts the photos as it goes."""
    folder: Location


class _ShardExtractor:
    def __init__(self, task: Pass, work: list[tuple[Shard, Location]], slots: Slots, counts: Queue) -> None:
        take_slot(slots)
        self.extract = task.build(torch.device("cuda" if slots.gpus else "cpu"))
        self.columns, self.work, self.counts = task.columns, work, counts

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return batch | {"answer": [attempt(self._write, number) for number in batch["id"]]}

    def _write(self, number: int) -> None:
        shard, target = self.work[number]
        write_table(target, self.extract(shard.read(self.columns), self.counts.put))


def passed_shards(
    shards: Sequence[Shard], task: Pass, plan: Plan, show: Callable[[Progress], None]
) -> tuple[Shard, ...]:
    """For each shard, the shard with its new columns. Only those not in the cache are computed."""
    featured = in_folder(shards, task.folder)
    work = missing(shards, featured)
    if not work:
        return featured
    # Many narrow actors would wait for the largest of a few shards.
    few = len(work) <= 2 * plan.extractors.count and not plan.extractors.gpus
    slots = plan.trainers if few and plan.trainers.threads >= plan.extractors.count else plan.extractors
    with _counting(task.title, sum(shard.rows for shard, _ in work), show) as counts:
        finished = numbered(len(work)).map_batches(
            _ShardExtractor,
            fn_constructor_args=(task, work, slots, counts),
            compute=ray.data.ActorPoolStrategy(
                size=min(slots.count, len(work)), max_tasks_in_flight_per_actor=1
            ),
            batch_size=1,
            num_cpus=slots.cpus,
            num_gpus=slots.gpus,
        )
        for batch in finished.iter_batches(batch_size=1, prefetch_batches=0):
            outcome(batch["answer"][0])
    return featured


@contextmanager
def _counting(title: str, total: int, show: Callable[[Progress], None]) -> Iterator[Queue]:
    """A queue for counts of photos, since a shard may take minutes."""
    show(Progress(title, 0, total))
    counts, stopped = Queue(actor_options=on_node()), threading.Event()

    def relay() -> None:
        done = 0
        while not stopped.wait(_SECONDS_BETWEEN_COUNTS):
            done += sum(counts.get_nowait_batch(counts.size()))
            if 0 < done < total:
                show(Progress(title, done, total))

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield counts
    finally:
        stopped.set()
        thread.join()
    counts.shutdown()
    show(Progress(title, total, total))


def missing(shards: Sequence[Shard], featured: Sequence[Shard]) -> list[tuple[Shard, Location]]:
    """Two data sets may hold the same shard."""
    targets = {new.path: shard for shard, new in zip(shards, featured, strict=True)}
    return [(shard, path) for path, shard in targets.items() if not is_whole(path)]


def given_feature_shards(
    shards: Sequence[Shard], source: BottomUp, show: Callable[[Progress], None]
) -> tuple[Shard, ...]:
    """The same for a user's bottom-up features, with a Ray Data task for each shard."""
    featured = in_folder(shards, cache("features", f"bottom-up-{source.version}"))
    work = missing(shards, featured)
    shared = ray.put(source)

    def convert(number: int) -> None:
        shard, target = work[number]
        write_table(target, given_features(shard.read(["id", "captions", "labels"]), ray.get(shared)))

    if work:
        show(Progress("features", 0, len(work)))
        for done, _ in enumerate(each_in_a_task(len(work), convert), start=1):
            show(Progress("features", done, len(work)))
    return featured


def in_folder(shards: Sequence[Shard], folder: Location) -> tuple[Shard, ...]:
    return tuple(
        Shard(folder / f"{own.digest}-{own.rows}.parquet", own.split, own.captioned, own.rows, own.digest)
        for own in shards
    )
