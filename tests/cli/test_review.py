"""`raycap caption --confidence`, and the review page in a real browser."""

import base64
import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import raycap
from raycap.cli import main
from raycap.data.results import rows_of_page
from raycap.decoding.sampling import fixed_samples
from raycap.engine.request import Request
from raycap.errors import InputError
from raycap.metrics.captions import agreement
from raycap.models import generation
from raycap.train import make_plan
from tests import local, tiny
from tests.browser import Review, chromium_page

STORED = Path(__file__).parents[1] / "stored/0.2.0"
ODD = "<b>'a\" & b.jpg"
COMMAND = ["caption", "model", "photos", "--device=cpu"]


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "run/model", "model")
    Path("photos/deep").mkdir(parents=True)
    names = [ODD, "deep/1.jpg", *(f"{number}.jpg" for number in range(1, 10))]
    for name, image in zip(names, tiny.stored_photos(STORED), strict=False):
        Path("photos", name).write_bytes(image)
    return names


@pytest.fixture
def page():
    with chromium_page() as page:
        yield page


def test_agreement_is_the_mean_f1_of_runs_of_letters_in_any_language():
    assert agreement("A dog runs.", ["the dogs run", "a cat"]) == pytest.approx((2 * 2 / (3 + 4) + 0) / 2)
    for caption, same_things, same_small_words in (
        ("Der Hund ist in dem Garten", "Hunde im Garten", "Der Bus ist in dem Tunnel"),
        ("Собака бежит по траве", "Собаки бегут в траве", "Кот сидит по ночам"),
        ("狗在草地上", "草地上的狗", "猫在床上"),
    ):
        assert agreement(caption, [same_things]) > max(agreement(caption, [same_small_words]), 0.4)
    assert agreement("", ["", "a dog"]) == 0


def test_fixed_samples_follow_the_models_distribution_whatever_the_batch():
    model, features = tiny.captioner(6), torch.randn(3, 1, 6)
    decoder, photo_of_row = model.prefill(features), torch.arange(3)
    ids = fixed_samples(decoder, 500, 4)
    expected = decoder.step(decoder.start(photo_of_row), torch.zeros_like(photo_of_row))[0].exp()
    shares = torch.stack([first.bincount(minlength=6) for first in ids[:, :, 0]]) / 500
    torch.testing.assert_close(shares, expected.detach(), atol=2 / 500, rtol=0)
    assert torch.equal(fixed_samples(model.prefill(features[2:]), 500, 4)[0], ids[2])


def test_a_photos_confidence_is_the_same_alone_in_a_folder_and_from_python(capsys):
    main([*COMMAND, "--confidence", "--out=r.json", "--seed=5"])
    rows = {row["image_id"]: row for row in json.loads(Path("r.json").read_text())}
    assert all(0 <= row["confidence"] <= 1 for row in rows.values())
    assert len({row["confidence"] for row in rows.values()}) > 3
    capsys.readouterr()
    main(["caption", "model", "photos/9.jpg", "--confidence", "--device=cpu"])
    in_folder = rows["9.jpg"]
    assert capsys.readouterr().out == f"{in_folder['caption']}\t{in_folder['confidence']}\n"
    values = raycap.load("model", "cpu").confidence(
        ["photos/9.jpg"] * 2, [in_folder["caption"], "an elephant"]
    )
    assert values == [pytest.approx(in_folder["confidence"], abs=1e-3), 0] and values[0] > 0


def test_score_reads_a_page_and_its_pictures_hold_pixels_alone(photos, capsys):
    Image.open("photos/1.jpg").save("photos/1.jpg", comment="Mrs X, 5 High Street")
    with Path("references.csv").open("w") as file:
        csv.writer(file).writerows([("image", "caption"), *((name, "a red circle") for name in photos)])
    scores = []
    for name in ("r.html", "r.csv"):
        main([*COMMAND, "--confidence", f"--out={name}"])
        capsys.readouterr()
        main(["score", name, "references.csv", "--no-java"])
        scores.append(capsys.readouterr().out)
    assert scores[0] == scores[1] and not Path(".r.html.photos").exists()
    pictures = [
        base64.b64decode(row["picture"].partition(",")[2]) for row in rows_of_page(Path("r.html")).value
    ]
    assert len(pictures) == 11 and all(
        jpeg.startswith(b"\xff\xd8") and b"Mrs X" not in jpeg for jpeg in pictures
    )


def corrected(**options):
    plan = make_plan(Request({"start": "model"} | options))
    return {photo.content(): photo.captions for photo in plan.table.photos if photo.captions}


