"""Raw photos to Parquet shards, with a Ray Data task for each shard."""

from collections.abc import Callable
from dataclasses import asdict

import ray

from raycap.cluster.streams import each_in_a_task
from raycap.data.discovery import check_skipped
from raycap.data.prepared import UNFINISHED, source_key, write_manifest
from raycap.data.record import RawData, Skipped
from raycap.data.shards import Shard, group_into_shards, write_shard
from raycap.errors import InputError
from raycap.files import write_json
from raycap.locations import Location, remove
from raycap.runs.events import Progress


def ingest(raw: RawData, folder: Location, max_skipped: float, show: Callable[[Progress], None]) -> None:
    """Write a prepared data set. Its manifest comes last, so a folder without one counts for nothing."""
    if (folder / UNFINISHED).exists():
        remove(folder)
    elif any(not file.name.startswith(f".{UNFINISHED}") for file in folder.glob("*")):
        raise InputError(f"{folder}: holds other files; give an empty folder.")
    write_json(folder / UNFINISHED, {"source": raw.source})
    try:
        shards, damaged = _write_shards(raw, folder, show)
        check_skipped(raw.source, raw.missing + damaged, len(raw.records) + len(raw.missing), max_skipped)
    except InputError:
        remove(folder)
        raise
    write_manifest(folder, raw.format, shards, raw.unlisted + raw.missing + damaged, source_key(raw))
    remove(folder / UNFINISHED)


def _write_shards(
    raw: RawData, folder: Location, show: Callable[[Progress], None]
) -> tuple[list[Shard], list[Skipped]]:
    groups = [(name, ray.put(records)) for name, records in group_into_shards(raw.records).items()]

    def write(number: int) -> object:
        name, records = groups[number]
        shard, skipped = write_shard(folder / name, ray.get(records))
        return [asdict(shard) | {"path": name}, skipped]

    shards: list[Shard] = []
    damaged: list[Skipped] = []
    show(Progress("shards", 0, len(groups)))
    for shard, skipped in each_in_a_task(len(groups), write):
        shards.append(Shard(**shard | {"path": folder / shard["path"]}))
        damaged += [Skipped(*entry) for entry in skipped]
        show(Progress("shards", len(shards), len(groups)))
    return shards, damaged
