import json
import shutil
from pathlib import Path

import pytest

from raycap.errors import InputError
from raycap.photos.prepared import MANIFEST, is_prepared_from, read_prepared, write_prepared
from raycap.photos.readers.discovery import read_data
from raycap.photos.settings import DataSettings
from raycap.photos.split import SplitRule
from raycap.photos.table import PhotoTable
from tests import tiny

NAME = "train-00000.parquet"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "stored/0.2.0/data", tmp_path / "data")


@pytest.mark.parametrize("kept", [0, 4, 1000, -1, None])
def test_a_file_that_is_cut_or_missing_is_named(folder, kept):
    file = folder / NAME
    file.unlink() if kept is None else file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(InputError, match=f"{NAME}: .*cut short"):
        read_prepared(folder)


def test_a_file_that_is_damaged_inside_is_named(folder):
    (folder / NAME).write_bytes(b"PAR1" + b"\xff" * 96 + (folder / NAME).read_bytes()[100:])
    with pytest.raises(InputError, match=NAME):
        read_prepared(folder)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / MANIFEST).write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="upgrade raycap"):
        read_prepared(tmp_path)


def test_it_keeps_good_photos_names_the_others_and_can_be_moved_and_limited(tmp_path):
    root = tiny.write_coco(tmp_path / "coco")
    (root / "train2017/0.jpg").write_bytes(tiny.scenes(11)[0].image[:500])
    (root / "train2017/1.jpg").unlink()

    def table(path, **settings):
        return PhotoTable.of([read_data(str(path), DataSettings(max_skipped=0.5, **settings))], SplitRule(0))

    raw = table(root)
    write_prepared(raw.sources[0], raw.photos, tmp_path / "a", 0.5)
    moved = table(folder := (tmp_path / "a").rename(tmp_path / "b"))
    assert {entry.id for entry in moved.skipped} == {"0", "1"} and is_prepared_from(folder, raw.photos)
    assert {(one.id, one.key, one.split, one.captions) for one in moved.photos} == {
        (one.id, one.key, one.split, one.captions) for one in raw.photos if one.id != "0"
    }
    assert table(folder, max_images=4).of_split("train") == moved.of_split("train")[:4]
    (root / "train2017/2.jpg").write_bytes(tiny.scenes(40)[30].image)
    assert not is_prepared_from(folder, table(root).photos)
