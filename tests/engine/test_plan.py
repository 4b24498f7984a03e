from dataclasses import dataclass, replace

import pytest
import torch

from raycap.engine.plan import ExecutionPlan, stage_identity
from raycap.engine.stage import Term
from raycap.methods.cross_entropy import CrossEntropy
from raycap.models.weights import save_weights
from raycap.papers.turbo import with_attngan
from raycap.runs.folder import RunFolder
from tests import local, tiny, tiny_ps3

LOOP = {"baseline", "turbo"}
NETWORK = {"network": torch.nn.Linear(2, 2)}


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return tiny.turbo_bench(tmp_path_factory.mktemp("bench"), tiny.settings())


def plan(bench, settings, workers=1, run=None):
    """The turbo job on the bench's photos, with these settings."""
    config = bench.model.config.model_copy(update={"search": settings.search})
    model = replace(bench.model, config=config)
    (loop,) = bench.stage("turbo").terms
    photos = bench.shards()
    stages = with_attngan(settings, model, bench.experiment.validation, loop.judges, photos, photos)
    experiment = bench.experiment._replace(stages=stages)
    return ExecutionPlan.of(experiment, settings, run or RunFolder.choose(None, "test"), "turbo", workers)


def weights(plan):
    return {name: stage.weights for name, stage in plan.stages.items()}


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
def test_a_setting_trains_again_just_the_stages_that_it_decides(bench, options, trained_again):
    for file in weights(plan(bench, tiny.settings())).values():
        save_weights(file, NETWORK)
    again = plan(bench, tiny.settings(options)).stages
    assert {name for name, stage in again.items() if stage.streams} == trained_again


def test_a_cut_file_in_the_cache_is_trained_again(bench):
    save_weights(file := weights(plan(bench, tiny.settings()))["xe"], NETWORK)
    assert not plan(bench, tiny.settings()).stages["xe"].streams
    file.write_bytes(file.read_bytes()[:-1])
    assert plan(bench, tiny.settings()).stages["xe"].streams


def test_the_control_gets_the_loops_batches(bench):
    streams = plan(bench, tiny.settings(), workers=3).streams
    control, loop = streams["baseline-captioned"], streams["turbo-captioned"]
    assert (control.seed, control.steps, control.batch_size) == (loop.seed, loop.steps, loop.batch_size)
    assert loop.batch_size == 9


def test_a_run_resumed_with_other_workers_keeps_its_stages_out_of_other_runs(bench, tmp_path):
    settings, run = tiny.settings(), RunFolder(tmp_path / "run")
    checkpoints = plan(bench, settings, 1, run).stages["xe"].checkpoints
    checkpoints.save(checkpoints.at(10), 10, NETWORK, {})
    resumed, fresh = plan(bench, settings, 2, run), plan(bench, settings, 2)
    assert resumed.streams["xe-captioned"].start == 10 and fresh.streams["xe-captioned"].start == 0
    assert {name for name, file in weights(fresh).items() if weights(resumed)[name] == file} == {
        "damsm",
        "gan",
    }


def test_actors_decide_only_the_stage_that_they_complete_for(tmp_path):
    def files(actors):
        job = tiny_ps3.job(tmp_path, options={"actors": actors})
        run = RunFolder(tmp_path / "run")
        return weights(
            ExecutionPlan.of(local.experiment(job), job.settings, run, "ps3", has_actors=actors > 0)
        )

    assert files(1) == files(4)
    assert {name for name, file in files(0).items() if file != files(1)[name]} == {"ps3"}


@dataclass(frozen=True)
class RenamedCrossEntropy(Term):
    """`CrossEntropy`, with other names for its class and for `smoothing`."""

    kind = CrossEntropy.kind
    epsilon: float

    def bind(self, context, networks):
        raise NotImplementedError


class AnotherLoss(CrossEntropy):
    kind = "another loss"


def test_a_stages_identity_follows_its_terms_kind_and_values_and_not_their_names(bench):
    stage = bench.stage("xe")
    (source,) = stage.sources

    def identity(term):
        return stage_identity(replace(stage, terms=[term]), bench.experiment.validation, seed=0, earlier=[])

    original = identity(CrossEntropy(source, smoothing=0.1))
    assert identity(RenamedCrossEntropy(source, epsilon=0.1)) == original
    assert identity(CrossEntropy(source, smoothing=0.2)) != original
    assert identity(CrossEntropy(replace(source, batch_size=3), smoothing=0.1)) != original
    assert identity(AnotherLoss(source, smoothing=0.1)) != original
