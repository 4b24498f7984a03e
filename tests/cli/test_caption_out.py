"""`raycap caption --out`, with the model that 0.2.0 stored."""

import csv
import json
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raycap
from raycap.cli import main
from raycap.data.results import read_results
from raycap.errors import InputError, RaycapError
from raycap.models import generation
from raycap.runs.caption_output import caption_output
from tests import local, tiny

STORED = Path(__file__).parents[1] / "stored/0.2.0"
CAPTIONS = {
    f"{number:02d}.jpg": text
    for number, text in enumerate(json.loads((STORED / "captions.json").read_text()))
}
COMMAND = ["caption", "model", "photos", "--device=cpu"]


class Watch:
    """Counts the photos that are opened, and acts just before a chosen one."""

    def __init__(self, open_image):
        self.open_image, self.opened, self.before = open_image, [], {}

    def __call__(self, file, side):
        self.before.pop(file.name, lambda: None)()
        self.opened.append(file.name)
        return self.open_image(file, side)

    def stopped(self, *options):
        """Ctrl-C, after the first batch."""

        def interrupt():
            raise KeyboardInterrupt

        self.before["16.jpg"] = interrupt
        with pytest.raises(SystemExit, match="130"):
            main([*COMMAND, *options])
        self.opened.clear()


@pytest.fixture(autouse=True)
def watch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "run/model", "model")
    Path("photos").mkdir()
    images = tiny.stored_photos(STORED)
    for name, image in zip(CAPTIONS, images, strict=True):
        Path("photos", name).write_bytes(image)
    monkeypatch.setattr("raycap.models.trained.ENCODED_AT_ONCE", 16)  # so that the photos fill two batches
    watch = Watch(generation.open_image)
    monkeypatch.setattr(generation, "open_image", watch)
    return watch


def read(name):
    if name.endswith(".csv"):
        return list(csv.DictReader(Path(name).read_text("utf-8-sig").splitlines()))
    return json.loads(Path(name).read_text()) if name.endswith(".json") else pq.read_table(name).to_pylist()


def captions(name):
    return {row["image_id"]: row["caption"] for row in read(name)}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("photos/captions.csv", "file,caption\n00.jpg,my own\n"),
        ("photos/captions.csv", "image_id,caption\n00.jpg,my own\n"),
        ("photos/captions.csv", "\ufeffimage_id,caption\r\n00.jpg,My own.\r\n"),
        ("photos/captions.csv", "\ufeffimage_id,caption\r\n00.jpg,my own\r\n00.jpg,and another\r\n"),
        ("mine.json", '[{"image_id": "00.jpg", "caption": "my own"}]'),
        ("mine.json", '{"images": [], "annotations": []}'),
        ("mine.parquet", None),
        ("mine.parquet", "not Parquet"),
    ],
)
def test_a_users_file_is_kept_and_no_photo_is_read(name, content, watch):
    if content:
        Path(name).write_bytes(content.encode())
    else:
        pq.write_table(pa.table({"image_id": ["00.jpg"], "caption": ["my own"]}), name)
    before, files = Path(name).read_bytes(), set(Path().rglob("*"))
    with pytest.raises(SystemExit, match=f"{name}: is there already.*--overwrite"):
        main([*COMMAND, "--out", name])
    assert Path(name).read_bytes() == before and set(Path().rglob("*")) == files and not watch.opened


def test_its_own_file_is_replaced_until_somebody_edits_it():
    main([*COMMAND, "--out=r.csv", "--must=wall"])
    main([*COMMAND, "--out=r.csv"])
    assert captions("r.csv") == CAPTIONS
    Path("r.csv").write_bytes(edited := Path("r.csv").read_bytes().replace(b"purple", b"violet"))
    with pytest.raises(SystemExit, match="--overwrite"):
        main([*COMMAND, "--out=r.csv"])
    assert Path("r.csv").read_bytes() == edited
    main([*COMMAND, "--out=r.csv", "--overwrite"])
    assert captions("r.csv") == CAPTIONS


def test_a_stopped_command_keeps_its_captions_and_goes_on(watch, capsys):
    watch.stopped("--out=r.parquet")
    assert captions("r.parquet") == dict(list(CAPTIONS.items())[:16])
    with Path(".r.parquet.unfinished").open("a") as journal:
        journal.write('["cut by a ki')
    shutil.copy("photos/02.jpg", "photos/00.jpg")
    main([*COMMAND, "--out=r.parquet"])
    assert watch.opened == ["00.jpg", *list(CAPTIONS)[16:]]
    assert list(captions("r.parquet").items()) == list((CAPTIONS | {"00.jpg": CAPTIONS["02.jpg"]}).items())
    assert "24/24" in capsys.readouterr().err and not Path(".r.parquet.unfinished").exists()


@pytest.mark.parametrize("change", ["option", "model", "synonyms"])
def test_another_model_or_option_starts_again(change, watch):
    Path("words.txt").write_text("wall, fence\n")
    options = ["--out=r.csv", "--never=wall", "--synonyms=words.txt"]
    watch.stopped(*options)
    if change == "model":
        description = json.loads(Path("model/model.json").read_text())
        description["settings"]["search"]["beam_size"] = 1
        Path("model/model.json").write_text(json.dumps(description))
    elif change == "synonyms":
        Path("words.txt").write_text("wall, background\n")
    else:
        options.append("--beam-size=1")
    main([*COMMAND, *options])
    assert watch.opened == list(CAPTIONS)


def test_the_file_grows_as_it_goes_but_a_whole_one_stays_until_the_end(watch, monkeypatch):
    monkeypatch.setattr("raycap.runs.caption_output.SECONDS_BETWEEN_WRITES", 0)
    sizes = []
    for _ in range(2):
        watch.before["16.jpg"] = lambda: sizes.append(len(read("r.json")))
        main([*COMMAND, "--out=r.json"])
    assert sizes == [16, 24]


