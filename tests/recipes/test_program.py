import pytest

from raycap.recipes.program import Program
from raycap.runs.folder import RunFolder
from tests import tiny

LOOP = {"baseline", "turbo"}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return tiny.corpus(tmp_path_factory.mktemp("corpus"), tiny.recipe())


def plan(corpus, options=None, workers=1):
    return Program.plan(tiny.recipe(options), corpus, RunFolder.choose(None, "test"), workers)


@pytest.mark.parametrize(
    ("options", "trained_again"),
    [
        ({"search.beam_size": 9}, set()),
        ({"control": "supervised"}, {"baseline"}),
        ({"beta1": 0.1}, LOOP),
        ({"gamma": 0.5}, LOOP),
        ({"adversarial.shift": 0}, {"gan", *LOOP}),
        ({"matching.gamma1": 1}, {"damsm", "gan", *LOOP}),
        ({"xe.steps": 7}, {"xe", *LOOP}),
        ({"seed": 1}, {"xe", "damsm", "gan", *LOOP}),
        ({"seed": 1, "pretraining_seed": 0}, LOOP),
    ],
)
def test_a_setting_trains_again_just_the_stages_that_it_decides(corpus, options, trained_again):
    for file in plan(corpus).checkpoints.values():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    assert plan(corpus, options).streams.keys() == trained_again


def test_the_control_gets_the_loops_batches(corpus):
    streams = plan(corpus, workers=3).streams
    control, loop = streams["baseline"], streams["turbo"]
    assert (control.seed, control.steps, control.batch_size) == (loop.seed, loop.steps, loop.batch_size)
    assert loop.batch_size == 9