@pytest.mark.slow
def test_a_correction_goes_from_the_page_through_a_moved_folder_into_training(page, photos, tmp_path):
    review = Review(page, *COMMAND)
    lines = [text.rpartition(", confidence ") for text in page.locator("article p").all_inner_texts()]
    assert sorted(line[0] for line in lines) == sorted(photos)
    assert [line[2] for line in lines] == sorted(line[2] for line in lines)
    assert page.get_by_role("button", name="Save corrections").is_disabled()
    texts = {ODD: '=A "café", </textarea> 猫', "deep/1.jpg": "Two lines."}
    review.text(ODD).fill(texts[ODD])
    review.text("deep/1.jpg").fill("Two\nlines. ")
    review.tick("2.jpg").check()
    texts["2.jpg"] = review.text("2.jpg").input_value()
    page.reload()
    review.status("3 ticked, 3 not saved")
    table = review.save()
    review.confirm()
    review.status("3 ticked")
    assert "\"'=A" in table.read_text()

    expected = {Path("photos", name).read_bytes(): (text,) for name, text in texts.items()}
    shutil.copy("photos/9.jpg", "Downloads/2.jpg")
    assert corrected(data=str(table)) == expected
    Path("photos").rename("moved")
    Path("moved/2.jpg").rename("moved/renamed.jpg")
    Path("photos").mkdir()
    shutil.copy("moved/8.jpg", "photos/2.jpg")  # the old path has another photo now
    with pytest.raises(InputError, match=r"3 of 3 corrected photos have moved.*--unlabelled"):
        corrected(data=str(table))
    assert corrected(data=str(table), unlabelled="moved") == expected
    shutil.copy(table, "moved")
    assert corrected(data="moved") == corrected(data="moved/corrections.csv") == expected

    quick = {"preset": "smoke", "no_control": True, "java_metrics": False, "device": "cpu"}
    run = local.run(
        "train", quick | {"start": "model", "data": str(table), "unlabelled": "moved"}, tmp_path / "run"
    )
    assert {photo.content(): photo.captions for photo in run.job.table.photos if photo.captions} == expected
    assert sum(bool(photo.captions) for photo in run.job.trained_on) == 3 and raycap.load(run.folder)


@pytest.mark.slow
def test_a_correction_stays_with_its_photo_on_any_page_and_in_any_tab(page):
    first = Review(page, *COMMAND)
    second = Review(page.context.new_page())
    first.text("1.jpg").fill("From one tab.")
    second.text("2.jpg").fill("From the other.")
    first.status("2 ticked, 2 not saved")
    first.tick("3.jpg").check()
    approved = first.text("3.jpg").input_value()

    Path("photos/1.jpg").rename("photos/0.jpg")
    Path("photos/1.jpg").write_bytes(tiny.stored_photos(STORED)[20])
    Path("photos/2.jpg").unlink()
    again = Review(page, "caption", str(STORED.with_name("0.1.0") / "run"), "photos/", "--overwrite")
    assert not again.tick("1.jpg").is_checked() and again.text("1.jpg").input_value() != "From one tab."
    assert "2.jpg: From the other." in page.locator("#orphans").text_content()
    assert again.saved() == {"0.jpg": "From one tab.", "3.jpg": approved}


@pytest.mark.slow
def test_only_a_real_edit_ticks_a_caption_and_no_text_is_lost(page):
    review = Review(page, *COMMAND)
    models = review.text("1.jpg").input_value()
    review.text("2.jpg").fill("Mine.")
    review.tick("2.jpg").click()  # as one does who has not seen that typing ticked it
    page.reload()
    for name in ("1.jpg", "2.jpg"):
        review.text(name).press("x")
        assert review.tick(name).is_checked()
        review.text(name).press("Backspace")
    review.status("1 ticked, 1 not saved")
    assert review.text("2.jpg").input_value() == "Mine."
    review.text("1.jpg").fill("Wrong.")
    assert review.card("1.jpg").get_by_text("Not saved").is_visible()
    review.card("1.jpg").get_by_role("button", name="Restore").click()
    page.reload()
    assert review.text("1.jpg").input_value() == models and not review.tick("1.jpg").is_checked()

    review.text("1.jpg").fill("Another try.")
    for text in ("Wrong.", "Another try."):
        review.card("1.jpg").get_by_role("button", name="Bring back").click()
        assert review.saved() == {"1.jpg": text, "2.jpg": "Mine."}


@pytest.mark.slow
def test_every_photo_can_be_reached_searched_and_enlarged(page, monkeypatch):
    monkeypatch.setattr("raycap.evaluation.review.MOST_EMBEDDED", 3)
    for number, scene in enumerate(tiny.scenes(60)[:60]):
        Path(f"photos/scene {number}.jpg").write_bytes(scene.image + b"another photo")
    review, seen = Review(page, *COMMAND), set()
    for turn in range(2):
        if turn:
            page.get_by_role("button", name="Next").click()
        page.wait_for_function(
            "() => [...document.querySelectorAll('main img')].every(image => image.naturalWidth)"
        )
        seen |= set(page.locator("article p").all_inner_texts())
    assert len(seen) == 71 and page.get_by_role("button", name="Next").is_disabled()
    page.get_by_role("searchbox").fill("DEEP/")
    assert page.locator("article").count() == 1
    review.text("deep/1.jpg").fill("Found.")
    small = page.locator("article img").bounding_box()["width"]
    page.locator("article img").click()
    assert page.locator("dialog img").bounding_box()["width"] > 2 * small
    page.keyboard.press("Escape")
    page.get_by_role("searchbox").fill("")
    page.get_by_label("Show").select_option("unsaved")
    assert page.locator("article").count() == 1 and review.saved() == {"1.jpg": "Found."}


def test_a_stopped_page_says_so_and_goes_on_with_its_pictures(monkeypatch):
    def stop_at_the_last(file, side, real=generation.open_image):
        if file.name == "1.jpg" and file.parent.name == "deep":
            raise KeyboardInterrupt
        return real(file, side)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(generation, "open_image", stop_at_the_last)
        patch.setattr("raycap.models.trained.ENCODED_AT_ONCE", 8)
        main([*COMMAND, "--out=r.html"])
    assert "unfinished: 8 of 11 photos" in Path("r.html").read_text()
    main([*COMMAND, "--out=r.html"])
    assert "unfinished" not in Path("r.html").read_text()
    assert [row["picture"][:5] for row in rows_of_page(Path("r.html")).value] == ["data:"] * 11
