import shutil
from pathlib import Path

import pytest

from raycap.data.prepared import MANIFEST, discard_if_damaged, open_prepared
from raycap.data.shards import SCHEMA, is_whole, read_table
from raycap.errors import InputError

NAME = "train-00000.parquet"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "stored/0.2.0/data", tmp_path / "data")


@pytest.mark.parametrize("kept", [0, 4, 1000, -1])
def test_a_cut_shard_is_named_when_its_set_is_opened_and_when_it_is_read(folder, kept):
    shard = folder / NAME
    assert is_whole(shard)
    shard.write_bytes(shard.read_bytes()[:kept])
    assert not is_whole(shard)
    for read in (lambda: open_prepared(folder), lambda: read_table(shard, ["id"])):
        with pytest.raises(InputError, match=f"{NAME}: .*cut short"):
            read()


def test_a_shard_that_is_damaged_inside_or_missing_is_named(folder):
    shard = folder / NAME
    shard.write_bytes(b"PAR1" + b"\xff" * 96 + shard.read_bytes()[100:])
    with pytest.raises(InputError, match=NAME):
        read_table(shard, SCHEMA.names)
    shard.unlink()
    assert not is_whole(shard)
    with pytest.raises(InputError, match=f"{NAME}: missing"):
        open_prepared(folder)


@pytest.mark.parametrize("name", [NAME, MANIFEST])
def test_a_cached_set_is_discarded_only_once_a_file_is_cut(folder, name):
    discard_if_damaged(folder)
    (folder / name).write_bytes((folder / name).read_bytes()[:100])
    discard_if_damaged(folder)
    assert not folder.exists()
