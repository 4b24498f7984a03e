"""Backbone features from a Ray Data actor pool, cached for each shard by its content."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
import torch

from raycap.cluster.plan import Slots
from raycap.cluster.process import take_slot
from raycap.cluster.streams import numbered
from raycap.data.shards import SCHEMA, Shard, write_table
from raycap.files import fingerprint
from raycap.runs.events import Progress
from raycap.runs.home import cache
from raycap.training.features import FORMAT, Extractor, FeatureRecipe


class _ShardExtractor:
    def __init__(self, recipe: FeatureRecipe, work: list[tuple[Shard, Path]], slots: Slots) -> None:
        take_slot(slots)
        self.extract = Extractor(recipe, torch.device("cuda" if slots.gpus else "cpu"))
        self.work = work

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        for index in batch["id"]:
            shard, target = self.work[index]
            write_table(target, self.extract(shard.read(SCHEMA.names)))
        return batch


def feature_shards(
    shards: Sequence[Shard], recipe: FeatureRecipe, slots: Slots, show: Callable[[Progress], None]
) -> tuple[Shard, ...]:
    """For each shard, the shard with its features. Only those not in the cache are computed."""
    folder = cache("features", fingerprint([FORMAT, recipe.model_dump()]))
    featured = [replace(shard, path=folder / f"{shard.digest}-{shard.rows}.parquet") for shard in shards]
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
            done += work[batch["id"][0]][0].rows
            show(Progress("features", done, total))
    return tuple(featured)
