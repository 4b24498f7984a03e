"""A real sweep that is interrupted and run again."""

import csv
import signal

import pytest
import yaml

from raycap.engine.request import Request
from raycap.files import read_json
from raycap.papers.settings import PretrainSettings
from tests import tiny
from tests.jobs.harness import environment, mlflow_runs, options, python

pytestmark = [pytest.mark.ray, pytest.mark.long]
# The first rate learns. The second is stopped, and must give its slots back for the third to diverge.
SPACE = {"job": "pretrain", "search": "grid", "space": {"scst.learning_rate": [1e-4, 3.0, 1e30]}}
OPTIONS = {name: value for name, value in tiny.OPTIONS.items() if name.startswith(("pre", "back", "capt"))}
OPTIONS |= {"max_images": 64, "xe.steps": 80, "xe.learning_rate": 0.03, "scst.steps": 200, "samples": 2}
OPTIONS["threads"] = 1


def test_a_sweep_resumes_marks_its_trials_and_leaves_the_best(tmp_path):
    (space := tmp_path / "space.yaml").write_text(yaml.safe_dump(SPACE))
    home = tmp_path / "home"
    command = (tmp_path, environment(home), "jobs/sweep.py", space, *options(OPTIONS))
    with python(*command) as job:
        job.until(lambda: "trial-001 finished" in job.output)
        job.until(lambda: list(home.glob("runs/*/trials/trial-002/run.json")))
        job.process.send_signal(signal.SIGINT)
        job.wait(130)
    (sweep,) = (home / "runs").iterdir()
    written = (sweep / "trials/trial-001/metrics.json").stat().st_mtime_ns
    with python(*command) as job:
        output = job.wait()
    assert "Resuming after 1 of 3 trials" in output
    assert (sweep / "trials/trial-001/metrics.json").stat().st_mtime_ns == written
    assert len(list(home.glob("cache/stages/xe-*"))) == 1

    rows = list(csv.DictReader((sweep / "ranking.csv").read_text().splitlines()))
    statuses = {"trial-001": "finished", "trial-002": "stopped", "trial-003": "failed", "control": "finished"}
    assert "diverged" in output
    assert [(row["trial"], row["status"]) for row in rows] == list(statuses.items())
    assert float(rows[0]["CIDEr"]) == pytest.approx(
        read_json(sweep / "metrics.json")["scst"]["CIDEr"], abs=1e-4
    )
    assert Request(config=str(sweep / "config.yaml")).resolve(PretrainSettings).scst.learning_rate == 1e-4
    best = (sweep / "trials/trial-001/model/weights.safetensors").read_bytes()
    assert (sweep / "model/weights.safetensors").read_bytes() == best and (sweep / "scores.png").exists()

    records = {run.info.run_name: run for run in mlflow_runs(f"sqlite:///{home}/mlflow.db", "pretrain")[1]}
    parent = records.pop(sweep.name)
    assert {run.data.tags["mlflow.parentRunId"] for run in records.values()} == {parent.info.run_id}
    assert {name: run.data.tags["sweep.status"] for name, run in records.items()} == statuses
    ends = [run.info.status for run in (parent, *map(records.get, statuses))]
    assert ends == ["FINISHED", "FINISHED", "KILLED", "FAILED", "FINISHED"]
