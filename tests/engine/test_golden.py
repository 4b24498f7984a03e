"""The stages that have not changed against the loss curves of 0.2.0, and its runs taken up again."""

import shutil
from pathlib import Path

import pytest

from raycap.cli import main
from raycap.data.prepared import read_prepared
from raycap.files import read_json
from raycap.lstm.vectors import read_vectors
from raycap.models.weights import peek_state
from raycap.runs.events import Progress
from tests import local

STORED = Path(__file__).parents[1] / "stored"
RUNS, DATA = STORED / "0.2.0-runs", STORED / "0.2.0/data"
JOBS, GOLDEN = read_json(RUNS / "jobs.json"), read_json(RUNS / "golden.json")
VECTORS = "/tmp/raycap-0.2.0/vectors.txt"


@pytest.fixture(autouse=True)
def vectors_where_they_were(monkeypatch):
    """Their path is a setting of the stored runs."""
    monkeypatch.setattr("raycap.lstm.plan.check_vectors", lambda path: None)
    monkeypatch.setattr(
        "raycap.lstm.embeddings.read_vectors", lambda path, words: read_vectors(RUNS / "vectors.txt", words)
    )


def job_and_options(name):
    options = JOBS["shared"] | JOBS["jobs"][name] | {"data": str(DATA)}
    job = options.pop("job")
    if job == "turbo":
        options |= JOBS["drawing"] | {"control": "reward"}
    if job == "ps3":
        options |= {"captioner.vectors": VECTORS, "names_once": False}
    return job, options


def assert_golden(name, run):
    for stage, curves in GOLDEN[name]["curves"].items():
        if JOBS["jobs"][name]["job"] == "turbo" and stage not in ("xe", "damsm"):
            continue
        state = peek_state(run / f"checkpoints/{stage}.safetensors")
        for term, values in curves.items():
            ours = [terms[term] for _, terms in state["history"] if term in terms]
            assert ours == pytest.approx(values, rel=2e-3, abs=2e-3), f"{stage}/{term}"


def moved_here(name, folder):
    """The run, with its data's path as it is on this machine."""
    config = shutil.copytree(RUNS / name, folder / "run") / "config.yaml"
    config.write_text(config.read_text().replace("/tmp/raycap-0.2.0/data", str(DATA)))
    return config.parent


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(GOLDEN.keys() - {"semi", "features"}))
def test_each_stage_has_the_losses_that_it_had(name, tmp_path):
    result = local.run(*job_and_options(name), tmp_path / "run")
    assert_golden(name, tmp_path / "run")
    assert list(result.scores) == ["look_up", *GOLDEN[name]["CIDEr"]]
    del result.scores["look_up"]
    if name == "pretrain":
        assert {model: row["CIDEr"] for model, row in result.scores.items()} == pytest.approx(
            GOLDEN[name]["CIDEr"]
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "stage", "step"), [("pretrain", "xe", 4), ("turbo", "baseline", 0), ("ps3", "ps3", 4)]
)
def test_a_stopped_run_resumes_from_its_checkpoint_and_ends_as_an_unbroken_one(name, stage, step, tmp_path):
    """Turbo learning keeps its pre-training alone, since its loop has changed."""
    run = moved_here(f"{name}-stopped", tmp_path)
    result = local.run(name, {}, run, config=str(run / "config.yaml"))
    first = next(event for event in result.events if isinstance(event, Progress))
    assert (first.stage, first.step) == (stage, step)
    assert_golden(name, run)


def test_a_finished_run_compares_and_captions_and_trains_nothing_again(tmp_path, capsys):
    run = moved_here("ps3-finished", tmp_path)
    main(["compare", str(run), "--resamples", "10"])
    assert f"{GOLDEN['ps3']['CIDEr']['ps3']:.3f}" in capsys.readouterr().out
    photo = next(record for record in read_prepared(DATA).records if record.split == "val")
    (tmp_path / "photo.jpg").write_bytes(photo.content())
    main(["caption", str(run), str(tmp_path / "photo.jpg")])
    stored = {entry["image_id"]: entry["caption"] for entry in read_json(run / "captions/ps3.json")}
    assert capsys.readouterr().out == stored[photo.id] + "\n"
    assert not local.run("ps3", {}, run, config=str(run / "config.yaml")).plan.streams
