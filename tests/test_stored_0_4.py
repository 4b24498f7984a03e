"""The runs, loss curves and captions that 0.4.0 wrote for tiny networks. They are never regenerated."""

import shutil
import warnings
from pathlib import Path

import pytest
import torch

import raycap
from raycap.data.results import read_results
from raycap.files import read_json
from raycap.models.upgrade import read_split
from raycap.models.weights import peek_state, read_tensors
from raycap.runs.events import Progress
from tests import local
from tests.train_jobs import trained

pytestmark = pytest.mark.slow

STORED = Path(__file__).with_name("stored") / "0.4.0"
WRITTEN_IN = "/tmp/raycap-0.4.0"
GOLDEN = read_json(STORED / "golden.json")


@pytest.fixture
def release(tmp_path):
    """A copy whose files name the folder that it now lies in."""
    folder = shutil.copytree(STORED, tmp_path / "0.4.0")
    for file in (folder / "jobs.json", *folder.glob("*/model*/model.json"), *folder.glob("*/config.yaml")):
        file.write_text(file.read_text("utf-8").replace(WRITTEN_IN, str(folder)), "utf-8")
    return folder


def run_job(release, name, out, **options):
    job = read_json(release / "jobs.json")[name]
    return local.run(job["job"], job["options"] | options, out)


def assert_curves_as_stored(name, run, changed_stages=()):
    for stage, curves in GOLDEN[name]["curves"].items():
        if stage in changed_stages:
            continue
        history = peek_state(run / f"checkpoints/{stage}.safetensors")["history"]
        for term, stored_values in curves.items():
            values = [terms[term] for _, terms in history if term in terms]
            assert values == pytest.approx(stored_values, rel=2e-3, abs=2e-3), f"{stage}/{term}"


def assert_as_stored(name, run):
    assert_curves_as_stored(name, run)
    captions = {file.stem: read_results(file) for file in (run / "captions").glob("*.json")}
    assert captions == GOLDEN[name]["captions"]


def test_the_small_captioner_gives_the_losses_and_captions_that_it_gave(release):
    run_job(release, "lstm", release / "new", max_validation=5000)
    assert_as_stored("lstm", release / "new")


def test_the_pre_training_of_turbo_learning_gives_the_losses_that_it_gave(release):
    run_job(release, "turbo", release / "new")
    assert_curves_as_stored("turbo", release / "new", changed_stages=("baseline", "turbo"))


@pytest.mark.parametrize("name", ["pretrain", "ps3"])
def test_the_papers_jobs_give_a_base_the_losses_that_they_gave(release, name):
    run_job(release, name, release / "new")
    assert_curves_as_stored(name, release / "new")


@pytest.mark.parametrize("name", ["tiles", "picks"])
def test_the_options_of_a_default_job_still_give_a_model(release, name):
    run_job(release, name, release / "new")
    assert raycap.load(release / "new").config.prior


def test_a_stopped_run_goes_on_from_its_checkpoint_and_ends_as_an_unbroken_one(release):
    run = release / "lstm-stopped"
    result = run_job(release, "lstm", run)
    first = next(
        event
        for event in result.events
        if isinstance(event, Progress) and event.stage in GOLDEN["lstm"]["curves"]
    )
    assert (first.stage, first.step) == ("final", 2)
    assert_as_stored("lstm", run)


def test_a_stopped_turbo_run_keeps_its_pre_training_and_begins_its_changed_loop_again(release):
    result = run_job(release, "turbo", release / "turbo-stopped")
    assert trained(result) == ["baseline", "turbo"] and result.job.settings.judges.held_out == 0
    assert_curves_as_stored("turbo", release / "turbo-stopped", changed_stages=("baseline", "turbo"))


def test_a_stopped_run_on_a_base_keeps_its_finished_stage_and_its_split(release):
    run = release / "base-stopped"
    xe, split = read_tensors(run / "checkpoints/xe.safetensors", "captioner"), read_split(run)
    result = run_job(release, "base", run)
    assert "xe" not in trained(result) and read_split(run).set_aside == split.set_aside
    model = raycap.load(run, "cpu")
    torch.testing.assert_close(model.captioner.state_dict(), xe)
    assert not model.config.naming.is_in_prompt


def test_a_finished_run_that_is_started_again_keeps_its_model(release):
    run = release / "base-finished"
    weights = (run / "model/weights.safetensors").read_bytes()
    result = local.run("train", {}, run, config=str(run / "config.yaml"))
    (kept,) = run.glob("earlier/*/model/weights.safetensors")
    assert kept.read_bytes() == weights and "are kept in" in result.text


def test_a_model_keeps_its_names_and_facts_and_its_offers_become_its_prior(release):
    stored = read_json(release / "captions.json")
    settings = read_json(release / "base-finished/model/model.json")["settings"]
    model = raycap.load(release / "base-finished", "cpu")
    assert list(model.config.prior.captions) == settings["offers"]
    assert list(model.config.naming.names) == list(settings["naming"]["names"])

    photos = [release / name for name in stored["photos"]]
    with warnings.catch_warnings(action="ignore"):  # a tiny model runs into its length limit
        for call in stored["calls"]:
            captions = model.caption(photos, **call["options"])
            for caption, earlier in zip(captions, call["captions"], strict=True):
                assert model.config.names_in(caption) == model.config.names_in(earlier)

    first = stored["calls"][0]
    captions = model.caption(photos, **first["options"])
    for caption, facts in zip(captions, first["options"]["facts"], strict=True):
        assert all(fact in caption for fact in facts.values())


def reword_a_caption(release):
    (table,) = release.glob("photos/**/*.csv")
    table.write_text(table.read_text("utf-8").replace(" a ", " one ", 1), "utf-8")


def remove_a_photo(release):
    min(release.glob("photos/bare/*")).unlink()


@pytest.mark.parametrize("change", [reword_a_caption, remove_a_photo])
def test_a_stopped_run_whose_data_has_changed_since_takes_no_checkpoint(release, change):
    change(release)
    result = run_job(release, "base", release / "base-stopped")
    assert [name for name, stage in result.plan.stages.items() if stage.saved] == []
