"""Whole commands with real MLflow, where Ray would add only its time."""

import csv

import pytest
import yaml
from safetensors.torch import load_file

from raycap.cli import main
from raycap.files import read_json
from tests import local, tiny, tiny_ps3
from tests.jobs.harness import options, tiny_turbo
from tests.train_jobs import SMALL, kinds

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    local.without_ray(monkeypatch)
    monkeypatch.chdir(tmp_path)


def test_a_later_run_reuses_stages_and_a_diverging_one_keeps_them(tmp_path, capfd):
    main(["turbo", "--max-images=40", *tiny_turbo(2), "--out=first"])
    rate = ["--turbo.learning-rate=1000", "--turbo.weight-decay=1", "--turbo.steps=30"]
    with pytest.raises(SystemExit, match="Stage baseline diverged"):
        main(["turbo", "--config=first/config.yaml", *rate, "--out=run"])
    assert "From the cache: xe, damsm, gan\n" in capfd.readouterr().out
    for name in ("xe", "damsm", "gan"):
        file = f"checkpoints/{name}.safetensors"
        assert (tmp_path / "run" / file).read_bytes() == (tmp_path / "first" / file).read_bytes()
    assert not (tmp_path / "run/checkpoints/baseline.safetensors").exists()
    for file in tmp_path.glob("run/checkpoints/*"):
        assert all(part.isfinite().all() for part in load_file(file).values())


@pytest.mark.long
def test_real_photos_are_prepared_once_and_train_a_captioner_from_glove(real_data, tmp_path, capfd):
    own = ["--preset=smoke", "--backbone.size=128"]
    main(["prepare", str(real_data / "flickr8k"), *own, "--job=pretrain", "--out=prepared"])
    assert "\nfeatures" in capfd.readouterr().out
    own += ["--xe.steps=300", f"--captioner.vectors={real_data}/vectors/glove.6B.50d.subset.txt"]
    main(["pretrain", "--data=prepared", *own, "--java-metrics=false", "--out=run"])
    assert "\nfeatures" not in capfd.readouterr().out
    assert read_json(tmp_path / "run/model/model.json")["settings"]["captioner"]["embedding"] == 50
    assert read_json(tmp_path / "run/metrics.json")["scst"]["CIDEr"] > 0.12  # other photos' captions get 0.07


def test_offline_em_stores_its_rounds_and_the_table_has_seven_rows(tmp_path):
    own = {"captioner.vectors": tiny_ps3.write_vectors(tmp_path / "vectors.txt"), "hold_out": "star"}
    own |= {
        "completion.mode": "offline",
        "completion.rounds": 2,
        "data": tiny.write_coco(tmp_path / "coco", 40, 6),
    }
    main(["ps3", "--table", *options(tiny_ps3.OPTIONS | own), "--out=table"])
    metrics = read_json(tmp_path / "table/metrics.json")
    assert list(metrics)[1::2] == ["baseline", "ps3", "baseline_cbs_true", "all_captions"]
    assert metrics["baseline_cbs_true"]["F1"] == 1 and {"CIDEr_in", "CIDEr_out"} < metrics["ps3"].keys()
    files = sorted(tmp_path.glob("table/completions/*/*.jsonl"))
    assert [file.parent.name for file in files] == ["round-1", "round-2"] and "star" in files[1].read_text()


def test_a_sweep_of_train_ranks_its_trials_against_the_captions_alone(tmp_path):
    space = {"job": "train", "search": "grid", "metric": ["CIDEr", "F1"], "space": {"ps3.steps": [3]}}
    (tmp_path / "space.yaml").write_text(yaml.safe_dump(space))
    own = SMALL | {name: path for name, (path,) in kinds(tiny.write_archive(tmp_path / "photos")).items()}
    main(["sweep", "space.yaml", *options(own | {"max_images": 99}), "--out=sweep"])
    rows = csv.DictReader((tmp_path / "sweep/ranking.csv").read_text().splitlines())
    scores = read_json(tmp_path / "sweep/metrics.json")
    for row, name in zip(rows, ("final", "baseline"), strict=True):
        assert float(row["CIDEr+F1"]) == pytest.approx(scores[name]["CIDEr"] + scores[name]["F1"], abs=1e-4)
