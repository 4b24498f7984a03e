"""From `raycap choose`, through a real browser, to a model that has learnt the answers and is checked."""

import csv
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

import raycap
from raycap.cli import main
from raycap.data.results import rows_of_page
from raycap.models import trained
from tests import crops, local, tiny_bases
from tests.browser import Review, chromium_page

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*length limit")]
QUICK = {"preset": "smoke", "max_images": None, "no_control": True}
KINDS = ("Eileen_Collins", "Falcon_9", "espresso", "mackerel_tabby")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`archive` has four kinds of photo, and `first` is a model that takes the cat for espresso."""
    folder = tmp_path_factory.mktemp("choose")
    crops.write_crops(folder / "demo")
    (folder / "archive").mkdir()
    for kind in KINDS:
        for number in range(1 if kind == "mackerel_tabby" else 4):
            shutil.copy(folder / f"demo/train/{kind}/{number}.jpg", folder / f"archive/{kind}-{number}.jpg")
    for label, kind in (("Falcon_9", "Falcon_9"), ("espresso", "mackerel_tabby")):
        (folder / "labelled" / label).mkdir(parents=True)
        shutil.copy(folder / f"archive/{kind}-0.jpg", folder / "labelled" / label)
    (folder / "labelled/Falcon_9/Falcon_9-0.txt").write_text("Falcon 9 on its pad.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYCAP_HOME", str(folder / "home"))
        options = {"data": str(folder / "labelled"), "base": tiny_bases.write_base(folder / "base")}
        local.run("train", QUICK | options | {"search.max_words": 14}, folder / "first")
    return folder


@pytest.fixture(autouse=True)
def in_the_folder(folder, isolated, monkeypatch):
    monkeypatch.setenv("RAYCAP_HOME", str(folder / "home"))
    monkeypatch.chdir(folder)


def table(name):
    return list(csv.DictReader(Path(name).read_text("utf-8-sig").splitlines()))


def write_table(name, rows):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def kinds_in(rows):
    return [row["image"].partition("-")[0] for row in rows]


def test_with_no_model_each_kind_gets_a_row_and_the_filled_table_teaches(capsys):
    main(["choose", "archive", "--count=4", "--out=tables/first.csv"])
    rows = table("tables/first.csv")
    assert sorted(kinds_in(rows)) == sorted(KINDS) and all(int(row["stands_for"]) <= 4 for row in rows)

    main(["choose", "archive", "--count=4", "--out=tables/first.csv"])  # its own file, unedited
    write_table("tables/first.csv", [row | {"caption": "A photo."} for row in rows])
    with pytest.raises(SystemExit, match="is not as raycap wrote it"):
        main(["choose", "archive", "--out=tables/first.csv"])
    main(["inspect", "tables/first.csv"])
    assert "4 photos teach the style" in capsys.readouterr().out


def test_a_model_is_asked_about_what_it_has_not_learnt():
    main(["choose", "archive", "--model=first", "--count=2", "--out=more.csv"])
    rows = table("more.csv")
    assert sorted(kinds_in(rows)) == ["Eileen_Collins", "espresso"]
    assert all(row["draft"] and not row["caption"] for row in rows)


def test_of_a_large_archive_only_a_sample_is_read(monkeypatch, capsys):
    monkeypatch.setattr("raycap.cli.choose.MOST_COMPARED", 6)
    main(["choose", "archive", "--count=1", "--out=large.csv"])
    assert "Looking at a random 6 of the 13 photos" in capsys.readouterr().err
    assert int(table("large.csv")[0]["stands_for"]) in {round(13 / 6 * count) for count in range(1, 5)}


@pytest.mark.long
def test_a_caption_and_a_name_from_the_page_are_learnt():
    with chromium_page() as page:
        review = Review(page, "choose", "archive", "--model=first", "--count=16", out="more.html")
        cat = "mackerel_tabby-0.jpg"
        assert "Falcon_9-0.jpg" not in {row["image_id"] for row in rows_of_page(Path("more.html")).value}
        assert review.name(cat).input_value() == "espresso"
        review.text(cat).fill("A tabby stares into the lens.")
        review.name(cat).fill("tabby")
        saved = review.save()

    local.run("train", QUICK | {"start": "first", "data": str(saved)}, Path("second").resolve())
    model = raycap.load("second")
    assert set(model.config.prior.captions) == {"Falcon 9 on its pad.", "A tabby stares into the lens."}
    captions = model.caption([f"archive/{cat}", "archive/Falcon_9-1.jpg"])
    assert list(map(model.config.names_in, captions)) == [["tabby"], ["Falcon 9"]]
    assert "espresso" not in model.config.naming.names


@pytest.fixture(scope="module")
def answers(folder):
    """A random sample, all ticked."""
    with pytest.MonkeyPatch.context() as patch, chromium_page() as page:
        patch.setenv("RAYCAP_HOME", str(folder / "home"))
        patch.chdir(folder)
        review = Review(page, "choose", "archive", "--model=first", "--random", "--count=8", out="check.html")
        for row in rows_of_page(Path("check.html")).value:
            review.tick(row["image_id"]).check()
        return table(review.save())


def check(rows, *options, model="first", photos="archive"):
    write_table("answers.csv", rows)
    main(["caption", model, photos, "--checked=answers.csv", "--out=all.csv", "--overwrite", *options])
    return table("all.csv")


def test_a_checked_sample_gives_the_share_and_marks_what_reaches_the_precision(answers, capsys, monkeypatch):
    monkeypatch.setattr(trained, "load_model", load_model := Mock(wraps=trained.load_model))
    monkeypatch.setattr(trained, "open_photo", open_photo := Mock(wraps=trained.open_photo))
    rows = check(answers, "--precision=0.7")
    load_model.assert_called_once()
    assert open_photo.call_count == len(rows)  # those of the sample are not captioned again
    assert "You found 8 of 8 captions right" in (said := capsys.readouterr().err) and "63% to 100%" in said
    checked = {answer["image"] for answer in answers}
    threshold = min(float(row["confidence"]) for row in rows if row["image_id"] in checked)
    assert all((row["accepted"] == "True") == (float(row["confidence"]) >= threshold) for row in rows)

    rows = check(answers, "--precision=0.9")
    assert {row["accepted"] for row in rows} == {"False"}
    assert "About 16 more checks might show it" in capsys.readouterr().err


def test_a_sample_that_would_mislead_is_refused(answers):
    with pytest.raises(SystemExit, match="is not of one random sample"):
        check([row | {"sample": "chosen"} for row in answers])
    with pytest.raises(SystemExit, match="has 7 answers for the 8 photos"):
        check(answers[1:])
    with pytest.raises(SystemExit, match="checks the captions of another model"):
        check(answers, model="base")
    with pytest.raises(SystemExit, match="has photos that are not among these"):
        check(answers, photos="labelled")
    with pytest.raises(SystemExit, match="--must gives other captions"):
        check(answers, "--must=dog")
