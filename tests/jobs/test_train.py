"""`raycap train` with the small captioner on real Ray and MLflow: the job, its model served, and a sweep."""

import csv

import pandas as pd
import pytest
import yaml
from mlflow import pyfunc

import raycap
from raycap.files import read_json
from tests import local, tiny
from tests.jobs.harness import environment, mlflow_runs, options, python

pytestmark = pytest.mark.ray
SMALL = {name: value for name, value in tiny.OPTIONS.items() if name.startswith(("pre", "back"))} | {
    "base": "none"
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return tiny.write_archive(tmp_path_factory.mktemp("train"))


def kinds(photos):
    return options(
        {"data": photos / "captioned", "labelled": photos / "labelled", "unlabelled": photos / "bare"}
    )


def test_a_job_says_its_plan_first_and_leaves_a_model_that_mlflow_serves(photos):
    env, run = environment(photos / "home"), photos / "run"
    with python(photos, env, "jobs/train.py", *options(SMALL), *kinds(photos), f"--out={run}") as job:
        output = job.wait()
    marks = [
        "Labelled:",
        "Time:",
        "Run folder",
        "features",
        "The model is ready",
        "baseline_ps3",
        "unlabelled photos",
        "Report:",
    ]
    assert sorted(marks, key=lambda mark: output.index(f"\n{mark}" if mark == "features" else mark)) == marks
    client, (record,) = mlflow_runs(f"sqlite:///{photos}/home/mlflow.db", "train")
    assert record.info.status == "FINISHED"
    assert record.data.metrics["final/F1"] == read_json(run / "metrics.json")["final"]["F1"]
    assert any(point.value for point in client.get_metric_history(record.info.run_id, "ps3/staleness"))
    (first, *_) = read_json(run / "captions/final.json")
    photo = pd.DataFrame({"image": [(photos / "captioned" / first["image_id"]).read_bytes()]})
    assert (
        pyfunc.load_model(f"{record.info.artifact_uri}/model").predict(photo)["caption"][0]
        == first["caption"]
    )


def test_a_teacher_captions_the_unlabelled_photos_on_the_actor_pool(photos, monkeypatch):
    monkeypatch.setenv("RAYCAP_HOME", str(photos / "home"))
    own = SMALL | {"data": str(photos / "captioned"), "no_control": True}
    local.run("train", own | {"xe.steps": 40}, teacher := photos / "teacher")
    own |= {"unlabelled": photos / "bare", "learn_from": teacher, "out": photos / "pupil"}
    with python(photos, environment(photos / "home"), "jobs/train.py", *options(own)) as job:
        assert "Learning from 4 of 6 photos that it captioned" in job.wait()
    rows = pd.concat(map(pd.read_parquet, photos.glob("home/cache/captions/*/*.parquet")))
    said = raycap.load(teacher).caption(sorted(photos.glob("bare/*")))
    assert sorted(captions[0] for captions in rows["written"]) == sorted(said)


def test_a_sweep_ranks_its_trials_against_the_captions_alone(photos):
    space = {
        "job": "train",
        "search": "grid",
        "metric": ["CIDEr", "F1"],
        "space": {"scst.learning_rate": [1e-3]},
    }
    (photos / "space.yaml").write_text(yaml.safe_dump(space))
    command = [
        "jobs/sweep.py",
        photos / "space.yaml",
        *options(SMALL),
        *kinds(photos),
        "--actors=0",
        f"--out={photos / 'sweep'}",
    ]
    with python(photos, environment(photos / "home"), *command) as job:
        job.wait()
    rows = list(csv.DictReader((photos / "sweep/ranking.csv").read_text().splitlines()))
    scores = read_json(photos / "sweep/metrics.json")
    for row, name in zip(rows, ("final", "baseline"), strict=True):
        assert float(row["CIDEr+F1"]) == pytest.approx(scores[name]["CIDEr"] + scores[name]["F1"], abs=1e-4)
