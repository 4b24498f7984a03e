"""One job on a local Ray meets one failure after another, and must end as if it had met none."""

import os
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from raycap.files import read_json
from raycap.models.weights import peek_state
from tests import tiny, tiny_ps3
from tests.jobs.harness import (
    Traps,
    checkpoint,
    environment,
    logged_steps,
    mlflow_runs,
    options,
    python,
    tiny_turbo,
)

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def battered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("failures")
    traps, home, seen = Traps(folder), folder / "home", SimpleNamespace(folder=folder)
    seen.data = tiny.write_coco(folder / "coco", train=40, val=6)
    seen.command = ["jobs/turbo.py", "--data", seen.data, *tiny_turbo()]

    def start(*more):
        return python(folder, environment(home) | traps.environment, *seen.command, *more)

    traps.set(pack := ".parquet")
    with start() as job:
        traps.caught(job, pack)
    traps.release(pack)
    seen.packs = list(home.glob("cache/features/*/*.parquet"))
    (run,) = (home / "runs").iterdir()

    for name in (worker := checkpoint("gan", 4), driver := checkpoint("baseline", 6)):
        traps.set(name)
    with start() as job:
        writer = traps.caught(job, worker)
        os.truncate(next(run.glob("checkpoints/.gan*.partial")), 1000)
        os.kill(writer, signal.SIGKILL)
        traps.release(worker)
        traps.caught(job, driver)
        job.process.kill()
        seen.worker_killed = job.output
    traps.release(driver)

    traps.set(interrupt := checkpoint("turbo", 4))
    with start() as job:
        traps.caught(job, interrupt)
        job.process.send_signal(signal.SIGINT)
        seen.interrupted = job.wait(130)

    traps.set(interrupt, "full")
    with start() as job:
        seen.full_disk = job.wait(1)
    traps.release(interrupt)
    seen.after_full_disk = {file.name: peek_state(file) for file in run.glob("checkpoints/*turbo*")}
    seen.runs = len(list((home / "runs").iterdir()))

    seen.run, seen.store = shutil.move(run, folder / "moved"), f"sqlite:///{home}/mlflow.db"
    shutil.rmtree(home / "cache/stages")
    with start("--out", seen.run) as job:
        seen.moved = job.wait()
    return seen


@pytest.fixture(scope="module")
def unbroken(battered):
    """Two jobs at once, on one new data set and one new MLflow store."""
    folder = battered.folder
    env, vectors = environment(folder / "new"), tiny_ps3.write_vectors(folder / "vectors.txt")
    own = {
        "captioner.vectors": vectors,
        "hold_out": "star",
        "completion.mode": "offline",
        "completion.rounds": 2,
    }
    ps3 = ["jobs/ps3.py", "--data", battered.data, "--table", *options(tiny_ps3.OPTIONS | own)]
    with (
        python(folder, env, *battered.command, "--out", folder / "turbo") as first,
        python(folder, env, *ps3, "--out", folder / "ps3") as second,
    ):
        first.wait()
        second.wait()
    return folder


def test_a_kill_while_storing_features_leaves_none_that_count(battered):
    assert not battered.packs and "46/46" in battered.worker_killed


def test_a_worker_killed_while_writing_a_checkpoint_is_replaced_and_takes_the_one_before(battered):
    assert "trying again" in battered.worker_killed
    assert "Resuming: xe is finished, damsm is finished, gan at step 2\n" in battered.worker_killed
    assert not list(battered.run.glob("checkpoints/.*"))


def test_the_same_command_resumes_after_sigkill_and_after_ctrl_c(battered):
    assert battered.runs == 1
    assert "baseline at step 4\n" in battered.interrupted and "Traceback" not in battered.interrupted
    assert "baseline is finished, turbo at step 2\n" in battered.full_disk


def test_a_full_disk_stops_the_job_with_its_last_good_checkpoint(battered):
    assert "the disk is full" in battered.full_disk.splitlines()[-1] and "Traceback" not in battered.full_disk
    assert battered.after_full_disk[checkpoint("turbo", 2)]["mlflow_run_id"]


def test_a_moved_run_resumes_without_the_cache_and_ends_with_the_unbroken_weights(battered, unbroken):
    assert "turbo at step 2\n" in battered.moved
    for file in (
        "model/weights.safetensors",
        "model-baseline/weights.safetensors",
        "checkpoints/turbo.safetensors",
    ):
        torch.testing.assert_close(
            load_file(battered.run / file), load_file(unbroken / "turbo" / file), atol=0, rtol=0
        )


def test_mlflow_has_one_run_with_each_step_once(battered):
    client, (record,) = mlflow_runs(battered.store, "turbo")
    assert record.info.status == "FINISHED"
    every, quarters, final, steps = tuple(range(1, 9)), (2, 4, 6, 8), (0,), logged_steps(client, record)
    assert steps["gan"] == {every, every[::2]}  # the DAMSM loss is added at every second step
    assert steps["damsm"] == {every} and steps["xe"] == {every, quarters}
    assert steps["baseline"] == steps["turbo"] == {every, quarters, final}


def test_two_jobs_at_once_share_one_store(unbroken):
    for job in ("turbo", "ps3"):
        assert [run.info.status for run in mlflow_runs(f"sqlite:///{unbroken}/new/mlflow.db", job)[1]] == [
            "FINISHED"
        ]


def test_offline_em_stores_its_rounds_and_the_table_has_seven_rows(unbroken):
    metrics = read_json(unbroken / "ps3/metrics.json")
    del metrics["look_up"]
    assert len(metrics) == 7 and list(metrics)[::2] == [
        "baseline",
        "ps3",
        "baseline_cbs_true",
        "all_captions",
    ]
    assert metrics["baseline_cbs_true"]["F1"] == 1 and {"CIDEr_in", "CIDEr_out"} < metrics["ps3"].keys()
    files = sorted(unbroken.glob("ps3/completions/*/*.jsonl"))
    assert [file.parent.name for file in files] == ["round-1", "round-2"] and "star" in files[1].read_text()
