import json
import shutil

import pytest
from PIL import Image

from raycap.cli import main
from raycap.data.images import open_image
from raycap.evaluation.validation import caption_shards
from raycap.models.trained import TrainedModel
from tests import tiny


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """A model in ./model and its validation photos in ./photos; gives the captions that evaluation made."""
    recipe = tiny.recipe()
    workshop = recipe.workshop(tiny.corpus(tmp_path, recipe, val=3), tiny.CPU)
    networks = tiny.networks(workshop).eval()
    networks.captioner.output.weight.data *= 20
    model = workshop.model(networks)
    model.save(tmp_path / "first")
    shutil.move(tmp_path / "first", tmp_path / "model")
    (tmp_path / "photos").mkdir()
    for scene in tiny.scenes(7)[4:7]:
        (tmp_path / "photos" / f"{scene.id}.jpg").write_bytes(scene.image)
    monkeypatch.chdir(tmp_path)
    return {
        f"{key}.jpg": text
        for key, text in caption_shards(model, workshop.corpus.val, workshop.collate).items()
    }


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
        ("model.json", lambda old: old.replace(b'"format": 1', b'"format": 99'), "upgrade raycap"),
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
