"""The feature store: what a network made of each photo, under the photo's key, so that it is made once."""

import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from raycap.data.colours import profile_of
from raycap.data.images import from_header
from raycap.data.record import Record, Records
from raycap.data.shards import (
    ALL_TEXTS,
    FILE_THREADS,
    GROUP_ROWS,
    SHARD_BYTES,
    SHARD_ROWS,
    SHARD_SCHEMA,
    Shard,
    Shards,
    read_footer,
    write_table,
)
from raycap.files import fingerprint
from raycap.home import cache
from raycap.locations import Location, matching

_INDEX_KEY = b"raycap_sizes"
"""Under this name a pack's footer lists the key and the size of each row."""
_SRGB_KEY = b"raycap_srgb"
"""Marks a pack whose photos were converted to sRGB. In any other, those with a profile had wrong colours."""


class Place(NamedTuple):
    """Where a photo's features are in the store."""

    pack: str
    row: int
    size: int
    """The row's size in bytes."""


class _Index(NamedTuple):
    """What a pack's footer says."""

    rows: list[tuple[str, int]]
    """The key and the size of each row."""
    is_srgb: bool


def picture_key(photo: Record) -> str:
    """Identify the picture that a network sees: the file's bytes, and how they are turned."""
    return f"{photo.key}-{photo.rotation}" if photo.rotation else photo.key


@dataclass(frozen=True)
class Store:
    """A folder of packs, which are Parquet files whose footer lists the keys of their rows."""

    folder: Location
    """Its name is a hash of all that decides a row besides the photo, such as the network."""
    key: Callable[[Record], str] = picture_key
    places: dict[str, Place] = field(default_factory=dict)
    """The places of the photos that `holding` has looked up, by key."""

    def holding(self, photos: Iterable[Record]) -> "Store":
        """Return this store with the places of those of the photos that it holds."""
        wanted = {self.key(photo): photo for photo in photos}
        packs = matching(self.folder, "*.parquet")
        places: dict[str, Place] = {}
        unconverted: dict[str, Place] = {}
        with ThreadPoolExecutor(FILE_THREADS) as threads:
            for pack, index in zip(packs, threads.map(_read_index, packs), strict=True):
                found = places if index.is_srgb else unconverted
                for row, (key, size) in enumerate(index.rows):
                    if key in wanted:
                        found[key] = Place(pack.name, row, size)
        for key, place in unconverted.items():
            if key not in places and not _may_have_a_profile(wanted[key]):
                places[key] = place
        return replace(self, places=places)

    def lacking(self, photos: Iterable[Record]) -> list[Record]:
        """Return the photos that have no place, one for each key."""
        by_key = {self.key(photo): photo for photo in photos}
        return [photo for key, photo in by_key.items() if key not in self.places]

    def add(self, photos: Records, batches: Iterable[pa.Table]) -> int:
        """Store batches that have a row for each of the photos, in their order. Return the photos' number."""
        keys = map(self.key, photos)
        for pack in _joined_into_packs(batches):
            index = [(next(keys), pack.slice(row, 1).nbytes) for row in range(len(pack))]
            indexed_pack = pack.replace_schema_metadata({_INDEX_KEY: json.dumps(index), _SRGB_KEY: b"1"})
            write_table(self.folder / f"{fingerprint(index)}.parquet", indexed_pack, GROUP_ROWS)
        return len(photos)

    def shards(self, photos: Iterable[Record]) -> Shards:
        """Cut the photos into shards, in their order and with their texts. Those not stored are left out."""
        groups: list[list[Record]] = []
        group_bytes = 0
        for photo in photos:
            place = self.places.get(self.key(photo))
            if place is None:
                continue
            if not groups or len(groups[-1]) == SHARD_ROWS or group_bytes + place.size > SHARD_BYTES:
                groups.append([])
                group_bytes = 0
            groups[-1].append(photo)
            group_bytes += place.size
        with ThreadPoolExecutor(FILE_THREADS) as threads:
            return tuple(threads.map(self._shard, groups))

    def _shard(self, photos: list[Record]) -> Shard:
        """Write the photos' texts and places to a file in the cache, unless that is there already."""
        keys = [self.key(photo) for photo in photos]
        places = [self.places[key] for key in keys]
        texts = [{name: getattr(photo, name) for name in ALL_TEXTS.names} for photo in photos]
        digest = fingerprint([self.folder.name, keys, texts])
        path = cache("shards", f"{fingerprint([digest, places])}.parquet")
        if read_footer(path) is None:
            rows = [text | place._asdict() for text, place in zip(texts, places, strict=True)]
            write_table(path, pa.Table.from_pylist(rows, SHARD_SCHEMA))
        return Shard(path, self.folder, len(photos), sum(place.size for place in places), digest)


def _read_index(pack: Location) -> _Index:
    """A pack that is cut short has no rows."""
    footer = read_footer(pack)
    if not footer or _INDEX_KEY not in footer:
        return _Index([], is_srgb=False)
    return _Index(json.loads(footer[_INDEX_KEY]), is_srgb=_SRGB_KEY in footer)


def _may_have_a_profile(photo: Record) -> bool:
    """Only a local header is looked at. Other photos are encoded again once, and not fetched by every job."""
    if not isinstance(photo.image, Path | bytes):
        return True
    return bool(from_header(photo.image, profile_of))


def _joined_into_packs(batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
    waiting: list[pa.Table] = []
    waiting_bytes = 0
    for batch in batches:
        if waiting and waiting_bytes + batch.nbytes > SHARD_BYTES:
            yield pa.concat_tables(waiting)
            waiting = []
            waiting_bytes = 0
        waiting.append(batch)
        waiting_bytes += batch.nbytes
    if waiting:
        yield pa.concat_tables(waiting)
