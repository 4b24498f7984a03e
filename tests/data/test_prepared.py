import io
import json
import random
import shutil
import tarfile
import tracemalloc
from pathlib import Path
from unittest.mock import Mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raycap.cli import main
from raycap.data.prepared import MANIFEST, is_known_to_decode, is_prepared_from, read_prepared, write_prepared
from raycap.data.readers.discovery import read_data
from raycap.data.record import DataSet, key_of, version_of
from raycap.data.settings import DataSettings
from raycap.data.split import SplitRule
from raycap.data.table import PhotoTable
from raycap.engine.request import Request
from raycap.errors import InputError
from raycap.papers.models import feature_extractor
from tests import local, tiny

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
    assert {(photo.id, photo.key, photo.split, photo.captions) for photo in moved.photos} == {
        (photo.id, photo.key, photo.split, photo.captions) for photo in raw.photos if photo.id != "0"
    }
    assert table(folder, max_images=4).of_split("train") == moved.of_split("train")[:4]
    (root / "train2017/2.jpg").write_bytes(tiny.scenes(40)[30].image)
    assert not is_prepared_from(folder, table(root).photos)


def prepared_scenes(folder):
    photos = tiny.scenes(40)
    write_prepared(DataSet("COCO", "scenes", photos), photos, folder, 0)
    return {photo.id: key_of(photo.image) for photo in photos}


def test_a_job_plans_and_checks_it_without_reading_a_photo(tmp_path, monkeypatch):
    keys = prepared_scenes(tmp_path / "data")
    monkeypatch.setattr(
        "raycap.data.prepared._images_in", Mock(side_effect=AssertionError("a photo was read"))
    )
    job = local.plan_job("turbo", Request(tiny.OPTIONS | {"data": str(tmp_path / "data")}))
    assert {photo.id: photo.key for photo in job.table.photos} == keys and not job.table.lines()

    cache, sent = local.feature_cache(job.settings), []
    monkeypatch.setattr(cache, "_on_actors", lambda start_actor, photos: sent.extend(photos) or [])
    cache.extract(feature_extractor(job.settings), job.table.photos)
    assert sent == job.table.photos


def test_a_set_without_keys_is_hashed_and_can_be_prepared_anew(folder, tmp_path, monkeypatch):
    old = PhotoTable.of([read_prepared(folder)], SplitRule(0))
    stored = [
        image for file in folder.glob("*.parquet") for image in pq.read_table(file)["image"].to_pylist()
    ]
    assert {photo.key for photo in old.photos} == set(map(key_of, stored))
    assert "every job hashes its photos" in old.lines()[0] and not any(map(is_known_to_decode, old.photos))

    monkeypatch.setattr("raycap.engine.driver.store_features", lambda *_: None)
    monkeypatch.setattr("raycap.papers.models.with_checked_networks", lambda settings, asked: settings)
    main(["prepare", str(folder), "--job=pretrain", f"--out={tmp_path / 'new'}"])
    new = read_prepared(tmp_path / "new")
    assert version_of(new.records) == version_of(old.photos) and new.format == old.sources[0].format
    with pytest.raises(SystemExit, match="is there already"):
        main(["prepare", str(folder), "--job=pretrain", f"--out={folder}"])


def test_the_keys_of_a_file_that_was_edited_do_not_count(tmp_path):
    keys = prepared_scenes(tmp_path)
    table = pq.read_table(tmp_path / NAME)
    images = [other := tiny.scenes(100)[90].image, *table["image"].to_pylist()[1:]]
    pq.write_table(table.set_column(2, "image", pa.array(images)), tmp_path / NAME)
    photos = PhotoTable.of([read_prepared(tmp_path)], SplitRule(0)).photos
    assert {photo.id: photo.key for photo in photos} == keys | {table["id"][0].as_py(): key_of(other)}


def test_a_photo_whose_bytes_have_decayed_is_refused_with_its_file(tmp_path):
    prepared_scenes(tmp_path)
    image, file = tiny.scenes(40)[1].image, tmp_path / NAME
    file.write_bytes(file.read_bytes().replace(image, image[:-9] + bytes(9)))
    with pytest.raises(InputError, match=f"{NAME}: the photo in row 2 is not the one that was prepared"):
        read_prepared(tmp_path).records[1].open()


def test_its_files_are_bounded_in_bytes(tmp_path, monkeypatch):
    photos = tiny.keyed(tiny.scenes(40)[:40])
    most = 3 * max(len(photo.image) for photo in photos)
    monkeypatch.setattr("raycap.data.prepared.SHARD_BYTES", most)
    write_prepared(DataSet("Own", "photos", photos), photos, tmp_path, 0)
    sizes = [pq.read_table(file)["image"].nbytes for file in tmp_path.glob("*.parquet")]
    assert len(sizes) > 8 and max(sizes) < most + 100
    assert [photo.content() for photo in read_prepared(tmp_path).records] == [photo.image for photo in photos]


@pytest.mark.parametrize("name", ["a.parquet", "a.tar", "a.tar.gz"])
def test_photos_inside_a_file_are_not_held_in_memory(name, tmp_path, monkeypatch):
    monkeypatch.setattr("raycap.data.readers.packed._PACK_BYTES", 1 << 20)
    contents = {f"{number}.jpg": random.Random(number).randbytes(100_000) for number in range(300)}
    (path := tmp_path / "data" / name).parent.mkdir()
    if name.endswith(".parquet"):
        images = [{"path": key, "bytes": content} for key, content in contents.items()]
        pq.write_table(pa.table({"image": images, "caption": ["A dog."] * 300}), path)
    else:
        with tarfile.open(path, "w:gz" if name.endswith("gz") else "w") as archive:
            for key, content in contents.items():
                (member := tarfile.TarInfo(key)).size = len(content)
                archive.addfile(member, io.BytesIO(content))
    tracemalloc.start()
    records = read_data(str(path), DataSettings()).records
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 3_000_000 and {photo.id: photo.content() for photo in records} == contents
