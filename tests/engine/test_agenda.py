import pytest
import torch

from raycap.engine.agenda import Agenda
from raycap.models.weights import save_weights
from raycap.runs.folder import RunFolder
from tests import tiny, tiny_ps3
from tests.tiny import turbo_stages

LOOP = {"baseline", "turbo"}
NETWORK = {"network": torch.nn.Linear(2, 2)}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return tiny.corpus(tmp_path_factory.mktemp("corpus"), tiny.settings())


def plan(corpus, settings, workers=1, run=None):
    return Agenda.of(
        turbo_stages(settings, corpus), settings, run or RunFolder.choose(None, "test"), "turbo", workers
    )


def weights(plan):
    return {name: own.weights for name, own in plan.stages.items()}


@pytest.mark.parametrize(
    ("options", "trained_again"),
    [
        ({"search.beam_size": 9}, set()),
        ({"control": "supervised"}, {"baseline"}),
        ({"beta1": 0.1}, LOOP),
        ({"gamma": 0.5}, LOOP),
        ({"adversarial.shift": 0}, {"gan", *LOOP}),
        ({"matching.gamma1": 1}, {"damsm", "gan", *LOOP}),
        ({"label_smoothing": 0.1}, {"xe", *LOOP}),
        ({"matching.weight": 3}, {"gan", *LOOP}),
        ({"alpha": "classes"}, LOOP),
        ({"xe.steps": 7}, {"xe", *LOOP}),
        ({"seed": 1}, {"xe", "damsm", "gan", *LOOP}),
        ({"seed": 1, "pretraining_seed": 0}, LOOP),
    ],
)
def test_a_setting_trains_again_just_the_stages_that_it_decides(corpus, options, trained_again):
    for file in weights(plan(corpus, tiny.settings())).values():
        save_weights(file, NETWORK)
    again = plan(corpus, tiny.settings(options)).stages
    assert {name for name, own in again.items() if own.streams} == trained_again


def test_a_cut_file_in_the_cache_is_trained_again(corpus):
    save_weights(file := weights(plan(corpus, tiny.settings()))["xe"], NETWORK)
    assert not plan(corpus, tiny.settings()).stages["xe"].streams
    file.write_bytes(file.read_bytes()[:-1])
    assert plan(corpus, tiny.settings()).stages["xe"].streams


def test_the_control_gets_the_loops_batches(corpus):
    streams = plan(corpus, tiny.settings(), workers=3).streams
    control, loop = streams["baseline-captioned"], streams["turbo-captioned"]
    assert (control.seed, control.steps, control.batch_size) == (loop.seed, loop.steps, loop.batch_size)
    assert loop.batch_size == 9


def test_a_run_resumed_with_other_workers_keeps_its_stages_out_of_other_runs(corpus, tmp_path):
    settings, run = tiny.settings(), RunFolder(tmp_path / "run")
    files = plan(corpus, settings, 1, run).stages["xe"].files
    files.save(files.at(10), 10, NETWORK, {})
    resumed, fresh = plan(corpus, settings, 2, run), plan(corpus, settings, 2)
    assert resumed.streams["xe-captioned"].start == 10 and fresh.streams["xe-captioned"].start == 0
    assert {name for name, file in weights(fresh).items() if weights(resumed)[name] == file} == {
        "damsm",
        "gan",
    }


def test_actors_decide_only_the_stage_that_they_complete_for(tmp_path):
    def files(actors):
        job, stages = tiny_ps3.job_and_stages(tmp_path, options={"actors": actors})
        return weights(
            Agenda.of(stages, job.settings, RunFolder(tmp_path / "run"), "ps3", has_actors=actors > 0)
        )

    assert files(1) == files(4)
    assert {name for name, file in files(0).items() if file != files(1)[name]} == {"ps3"}
