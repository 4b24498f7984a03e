"""Whole jobs, as a user starts them: on real Ray, with real MLflow."""

import ipaddress
import json
import re

import pandas as pd
import pytest
from mlflow import pyfunc

from raycap.cli import main
from raycap.files import read_json
from tests.jobs.harness import mlflow_runs

pytestmark = [pytest.mark.ray, pytest.mark.long]


def test_the_job_prints_little_and_ends_with_what_to_do_next(pair):
    output, run = pair.outputs["turbo"], pair.folder / "turbo"
    lines = output.splitlines()
    assert len(lines) < 60 and "preset smoke" in lines[0] and "pid=" not in output
    assert "Skipped 1, no such file: 1" in lines and re.search(r"\nSkipped 1, .*: 0\n", output)
    assert {entry["id"] for entry in read_json(run / "skipped.json")} == {"0", "1"}
    assert lines[-2] == f"Model:  {run / 'model'}" and "ui --backend-store-uri" in lines[-1]
    assert "pid=" in (run / "ray.log").read_text()


def test_train_says_its_plan_first_and_has_its_model_before_the_controls(pair):
    marks = ["Labelled:", "Time:", "Run folder", "\nfeatures", "The model is ready", "baseline_ps3"]
    marks += ["unlabelled photos", "Report:"]
    assert sorted(marks, key=pair.outputs["train"].index) == marks


def test_local_ray_stays_on_loopback(pair):
    def is_loopback(text):
        address = ipaddress.ip_address(text)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    assert pair.addresses
    assert {entry for entry in pair.addresses if not is_loopback(entry[0])} == set()


def test_the_stored_model_gives_the_stored_captions_and_scores(pair, tmp_path, capsys):
    run, data, out = pair.folder / "turbo", pair.folder / "coco", str(tmp_path / "r.json")
    metrics = read_json(run / "metrics.json")
    assert list(metrics) == ["look_up", "baseline", "turbo"]
    main(["caption", str(run / "model"), str(data / "val2017"), "--out", out])
    captions = [row["caption"] for row in read_json(run / "captions/turbo.json")]
    assert [row["caption"] for row in read_json(tmp_path / "r.json")] == captions and len(captions) == 7
    capsys.readouterr()
    main(["score", out, str(data / "annotations/captions_val2017.json"), "--json", "--no-java"])
    assert json.loads(capsys.readouterr().out)["Bleu_1"] == pytest.approx(metrics["turbo"]["Bleu_1"]) != 0


def test_mlflow_has_settings_versions_terms_scores_and_pictures(pair):
    client, (record,) = mlflow_runs(pair.store, "turbo")
    assert record.info.status == "FINISHED" and record.data.params["gamma"] == "0.5"
    assert {"raycap.source", "data.version"} <= record.data.tags.keys()
    scores = read_json(pair.folder / "turbo/metrics.json")["turbo"]
    assert record.data.metrics["turbo/Bleu_1"] == scores["Bleu_1"]
    for term in ("left/alpha", "right/reward", "left/discriminator", "images_per_second"):
        points = client.get_metric_history(record.info.run_id, f"turbo/{term}")
        assert [point.step for point in points] == list(range(1, 9))
    assert any("turbo" in file.path for file in client.list_artifacts(record.info.run_id, "images"))
    page = (pair.folder / "turbo/report.html").read_text()
    assert page.count('alt="The drawing') == 6 and 'alt="val_CIDEr by step"' in page


def test_train_completes_on_actors_and_leaves_a_model_that_mlflow_loads(pair):
    client, (record,) = mlflow_runs(pair.store, "train")
    assert record.info.status == "FINISHED"
    assert any(point.value for point in client.get_metric_history(record.info.run_id, "ps3/staleness"))
    (first, *_) = read_json(pair.folder / "train/captions/final.json")
    photo = pd.DataFrame({"image": [(pair.folder / "photos/captioned" / first["image_id"]).read_bytes()]})
    model = pyfunc.load_model(f"{record.info.artifact_uri}/model")
    assert model.predict(photo)["caption"][0] == first["caption"]
