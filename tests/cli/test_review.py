"""`raycap caption --confidence`, and the review page in a real browser."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch

import raycap
from raycap.cli import main
from raycap.decoding.sampling import fixed_samples
from raycap.engine.request import Request
from raycap.metrics.captions import agreement
from raycap.plan import TrainPlan
from tests import tiny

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
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page, errors = browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: dialog.accept())
        yield page
        assert not errors


def test_agreement_is_the_mean_f1_of_content_words():
    assert agreement("A dog runs.", ["the dogs are running", "a cat", "a brown dog"]) == pytest.approx(
        (1 + 0 + 0.5) / 3
    )
    assert agreement("", ["", "a dog"]) == 0


def test_fixed_samples_follow_the_models_distribution_whatever_the_batch():
    model, features = tiny.captioner(6), torch.randn(3, 1, 6)
    ids = fixed_samples(model, features, 500, 4)
    memory, images = model.encode(features), torch.arange(3)
    expected = model.step(memory, model.start(memory, images), torch.zeros_like(images))[0].exp()
    shares = torch.stack([first.bincount(minlength=6) for first in ids[:, :, 0]]) / 500
    torch.testing.assert_close(shares, expected.detach(), atol=2 / 500, rtol=0)
    assert torch.equal(fixed_samples(model, features[2:], 500, 4)[0], ids[2])


def test_a_photos_confidence_is_the_same_alone_in_a_folder_and_from_python(capsys):
    main([*COMMAND, "--confidence", "--out=r.json", "--seed=5"])
    rows = {row["image_id"]: row for row in json.loads(Path("r.json").read_text())}
    assert all(0 <= row["confidence"] <= 1 for row in rows.values())
    assert len({row["confidence"] for row in rows.values()}) > 3
    capsys.readouterr()
    main(["caption", "model", "photos/9.jpg", "--confidence", "--device=cpu"])
    own = rows["9.jpg"]
    assert capsys.readouterr().out == f"{own['caption']}\t{own['confidence']}\n"
    values = raycap.load("model", "cpu").confidence(["photos/9.jpg"] * 2, [own["caption"], "an elephant"])
    assert values == [pytest.approx(own["confidence"], abs=1e-3), 0] and values[0] > 0


def test_a_long_page_shows_the_least_trusted_and_score_reads_them_all(photos, monkeypatch, capsys):
    monkeypatch.setattr("raycap.evaluation.report.MOST_SHOWN", 3)
    with Path("references.csv").open("w") as file:
        csv.writer(file).writerows([("image", "caption"), *((name, "a red circle") for name in photos)])
    scores = []
    for name in ("r.html", "r.csv"):
        main([*COMMAND, "--confidence", f"--out={name}"])
        capsys.readouterr()
        main(["score", name, "references.csv"])
        scores.append(capsys.readouterr().out)
    text = Path("r.html").read_text()
    assert scores[0] == scores[1] and text.count("<article") == 3 and "3 least trusted of 11" in text


@pytest.mark.slow
@pytest.mark.parametrize("saved_in", ["Downloads", "photos"])
def test_corrections_made_in_a_browser_are_what_train_reads(page, photos, tmp_path, saved_in):
    main([*COMMAND, "--out=review.html"])
    page.goto((tmp_path / "review.html").as_uri())
    lines = [text.rpartition(", confidence ") for text in page.locator("article p").all_inner_texts()]
    assert sorted(line[0] for line in lines) == sorted(photos)
    assert [line[2] for line in lines] == sorted(line[2] for line in lines)
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
    assert page.get_by_role("button").is_disabled()

    def card(name):
        return page.locator("article").filter(has=page.get_by_label(f"Caption of {name}", exact=True))

    expected = {ODD: '=A "café", </textarea> 猫', "deep/1.jpg": "Two lines."}
    card(ODD).get_by_role("textbox").fill(expected[ODD])
    card("deep/1.jpg").get_by_role("textbox").fill("Two\nlines. ")
    card("2.jpg").get_by_role("checkbox").check()
    expected["2.jpg"] = card("2.jpg").get_by_role("textbox").input_value()
    card("3.jpg").get_by_role("textbox").fill("not this one")
    card("3.jpg").get_by_role("checkbox").uncheck()
    page.reload()
    assert page.get_by_role("status").inner_text() == "3 ticked"
    with page.expect_download() as download:
        page.get_by_role("button").click()
    download.value.save_as(table := tmp_path / saved_in / download.value.suggested_filename)
    assert "\"'=A" in table.read_text()

    shutil.copy("photos/9.jpg", "Downloads/2.jpg") if saved_in == "Downloads" else None  # another photo
    plan = TrainPlan.of(Request({"data": str(table), "start": "model"}))
    read = {own.image: own.captions for own in plan.table.photos if own.captions}
    assert (
        read == {tmp_path / "photos" / name: (text,) for name, text in expected.items()} and not plan.problem
    )
