"""Files that earlier releases wrote. They are never regenerated."""

import shutil
from pathlib import Path

import pytest

from raycap.data.images import open_image
from raycap.data.prepared import open_prepared
from raycap.data.shards import column
from raycap.files import read_json
from raycap.models.trained import TrainedModel
from raycap.models.weights import load_weights
from raycap.recipes.request import Request
from raycap.recipes.settings import TurboSettings
from raycap.runs.folder import RunFolder

pytestmark = pytest.mark.parametrize(
    "release", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda path: path.name
)


def test_its_model_and_checkpoint_give_the_captions_that_they_gave(release):
    model = TrainedModel.load(release / "run/model")
    photos = [
        open_image(image) for image in column(open_prepared(release / "data").captioned("train"), "image")
    ]
    assert model.caption(photos) == read_json(release / "captions.json")
    assert model.draw(["a red star"], ["0"]).shape == (1, 16, 16, 3)
    model.captioner.output.weight.data.zero_()
    load_weights(release / "run/checkpoints/xe.safetensors", {"captioner": model.captioner})
    assert model.caption(photos) == read_json(release / "captions.json")


def test_its_config_resolves_and_its_run_folder_can_be_taken_up(release, tmp_path):
    run = RunFolder(shutil.copytree(release / "run", tmp_path / "run"))
    settings = Request(config=str(run.config)).resolve(TurboSettings)
    with run.held(settings.model_dump(mode="json")):
        assert settings.drawing.condition == 4 and not run.read_record().finished
