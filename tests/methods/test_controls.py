"""Nothing is chosen on few photos, or on a difference that noise could make."""

import random
from itertools import cycle

import pytest
import torch

from raycap.cli import main
from raycap.data.shards import column
from raycap.engine import worker
from raycap.engine.validation import Validation
from raycap.evaluation.evaluator import FEW_PHOTOS
from raycap.models.weights import read_tensors
from raycap.runs.folder import RunFolder
from tests import local, tiny
from tests.train_jobs import SMALL

pytestmark = pytest.mark.slow
WORDS = ["wall", "red", "on", "a", "blue", "small", "large", "green", "dark", "light"]


def write(folder, validation):
    """20 training photos and 6 bare ones. No caption says anything about its photo."""
    chance, kinds = random.Random(0), ["train"] * 20 + ["val"] * validation + ["bare"] * 6
    for kind, record in zip(kinds, tiny.scenes(130), strict=False):
        (file := folder / ("bare" if kind == "bare" else f"data/{kind}") / f"{record.id}.jpg").parent.mkdir(
            parents=True, exist_ok=True
        )
        file.write_bytes(record.image)
        if kind != "bare":
            file.with_suffix(".txt").write_text(" ".join(chance.sample(WORDS, 6)))
    return SMALL | {"data": str(folder / "data"), "unlabelled": str(folder / "bare")}


def weights(file):
    return read_tensors(file, "captioner")


@pytest.mark.parametrize(("photos", "kept"), [(FEW_PHOTOS - 1, 8), (FEW_PHOTOS, 4)])
def test_a_stage_goes_back_to_its_best_weights_only_on_enough_photos(tmp_path, monkeypatch, photos, kept):
    merits = cycle([0.1, 0.9, 0.2, 0.3])
    monkeypatch.setattr(
        Validation, "quick_scores", lambda *_: dict.fromkeys(["merit", "CIDEr"], next(merits))
    )
    options = write(tmp_path, photos) | {"xe.steps": 8, "no_control": True}
    result = local.run("train", options, tmp_path / "run")
    final, best = (
        weights(tmp_path / f"run/checkpoints/{name}.safetensors") for name in ("xe", "xe-00000004")
    )
    assert (
        all(map(torch.equal, final.values(), best.values()))
        == (kept == 4)
        == ("xe keeps step 4 of 8" in result.text)
    )


@pytest.mark.parametrize(("photos", "better", "is_swapped"), [(8, 8, False), (60, 1, False), (60, 30, True)])
def test_a_control_takes_the_models_place_only_beyond_noise(
    tmp_path, monkeypatch, photos, better, is_swapped, capsys
):
    def write_results(path, captions):
        """The baseline has some references word for word."""
        exact = list(captions)[: better * (path.stem == "baseline")]
        right = {name: (tmp_path / "data" / name).with_suffix(".txt").read_text() for name in exact}
        real(path, dict.fromkeys(captions, "a wall") | right)

    real = worker.write_results
    monkeypatch.setattr(worker, "write_results", write_results)
    result = local.run("train", write(tmp_path, photos), run := tmp_path / "run")
    scores = result.scores
    assert scores["baseline"]["CIDEr"] > scores["all_photos" if is_swapped else "final"]["CIDEr"]
    assert (
        ("baseline is better beyond noise" in result.text)
        == is_swapped
        == (scores["final"] == scores["baseline"])
    )
    for folder, stage in (
        {"model": "baseline", "model-all_photos": "final"}.items() if is_swapped else [("model", "final")]
    ):
        torch.testing.assert_close(
            weights(run / folder / "weights.safetensors"), weights(run / f"checkpoints/{stage}.safetensors")
        )
    if is_swapped:
        main(["evaluate", str(run), str(tmp_path / "data"), "--controls", "--beam-size=2"])
        assert "Against baseline: every caption is the same." in capsys.readouterr().out


def test_too_few_photos_to_halve_are_said_to_have_chosen_the_model(tmp_path):
    result = local.run("train", write(tmp_path, 60) | {"no_control": True}, tmp_path / "run")
    warning = "The 60 scored photos also chose the model"
    assert warning in result.text and warning in (tmp_path / "run/report.html").read_text()
    assert len(RunFolder(tmp_path / "run").read_captions("final")) == 60


def test_the_photos_that_choose_the_weights_and_the_model_give_no_score(tmp_path, monkeypatch):
    """The baseline has the references of the tuning photos word for word, and no other."""
    chose_weights = set()

    def caption(self, model, context, shards):
        photos = list(column(shards, "id"))
        if len(photos) < 100:
            chose_weights.update(photos)
        return dict.fromkeys(photos, "a wall")

    def write_results(path, captions):
        if path.stem == "baseline-tuning":
            captions = {name: (tmp_path / "data" / name).with_suffix(".txt").read_text() for name in captions}
        real(path, captions)

    real = worker.write_results
    monkeypatch.setattr(worker, "write_results", write_results)
    monkeypatch.setattr(Validation, "caption", caption)
    result = local.run("train", write(tmp_path, 101), tmp_path / "run")

    scored = RunFolder(tmp_path / "run").read_captions("final")
    assert (len(chose_weights), len(scored)) == (50, 51) and chose_weights.isdisjoint(scored)
    assert "baseline is better beyond noise" in result.text
    assert result.scores["final"] == result.scores["all_photos"], "on the others both say the same"
    assert "50 validation photos chose the model. The scores are from 51 others." in result.text
    main(["compare", str(tmp_path / "run"), "--resamples=10"])
