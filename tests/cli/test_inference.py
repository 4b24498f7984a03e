import base64
import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import requests
import torch
from PIL import Image

import raycap
from raycap.cli import main
from raycap.data.images import open_image
from raycap.decoding.constraints import contains, gap
from raycap.engine.model import Networks
from raycap.models.trained import TrainedModel
from raycap.runs.serving import as_mlflow_model
from tests import tiny, tiny_ps3
from tests.jobs import harness


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """A model in ./model and its validation photos in ./photos; gives the captions that evaluation made."""
    bench = tiny.turbo_bench(tmp_path, tiny.settings(), val=3)
    networks = bench.networks().eval()
    networks.captioner.image[-1].weight.data *= 30  # so that photos get captions of their own
    networks.captioner.output.bias.data[0] = -99  # no empty captions
    model = bench.trained_model(networks)
    model.save(tmp_path / "first")
    shutil.move(tmp_path / "first", tmp_path / "model")
    (tmp_path / "photos").mkdir()
    for scene in tiny.scenes(7)[4:7]:
        (tmp_path / "photos" / f"{scene.id}.jpg").write_bytes(scene.image)
    monkeypatch.chdir(tmp_path)
    validation = bench.experiment.validation
    captions = validation.caption(model, bench.context, validation.captioned)
    return {f"{photo_id}.jpg": text for photo_id, text in captions.items()}


def test_a_moved_model_captions_photos_as_evaluation_did(saved, tmp_path, capsys):
    assert len(set(saved.values())) > 1
    (tmp_path / "photos/empty.jpg").touch()
    main(["caption", "model", "photos", "--out", "results.json"])
    assert {
        row["image_id"]: row["caption"] for row in json.loads((tmp_path / "results.json").read_text())
    } == saved
    assert "empty.jpg: not an image" in capsys.readouterr().err
    main(["caption", "model", "photos/train-4.jpg"])
    assert capsys.readouterr().out == saved["train-4.jpg"] + "\n"


def test_csv_and_parquet_hold_the_same_captions_and_no_formula(saved, tmp_path):
    (tmp_path / "photos/train-4.jpg").rename(tmp_path / 'photos/=1+1, "é".jpg')
    saved['=1+1, "é".jpg'] = saved.pop("train-4.jpg")
    for name in ("r.csv", "r.parquet"):
        main(["caption", "model", f"file://{tmp_path}/photos", "--out", name])
    columns = pq.read_table("r.parquet").to_pydict()
    assert dict(zip(columns["image_id"], columns["caption"], strict=True)) == saved
    assert columns["names"] == [[]] * len(saved)
    with (tmp_path / "r.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = {row["image_id"]: row["caption"] for row in csv.DictReader(file)}
    assert rows == {name.replace("=", "'="): text for name, text in saved.items()}


def test_python_captions_paths_bytes_and_pictures_alike(saved, tmp_path):
    model, file = raycap.load(tmp_path, "cpu"), tmp_path / "photos/train-4.jpg"
    assert model.caption([file, str(file), file.read_bytes(), Image.open(file)]) == [saved[file.name]] * 4
    (caption,) = model.caption(file, must="large", never=saved[file.name].split()[:1])
    assert "large" in caption.split() and saved[file.name].split()[0] not in caption.split()
    main(["draw", "model", "a large star", "--out", "a.png", "--seed", "3", "--device=cpu"])
    assert model.draw("a large star", seed=3).tobytes() == open_image(tmp_path / "a.png").tobytes()
    with pytest.raises(raycap.InputError, match="Photo 1: not an image"):
        model.caption([file, b""])


@pytest.mark.long
def test_an_mlflow_server_captions_a_photo(saved, tmp_path):
    port, photo = harness.free_port(), (tmp_path / "photos/train-4.jpg").read_bytes()
    with as_mlflow_model(tmp_path / "model") as folder:
        assert not list(folder.rglob("*.pkl"))
        command = ["-m", "mlflow", "models", "serve", "-m", folder, "--env-manager=local", f"--port={port}"]
        with harness.python(tmp_path, harness.environment(tmp_path / "home"), *command) as server:
            server.until(lambda: harness.listens(port), 200)
            body = {"dataframe_records": [{"image": base64.b64encode(photo).decode()}]}
            plain, forced = (
                requests.post(f"http://127.0.0.1:{port}/invocations", json=body | more, timeout=100).json()
                for more in ({}, {"params": {"must": ["large star"]}})
            )
    assert plain == {"predictions": [{"caption": saved["train-4.jpg"]}]}
    assert "large star" in forced["predictions"][0]["caption"]


def test_a_drawing_follows_its_seed_and_warns_of_unknown_words(saved, tmp_path, capsys):
    for name, seed in (("a", "1"), ("b", "1"), ("c", "2")):
        main(["draw", "model", "a large zebra", "--out", f"{name}.png", "--count", "2", "--seed", seed])
    a, b, c = (open_image(tmp_path / f"{name}.png") for name in "abc")
    assert a.size == (32, 16) and a.tobytes() == b.tobytes() != c.tobytes()
    assert "does not know zebra" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("weights.safetensors", lambda old: old[:999], "cannot be read"),
        ("model.json", lambda old: old.replace(b'"hidden": 12', b'"hidden": 13'), "do not fit"),
        ("model.json", lambda old: old.replace(b'"format": 5', b'"format": 99'), "upgrade raycap"),
        ("model.json", lambda old: b"[]", "does not describe"),
    ],
)
def test_a_damaged_model_is_named(saved, tmp_path, file, damage, message):
    path = tmp_path / "model" / file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SystemExit, match=message):
        main(["caption", "model", "photos"])


