"""Backbone features from a Ray Data actor pool, cached for each shard by its content."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import ray
import torch

from raycap.cluster.plan import Slots
from raycap.cluster.process import take_slot
from raycap.cluster.streams import attempt, each_in_a_task, numbered, outcome
from raycap.data.bottom_up import BottomUp
from raycap.data.shards import SCHEMA, Shard, write_table
from raycap.locations import Location
from raycap.runs.events import Progress
from raycap.runs.home import cache
from raycap.training.features import Extractor, FeatureRecipe, given_features


class _ShardExtractor:
    def __init__(self, recipe: FeatureRecipe, work: list[tuple[Shard, Location]], slots: Slots) -> None:
        take_slot(slots)
        self.extract = Extractor(recipe, torch.device("cuda" if slots.gpus else "cpu"))
        self.work = work

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return batch | {"answer": [attempt(self._write, number) for number in batch["id"]]}

    def _write(self, number: int) -> None:
        shard, target = self.work[number]
        write_table(target, self.extract(shard.read(SCHEMA.names)))


def feature_shards(
    shards: Sequence[Shard], recipe: FeatureRecipe, slots: Slots, show: Callable[[Progress], None]
) -> tuple[Shard, ...]:
    """For each shard, the shard with its features. Only those not in the cache are computed."""
    folder = cache("features", recipe.name)
    featured = _in_folder(shards, folder)
    work = [(shard, new.path) for shard, new in zip(shards, featured, strict=True) if not new.path.exists()]
    if work:
        done, total = 0, sum(shard.rows for shard, _ in work)
        show(Progress("features", done, total))
        finished = numbered(len(work)).map_batches(
            _ShardExtractor,
            fn_constructor_args=(recipe, work, slots),
            compute=ray.data.ActorPoolStrategy(
                size=min(slots.count, len(work)), max_tasks_in_flight_per_actor=1
            ),
            batch_size=1,
            num_cpus=slots.cpus,
            num_gpus=slots.gpus,
        )
        for batch in finished.iter_batches(batch_size=1, prefetch_batches=0):
            outcome(batch["answer"][0])
            done += work[batch["id"][0]][0].rows
            show(Progress("features", done, total))
    return featured


def given_feature_shards(
    shards: Sequence[Shard], source: BottomUp, show: Callable[[Progress], None]
) -> tuple[Shard, ...]:
    """The same for a user's bottom-up features, with a Ray Data task for each shard."""
    featured = _in_folder(shards, cache("features", f"bottom-up-{source.version}"))
    work = [(shard, new.path) for shard, new in zip(shards, featured, strict=True) if not new.path.exists()]
    shared = ray.put(source)

    def convert(number: int) -> None:
        shard, target = work[number]
        write_table(target, given_features(shard.read(["id", "captions", "labels"]), ray.get(shared)))

    if work:
        show(Progress("features", 0, len(work)))
        for done, _ in enumerate(each_in_a_task(len(work), convert), start=1):
            show(Progress("features", done, len(work)))
    return featured


def _in_folder(shards: Sequence[Shard], folder: Location) -> tuple[Shard, ...]:
    return tuple(replace(shard, path=folder / f"{shard.digest}-{shard.rows}.parquet") for shard in shards)
