"""Two real Ray Train workers."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from raycap.cluster import peers
from raycap.cluster.connection import connected
from raycap.cluster.slots import ClusterSettings, plan_slots
from raycap.cluster.trainer import fit
from raycap.data.shards import Stream
from raycap.engine.loop import CheckpointTimer, TrainingLoop
from raycap.files import read_json, write_json
from raycap.runs.events import Progress
from tests import tiny

pytestmark = [pytest.mark.ray, pytest.mark.long]
OPTIONS = {"captioner.dropout": 0, "captioner.feature_dropout": 0, "shrunk_share": 0}


def seeded_networks(bench):
    torch.manual_seed(0)
    return bench.networks()


def xe_step(bench, part):
    """The gradient that the optimiser got, and the weights after its step."""
    networks = seeded_networks(bench)
    whole = bench.batch()
    batch = replace(whole, **{name: value[part] for name, value in vars(whole).items()})
    step, gradients = bench.step("xe", networks), {}
    step.learner.clips_gradients = False  # clipping would hide a gradient of the wrong size
    step.learner.optimiser.register_step_pre_hook(
        lambda *_: gradients.update(
            {f"grad.{n}": p.grad.clone() for n, p in networks.captioner.named_parameters()}
        )
    )
    step(batch)
    return gradients | networks.captioner.state_dict()


def sent_during_the_backward_pass(rank):
    """The second worker leaves the first layer unused. Gives the exchanges under way, and the gradients."""
    first, last, exchanges = torch.nn.Parameter(torch.ones(99)), torch.nn.Parameter(torch.ones(99)), []
    hidden = first * 4 if rank == 0 else torch.full((99,), 2.0, requires_grad=True)
    with mock.patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce) as exchange:
        with peers.averaging([first, last]):
            (hidden * last).sum().backward(inputs=[first, last])
            exchanges.append(exchange.call_count)
        exchanges.append(exchange.call_count)
    return [*exchanges, first.grad[0].item(), last.grad[0].item()]


def program(bench, folder, worker):
    peers.BUCKET_BYTES = 256
    write_json(folder / f"sent-{worker.rank}", sent_during_the_backward_pass(worker.rank))
    save_file(xe_step(bench, slice(worker.rank, None, 2)), folder / f"xe-{worker.rank}")

    networks = seeded_networks(bench)
    step, seen = bench.step("turbo", networks), []
    torch.manual_seed(worker.rank)

    def train(rows):
        seen.append(rows["id"].to_pylist())
        return step(bench.context.collate(rows))

    def log(done, terms):
        worker.emit(Progress("turbo", done, 3, terms))

    timer = CheckpointTimer(600, worker.has_notice)
    TrainingLoop("turbo", 3, 4, train, log, lambda done: None, lambda done: None, timer).run(
        worker.batches("turbo", 4)
    )
    save_file(
        {name: value.contiguous() for name, value in networks.state_dict().items()},
        folder / f"turbo-{worker.rank}",
    )
    model, validation = bench.trained_model(networks.eval()), bench.experiment.validation
    captions = [
        list(validation.caption(model, bench.context, shards))
        for shards in (validation.captioned, bench.shards() + validation.captioned)
    ]
    write_json(folder / f"seen-{worker.rank}", {"batches": seen, "captioned": captions})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    bench = tiny.turbo_bench(folder, tiny.settings(OPTIONS), train=6, val=1)
    stream, events = Stream(bench.shards(), tuple(bench.rows().column_names), 3, 4, seed=0), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYCAP_HOME", str(folder))
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
        with connected() as nodes:
            plan = plan_slots(nodes, ClusterSettings(workers=2, device="cpu"))
            fit(partial(program, bench, folder), {"turbo": stream}, plan, events.append)
    return folder, bench, events


def test_two_workers_xe_step_equals_one_workers_on_the_same_batch(trained):
    folder, bench, _ = trained
    whole, half = xe_step(bench, slice(None)), xe_step(bench, slice(0, None, 2))
    assert not torch.allclose(whole["grad.output.bias"], half["grad.output.bias"], atol=1e-3)
    for rank in range(2):
        torch.testing.assert_close(load_file(folder / f"xe-{rank}"), whole, atol=2e-5, rtol=1e-4)


def test_gradients_are_sent_as_they_arrive_and_an_unused_one_counts_as_zero(trained):
    assert [read_json(trained[0] / f"sent-{rank}") for rank in range(2)] == [[2, 2, 2, 3], [1, 2, 2, 3]]


def test_two_workers_hold_equal_weights_after_turbo_steps(trained):
    folder, bench, _ = trained
    first, second = (load_file(folder / f"turbo-{rank}") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    start = seeded_networks(bench).state_dict()
    moved = {".".join(name.split(".")[:2]) for name in start if not torch.equal(start[name], first[name])}
    assert {"captioner.lstm", "gan.generator", "gan.average", "gan.discriminators"} <= moved


def test_workers_share_out_the_stream_in_equal_batches(trained):
    folder, bench, events = trained
    batches = [batch for rank in range(2) for batch in read_json(folder / f"seen-{rank}")["batches"]]
    assert [len(batch) for batch in batches] == [2] * 6
    assert sorted(key for batch in batches for key in batch) == sorted(2 * bench.rows()["id"].to_pylist())
    assert [event.step for event in events if isinstance(event, Progress)] == [0, 1, 2, 3]


def test_one_or_seven_images_on_two_workers_get_a_caption_each(trained):
    assert [len(ids) for ids in read_json(trained[0] / "seen-1")["captioned"]] == [1, 7]
