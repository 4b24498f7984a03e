"""Raw photos to Parquet shards, with a Ray Data task for each shard."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import ray

from raycap.cluster.streams import numbered
from raycap.data.discovery import check_skipped
from raycap.data.prepared import write_manifest
from raycap.data.record import RawData, Skipped
from raycap.data.shards import Shard, group_into_shards, write_shard
from raycap.files import writing
from raycap.runs.events import Progress


def ingest(raw: RawData, folder: Path, max_skipped: float, show: Callable[[Progress], None]) -> None:
    """Write a prepared data set, which appears whole or not at all."""
    groups = [(name, ray.put(records)) for name, records in group_into_shards(raw.records).items()]
    with writing(folder) as scratch:

        def write(row: dict[str, Any]) -> dict[str, str]:
            name, records = groups[row["id"]]
            shard, skipped = write_shard(scratch / name, ray.get(records))
            return {"written": json.dumps([asdict(shard) | {"path": name}, skipped])}

        shards: list[Shard] = []
        damaged: list[Skipped] = []
        show(Progress("shards", 0, len(groups)))
        for row in numbered(len(groups)).map(write).iter_rows():
            shard, skipped = json.loads(row["written"])
            shards.append(Shard(**shard | {"path": Path(shard["path"])}))
            damaged += [Skipped(*entry) for entry in skipped]
            show(Progress("shards", len(shards), len(groups)))
        check_skipped(raw.source, raw.missing + damaged, len(raw.records) + len(raw.missing), max_skipped)
        write_manifest(scratch, raw.format, shards, raw.unlisted + raw.missing + damaged)