def test_a_file_that_appears_meanwhile_is_kept_and_so_are_the_captions(watch):
    watch.before["08.jpg"] = lambda: Path("r.csv").write_text("mine")
    with pytest.raises(SystemExit, match="was changed while raycap ran"):
        main([*COMMAND, "--out=r.csv"])
    assert Path("r.csv").read_text() == "mine"
    main([*COMMAND, "--out=r.csv", "--overwrite"])
    assert captions("r.csv") == CAPTIONS and len(watch.opened) == 24


@pytest.mark.parametrize("out", ["photos/00.jpg/r.csv", "photos/00.jpg/below/r.csv", f"{'r' * 240}.csv"])
def test_an_unusable_out_is_refused_before_any_photo(out, watch):
    with pytest.raises(SystemExit, match=r"r\.csv: cannot be written"):
        main([*COMMAND, "--out", out])
    assert not watch.opened


def test_a_name_that_is_not_utf8_is_refused_at_once_where_the_format_cannot_hold_it(watch):
    Path("photos/23.jpg").rename(odd := Path("photos", os.fsdecode(b"caf\xe9.jpg")))
    for name in ("r.csv", "r.parquet"):
        with pytest.raises(SystemExit, match=r"caf\\xe9.jpg: its name is not UTF-8"):
            main([*COMMAND, "--out", name])
    assert not watch.opened
    main([*COMMAND, "--out=r.json"])
    assert captions("r.json")[odd.name] == CAPTIONS["23.jpg"]
    main(["caption", "model", str(odd), "--device=cpu", "--out=alone.json"])
    assert captions("alone.json") == {odd.name: CAPTIONS["23.jpg"]}


@pytest.mark.parametrize(("name", "value"), [("r.csv", "0.5"), ("r.json", 0.5), ("r.parquet", 0.5)])
def test_rows_may_have_further_columns_and_one_command_writes_a_file(name, value, tmp_path):
    files = {"00.jpg": tmp_path / "photos/00.jpg"}
    with caption_output(tmp_path / name, files, False, print) as output:
        output.resume("job")
        output.add("00.jpg", {"caption": "A dog.", "confidence": 0.5})
        with (
            pytest.raises(InputError, match="another command"),
            caption_output(output.path, files, True, print),
        ):
            pass
        output.finish()
    assert read(name) == [{"image_id": "00.jpg", "caption": "A dog.", "confidence": value}]


@pytest.mark.parametrize("name", ["r.csv", "r.json", "r.parquet", "r.html"])
def test_skipped_photos_and_other_folders_keep_their_captions(name, watch, capsys):
    Path("photos/01.jpg").rename("photos/=1.jpg")
    main([*COMMAND, f"--out={name}"])
    whole, before = Path(name).read_bytes(), read_results(Path(name))
    watch.before["08.jpg"] = lambda: Path("photos").rename("unplugged")
    with pytest.raises(SystemExit, match="Only 7 of the 24 photos can be read"):
        main([*COMMAND, f"--out={name}"])
    assert Path(name).read_bytes() == whole

    Path("unplugged").rename("photos")
    Path("photos/=1.jpg").write_text("damaged")
    main([*COMMAND, f"--out={name}"])
    assert read_results(Path(name)) == before and "1 earlier caption is kept" in capsys.readouterr().err
    Path("more").mkdir()
    shutil.copy("photos/02.jpg", "more/new.jpg")
    main(["caption", "model", "more", f"--out={name}"])
    assert read_results(Path(name)) == before | {"new.jpg": before["02.jpg"]}

    Path("more").rename("third").joinpath("new.jpg").rename("third/03.jpg")
    with pytest.raises(SystemExit, match=r"another folder's photos.*03.jpg"):
        main(["caption", "model", "third", f"--out={name}"])
    main(["caption", "model", "third", f"--out={name}", "--overwrite"])
    assert read_results(Path(name)) == {"03.jpg": before["02.jpg"]}


def test_a_caption_that_the_limit_cut_is_named_everywhere(capsys):
    description = json.loads(Path("model/model.json").read_text())
    description["settings"]["search"]["max_words"] = 2
    Path("model/model.json").write_text(json.dumps(description))
    main([*COMMAND, "--out=r.json"])
    assert all(row["cut"] for row in read("r.json"))
    assert "23.jpg: its caption reached the model's length limit" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="00.jpg: its caption reached"):
        raycap.load("model").caption("photos/00.jpg")


def test_a_full_disk_is_blamed_on_the_out_file():
    Path(".r.csv.unfinished").symlink_to("/dev/full")
    out = caption_output(Path("r.csv"), {"a": Path("a")}, False, print)
    with pytest.raises(RaycapError, match=r"r\.csv: the disk is full"), out as output:
        output.add("a", {"caption": "A dog."})


def test_workers_caption_their_shares_with_each_photos_tags(monkeypatch):
    local.without_ray(monkeypatch)
    monkeypatch.setattr("raycap.cli.inference._PHOTOS_IN_A_TASK", 5)
    Path("tags.csv").write_text("image,tags\n01.jpg,wall\n22.jpg,wall\n")
    main([*COMMAND, "--tags=tags.csv", "--out=here.json"])
    main([*COMMAND, "--tags=tags.csv", "--out=workers.json", "--workers=2"])
    assert read("workers.json") == read("here.json") and captions("here.json") != CAPTIONS


def test_a_huge_beam_is_refused(watch):
    with pytest.raises(SystemExit, match="--beam-size: 100000000 is above 1000"):
        main([*COMMAND, "--beam-size=100000000"])
