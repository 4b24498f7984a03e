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
from raycap.recipes.settings import PS3Settings, TurboSettings
from raycap.runs.folder import RunFolder
from raycap.training.learner import Learner

STORED = Path(__file__).with_name("stored")
# The job that each release ran, and the stage that gave its model.
RELEASES = {"0.1.0": (TurboSettings, "xe"), "0.2.0": (PS3Settings, "ps3")}


@pytest.mark.parametrize("name", RELEASES)
def test_its_model_and_checkpoint_give_the_captions_that_they_gave(name):
    release, stage = STORED / name, RELEASES[name][1]
    model = TrainedModel.load(release / "run/model")
    photos = [
        open_image(image) for image in column(open_prepared(release / "data").captioned("train"), "image")
    ]
    assert model.caption(photos) == read_json(release / "captions.json")
    model.captioner.output.weight.data.zero_()
    load_weights(release / f"run/checkpoints/{stage}.safetensors", {"captioner": model.captioner})
    assert model.caption(photos) == read_json(release / "captions.json")


@pytest.mark.parametrize("name", RELEASES)
def test_its_config_resolves_and_its_run_folder_can_be_taken_up(name, tmp_path):
    run = RunFolder(shutil.copytree(STORED / name / "run", tmp_path / "run"))
    settings = Request(config=str(run.config)).resolve(RELEASES[name][0])
    with run.held(settings.model_dump(mode="json")):
        assert settings.captioner.hidden == 12 and not run.read_record().finished


def test_a_stored_turbo_model_draws():
    assert TrainedModel.load(STORED / "0.1.0/run").draw(["a red star"], ["0"]).shape == (1, 16, 16, 3)


def test_a_checkpoint_from_inside_a_stage_brings_its_optimiser():
    run = STORED / "0.2.0/run"
    captioner = TrainedModel.load(run).captioner
    settings = Request(config=str(run / "config.yaml")).resolve(PS3Settings)
    learner = Learner.with_embeddings(captioner, settings.ps3)
    state = load_weights(run / "checkpoints/baseline-00000009.safetensors", {"captioner": captioner})
    learner.load_state_dict(state["learners"]["learner"])
    assert learner.schedule.last_epoch == state["step"] == 9
    assert learner.optimiser.state[captioner.output.weight]["exp_avg"].any()
