"""Caption each validation image exactly once, whatever the number of workers."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from raycap.data.shards import Shard
from raycap.models.trained import TrainedModel
from raycap.training.features import Collator
from raycap.training.peers import gather, worker_count, worker_rank

_BATCH = 32


def own_batches(shards: Sequence[Shard], columns: Sequence[str]) -> Iterator[pa.Table]:
    """This worker's share of the batches, which may be none. Ray Train's equal split would drop rows."""
    for shard in shards[worker_rank() :: worker_count()]:
        rows = shard.read(columns)
        for start in range(0, len(rows), _BATCH):
            yield rows.slice(start, _BATCH)


def caption_shards(model: TrainedModel, shards: Sequence[Shard], collate: Collator) -> dict[str, str]:
    """Captions by image id, on every worker."""
    captions: list[tuple[str, str]] = []
    for rows in own_batches(shards, ["id", "features"]):
        texts = model.caption_features(collate.regions(rows, "features"))
        captions += zip(rows["id"].to_pylist(), texts, strict=True)
    return dict(sorted(gather(captions)))
