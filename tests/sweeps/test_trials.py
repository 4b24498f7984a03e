"""What a sweep asks of a trial. Ray Tune's own part is in tests/jobs/test_sweep.py."""

import pytest
import yaml

from raycap.cli import main
from raycap.data.results import read_results
from raycap.evaluation.evaluator import Evaluator
from raycap.files import read_json
from tests import local, tiny, tiny_bases
from tests.train_jobs import on_base

pytestmark = pytest.mark.slow


def sweep(folder, monkeypatch, space, settings):
    """Gives the quarters after which its one trial reported a score."""
    quarters = []

    def tune_trials(run, book, *more):
        name, values = book.begin()
        book.end(name, run(name, values, lambda quarter, score: quarters.append(quarter)), "")

    local.without_ray(monkeypatch)
    monkeypatch.setattr("raycap.cluster.tuning.tune_trials", tune_trials)
    (folder / "space.yaml").write_text(yaml.safe_dump(space | {"search": "grid", "settings": settings}))
    main(["sweep", str(folder / "space.yaml"), "--out", str(folder / "sweep")])
    return quarters


def test_a_base_is_scored_on_its_way_though_validation_chooses_none_of_its_weights(tmp_path, monkeypatch):
    photos = tiny.write_archive(tmp_path)
    tiny_bases.write_base(photos / "base")
    settings = on_base(photos) | {"data": str(photos / "captioned"), "xe.steps": 4}
    space = {"job": "train", "space": {"xe.learning_rate": [1e-3]}}
    assert sweep(tmp_path, monkeypatch, space, settings) == [1, 2, 3]
    (note,) = read_json(tmp_path / "sweep/trials/trial-001/notes.json")
    assert "scored photos also chose the best trial" in note


def test_a_trial_is_ranked_by_half_of_the_photos_and_reported_on_the_others(tmp_path, monkeypatch):
    settings = {
        name: value for name, value in tiny.OPTIONS.items() if name.startswith(("pre", "back", "capt"))
    }
    settings |= {"max_images": 400, "xe.steps": 30, "xe.learning_rate": 0.03}
    sweep(tmp_path, monkeypatch, {"job": "pretrain", "space": {"gamma": [0.5]}}, settings)

    trial = tmp_path / "sweep/trials/trial-001"
    references = read_json(trial / "split.json")["references"]
    tuning, scored = (read_results(trial / f"captions/{name}.json") for name in ("scst-tuning", "scst"))
    assert len(tuning) == len(scored) == 50 and tuning.keys().isdisjoint(scored)

    def cider(captions):
        return Evaluator({photo: references[photo] for photo in captions}).scores(captions).values["CIDEr"]

    ranked_by = read_json(tmp_path / "sweep/trials.json")["trials"][1]["score"]
    reported = read_json(tmp_path / "sweep/metrics.json")["scst"]["CIDEr"]
    assert (ranked_by, reported) == pytest.approx((cider(tuning), cider(scored))) and ranked_by != reported
