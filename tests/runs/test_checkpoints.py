from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from raycap.cluster.loop import Worker
from raycap.data.stream import Stream
from raycap.errors import InputError, TrainingError
from raycap.recipes.program import Program
from raycap.recipes.stage_run import StageRun
from raycap.runs.checkpoints import Checkpoints
from raycap.runs.folder import RunFolder, RunRecord
from raycap.training.completion import COLUMNS, OnlineCompletions
from tests import tiny, tiny_ps3

NETWORK = {"network": torch.nn.Linear(2, 2)}


def test_the_best_and_the_last_are_kept_and_only_whole_own_files_resume(tmp_path):
    files = Checkpoints(tmp_path, "xe", "identity", "key")
    for step in range(1, 7):
        files.save(files.at(step), step, NETWORK, {})
        files.prune(step, last=2, best=min(step, 2))
    assert sorted(tmp_path.iterdir()) == [files.at(2), files.at(5), files.at(6)]
    files.at(6).write_bytes(files.at(6).read_bytes()[:-1])
    assert files.newest().step == 5 and replace(files, identity="other").newest() is None
    files.save(files.at(7), 7, NETWORK, {"format": 2})
    with pytest.raises(InputError, match="upgrade raycap"):
        files.newest()


@pytest.mark.parametrize("start", range(9))
def test_a_resumed_stream_is_the_rest_of_the_whole_one(tmp_path, start):
    stream = Stream(tiny.corpus(tmp_path, tiny.recipe(), train=7).train, ("id",), 9, 3, seed=1)

    def ids(stream):
        return [name for window in stream.windows() for name in stream.read(window)["id"].to_pylist()]

    assert ids(replace(stream, start=start)) == ids(stream)[3 * start :]


class Actors:
    """Completes at once, with the weights that were last published."""

    def __init__(self, model, completer):
        self.model, self.completer = model, completer

    def publish(self, step, weights):
        self.model.load_state_dict(weights)

    def submit(self, rows, draw):
        captions = self.completer(self.model, rows, draw)
        return lambda: captions


def ps3_run(folder, start):
    recipe = tiny_ps3.recipe(folder, options={"ps3.learning_rate": 0.1})
    workshop, stage = recipe.workshop(tiny_ps3.corpus(folder, recipe), tiny.CPU), recipe.stages()[-1]
    torch.manual_seed(start)
    networks = SimpleNamespace(captioner=workshop.build("captioner"))
    completer = replace(workshop.completer(recipe.settings.search), noise=0.5)
    batches = iter([workshop.corpus.partial[0].read(COLUMNS)] * 20)
    actors = Actors(workshop.build("captioner"), completer)
    feed = OnlineCompletions(networks.captioner, completer, batches, actors, 5, start)
    worker, files = Worker(tiny.CPU, 0, lambda event: None), Checkpoints(folder, "ps3", "", "")
    step = stage.make_step(workshop, networks)
    run = StageRun(recipe, stage, workshop, networks, step, feed, worker, RunFolder(folder), files)
    return run, workshop.corpus.train[0].read(["captions", "features"])


def test_ps3_resumes_exactly_with_completions_under_way_and_never_saves_a_nan(tmp_path):
    whole, rows = ps3_run(tmp_path, 0)
    for done in range(1, 12):
        whole.train(rows)
        if done == 4:
            whole.save(done)
    resumed, _ = ps3_run(tmp_path, 4)
    resumed.restore(resumed.checkpoints.at(4))
    for _ in range(7):
        resumed.train(rows)
    weights = [run.networks.captioner.state_dict() for run in (whole, resumed)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)

    weights[0]["output.bias"][0] = torch.nan
    with pytest.raises(TrainingError, match="diverged"):
        whole.save(11)
    assert whole.checkpoints.newest().step == 4


def test_a_run_resumed_with_other_workers_keeps_its_stages_out_of_other_runs(tmp_path):
    corpus, run = tiny.corpus(tmp_path, tiny.recipe()), RunFolder(tmp_path / "run")
    files = Program.plan(tiny.recipe(), corpus, run, 1).files["xe"]
    files.save(files.at(10), 10, NETWORK, {})
    resumed, fresh = (
        Program.plan(tiny.recipe(), corpus, one, 2) for one in (run, RunFolder(tmp_path / "new"))
    )
    assert resumed.streams["xe"].start == 10 and fresh.streams["xe"].start == 0
    shared = {name for name, file in fresh.checkpoints.items() if resumed.checkpoints[name] == file}
    assert shared == {"damsm", "gan"}


def test_only_a_stopped_run_with_the_same_settings_is_taken_up():
    run = RunFolder.choose(None, "job", settings := {"beta1": 0.5, "workers": 1})
    with run.held(settings):
        run.write_record(RunRecord("id"))
        assert RunFolder.choose(None, "job", settings) != run
        with pytest.raises(InputError, match="another job is using it"), run.held(settings):
            pass
    assert RunFolder.choose(None, "job", settings | {"workers": 2}) == run
    assert RunFolder.choose(None, "job", settings | {"beta1": 0.6}) != run
    run.write_record(RunRecord("id", finished=True))
    assert RunFolder.choose(None, "job", settings) != run