def test_the_python_api_takes_any_pillow_picture(saved, tmp_path):
    model = TrainedModel.load(tmp_path / "model")
    grey = Image.new("L", (9, 5), 90)
    assert model.caption([grey]) == model.caption([grey.convert("RGB")])


def test_captions_keep_to_must_never_and_a_pattern(saved, tmp_path, capsys):
    (tmp_path / "synonyms.txt").write_text("fence, wall\n")
    used = {word for text in saved.values() for word in text.split()}
    banned = min(used - {"wall", "on", "a", "there", "is"})
    constraints = ["--must", "fence", "--must", "on a", "--never", banned, "--pattern", "there is .*"]
    main(["caption", "model", "photos", "--synonyms", "synonyms.txt", *constraints])
    captions = [line.split("\t")[1] + " " for line in capsys.readouterr().out.splitlines()]
    assert len(captions) == 3
    for text in captions:
        assert (
            text.startswith("there is ")
            and " wall " in text
            and " on a " in text
            and banned not in text.split()
        )


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        (["--must", "zebra"], "vocabulary lacks 'zebra';"),
        (["--must", "wall", "--never", "wall"], "cannot be satisfied: they contradict"),
        (["--must", "a wall " * 6], "cannot be satisfied: they need 12 words"),
        (["--must", "wall", "--sample"], "--sample cannot"),
    ],
)
def test_constraints_that_cannot_be_met_give_no_caption(saved, capsys, constraints, message):
    with pytest.raises(SystemExit, match=message):
        main(["caption", "model", "photos", *constraints])
    assert capsys.readouterr().out == ""


def test_completion_says_none_for_just_the_photo_whose_automaton_cannot_be_met(saved, tmp_path):
    photos = [open_image(tmp_path / "photos/train-4.jpg")] * 2
    completed = TrainedModel.load(tmp_path / "model").complete(photos, [contains("zebra"), gap()])
    assert completed == [None, saved["train-4.jpg"]]


def up_down(folder, channels=None):
    """With `channels`, a model of bottom-up features."""
    bench = tiny_ps3.bench(folder, options={"captioner.kind": "updown", "backbone.grid": 2})
    spec = bench.model
    if channels:
        spec = replace(spec, channels=channels, config=spec.config.model_copy(update={"channels": channels}))
    networks = Networks()
    networks.captioner = spec.new_captioner(tiny.CPU).eval()
    model = spec.trained_model(networks, tiny.CPU)
    search = model.config.search.model_copy(update={"min_words": 4})
    replace(model, config=model.config.model_copy(update={"search": search})).save(folder / "model")
    return str(folder / "model")


def test_attention_pictures_have_a_tile_for_each_word(saved, tmp_path):
    main(
        ["caption", up_down(tmp_path / "up"), "photos", "--pattern=a red star on a wall", "--attention=maps"]
    )
    assert [open_image(tmp_path / f"maps/{name}.png").size for name in saved] == [(6 * 144, 2 * 166)] * 3
    with pytest.raises(SystemExit, match="attends to no grid"):
        main(["caption", "model", "photos", "--attention=maps"])


def test_a_model_of_bottom_up_features_captions_from_each_photos_own(saved, tmp_path, capsys):
    folder, expected = up_down(tmp_path / "up", channels=5), []
    (tmp_path / "regions").mkdir()
    for count, name in enumerate(saved, start=1):
        regions = (9 * torch.randn(count, 5)).half().float()
        np.savez(tmp_path / "regions" / name.removesuffix(".jpg"), feat=regions.numpy())
        expected.append(f"{name}\t{TrainedModel.load(tmp_path / folder).caption_features(regions[None])[0]}")
    capsys.readouterr()
    main(["caption", folder, "photos", "--features=regions"])
    assert capsys.readouterr().out.splitlines() == expected
    with pytest.raises(SystemExit, match="give them with --features"):
        main(["caption", folder, "photos"])
