"""One job on a local Ray meets one failure after another, and must end as if it had met none."""

import os
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from tests.jobs.harness import Traps, checkpoint, environment, logged_steps, mlflow_runs, python

pytestmark = [pytest.mark.ray, pytest.mark.long]


@pytest.fixture(scope="module")
def battered(tmp_path_factory, pair):
    folder = tmp_path_factory.mktemp("failures")
    traps, home, seen = Traps(folder), folder / "home", SimpleNamespace(folder=folder)

    def start(*more):
        return python(folder, environment(home) | traps.environment, *pair.command, *more)

    for name in (worker := checkpoint("gan", 4), driver := checkpoint("baseline", 6)):
        traps.set(name)
    with start() as job:
        writer = traps.caught(job, worker)
        (run,) = (home / "runs").iterdir()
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

    traps.release(interrupt)
    seen.runs = len(list((home / "runs").iterdir()))

    seen.run, seen.store = shutil.move(run, folder / "moved"), f"sqlite:///{home}/mlflow.db"
    shutil.rmtree(home / "cache/stages")
    with start("--out", seen.run) as job:
        seen.moved = job.wait()
    return seen


def test_a_worker_killed_while_writing_a_checkpoint_is_replaced_and_takes_the_one_before(battered):
    assert "trying again" in battered.worker_killed
    assert "Resuming: xe is finished, damsm is finished, gan at step 2\n" in battered.worker_killed
    assert not list(battered.run.glob("checkpoints/.*"))


def test_the_same_command_resumes_after_sigkill_and_after_ctrl_c(battered):
    assert battered.runs == 1
    assert "baseline at step 4\n" in battered.interrupted and "Traceback" not in battered.interrupted
    assert "baseline is finished, turbo at step 2\n" in battered.moved


def test_a_moved_run_resumes_without_the_cache_and_ends_with_the_unbroken_weights(battered, pair):
    for file in (
        "model/weights.safetensors",
        "model-baseline/weights.safetensors",
        "checkpoints/turbo.safetensors",
    ):
        torch.testing.assert_close(
            load_file(battered.run / file), load_file(pair.folder / "turbo" / file), atol=0, rtol=0
        )


def test_mlflow_has_one_run_with_each_step_once(battered):
    client, (record,) = mlflow_runs(battered.store, "turbo")
    assert record.info.status == "FINISHED"
    every, quarters, final, steps = tuple(range(1, 9)), (2, 4, 6, 8), (0,), logged_steps(client, record)
    assert steps["gan"] == {every, every[::2]}  # the DAMSM loss is added at every second step
    assert steps["damsm"] == {every} and steps["xe"] == {every, quarters}
    assert steps["baseline"] == steps["turbo"] == {every, quarters, final}
