import json
from collections import Counter
from dataclasses import replace

import pytest

from raycap.data.discovery import read_data
from raycap.data.prepared import MANIFEST, open_prepared, source_key, write_manifest
from raycap.data.settings import DataSettings
from raycap.data.shards import column, write_shard
from raycap.data.stream import Stream
from raycap.errors import InputError
from tests import tiny


@pytest.fixture
def shards(tmp_path):
    records = tiny.scenes(45)[:45]
    return [
        write_shard(tmp_path / f"{start}.parquet", records[start : start + 7])[0] for start in range(0, 45, 7)
    ]


def ids(stream):
    return [key for window in stream.windows() for key in stream.read(window)["id"].to_pylist()]


def test_a_shard_keeps_good_photos_and_names_the_others(tmp_path):
    good = tiny.scenes(1)[0]
    (tmp_path / "cut.jpg").write_bytes(good.image[: len(good.image) // 2])
    (tmp_path / "empty.jpg").touch()
    bad = [replace(good, id=name, image=tmp_path / f"{name}.jpg") for name in ("cut", "empty", "gone")]
    shard, skipped = write_shard(tmp_path / "a.parquet", [*bad, good])
    assert [entry.id for entry in skipped] == ["cut", "empty", "gone"]
    assert shard.read(["image", "captions"]).to_pylist() == [
        {"image": good.image, "captions": list(good.captions)}
    ]


def test_a_stream_has_exactly_its_rows_and_each_image_once_a_pass(shards):
    seen = ids(Stream(tuple(shards), ("id",), steps=13, batch_size=8, seed=0))
    assert len(seen) == 104
    assert Counter(seen[:45]) == Counter(seen[45:90]) == Counter(column(shards, "id"))
    assert seen[:45] != seen[45:90]


def test_small_windows_share_a_load_and_keep_their_order(shards):
    stream = Stream(tuple(shards), ("id",), steps=300, batch_size=8, seed=0, start=7)
    tables = [stream.read(*load) for load in stream.loads()]
    assert len(tables) == 3 and max(map(len, tables)) <= 1024
    assert [name for table in tables for name in table["id"].to_pylist()] == ids(stream)


def test_a_streams_order_follows_its_seed(shards):
    stream = Stream(tuple(shards), ("id",), steps=5, batch_size=8, seed=0)
    assert ids(stream) == ids(replace(stream)) != ids(replace(stream, seed=1))


def test_prepared_data_can_be_moved_and_limited(tmp_path, shards):
    write_manifest(tmp_path, "scenes", shards, [])
    version = open_prepared(tmp_path).version
    moved = open_prepared(tmp_path.rename(tmp_path.with_name(f"{tmp_path.name}-moved")))
    assert moved.version == version != moved.limited(10).version
    assert list(column(moved.limited(10).shards, "id")) == list(column(moved.shards, "id"))[:10]


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / MANIFEST).write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="upgrade raycap"):
        open_prepared(tmp_path)


def test_the_cache_key_follows_photos_and_captions(tmp_path):
    def key():
        return source_key(read_data(DataSettings(data=str(tmp_path))))

    tiny.write_coco(tmp_path)
    keys = [key(), key()]
    (tmp_path / "train2017/0.jpg").write_bytes(tiny.scenes(2)[1].image)
    keys.append(key())
    file = tmp_path / "annotations/captions_val2017.json"
    file.write_text(file.read_text().replace("wall", "door"))
    assert keys[0] == keys[1] and len({*keys, key()}) == 3
