"""All on one real Ray, which counts two GPUs that are not there."""

import json
import os
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from unittest.mock import Mock

import pytest
import ray
import torch
import torch.distributed as dist
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raycap.cli import main
from raycap.cluster import nodes
from raycap.cluster.connection import connected
from raycap.cluster.nodes import Gpu
from raycap.cluster.peers import average_in_place, wait_for_all
from raycap.cluster.ray_private import draining_nodes, pause_between_steps
from raycap.cluster.slots import ClusterSettings, Node, PoolSettings, plan_slots
from raycap.cluster.streams import numbered
from raycap.cluster.trainer import fit
from raycap.data.readers.discovery import read_data
from raycap.data.record import Record, key_of
from raycap.data.settings import DataSettings
from raycap.data.shards import Stream
from raycap.engine.photos import damaged_photos, hashed_on_the_cluster
from raycap.engine.request import Request
from raycap.errors import InputError, TrainingError, WorkerLostError, own_words
from raycap.locations import StorageError
from raycap.lstm.painter import TextEncoder
from raycap.lstm.settings import TextEncoderSettings
from raycap.papers.damsm import ImageEncoder, matching_loss
from raycap.papers.settings import MatchingSettings
from raycap.runs.caption_output import CaptionOutput
from tests import local, tiny

pytestmark = [pytest.mark.ray, pytest.mark.long]
without_cuda = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU that torch cannot use")
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYCAP_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        patch.setenv("RAY_OVERRIDE_RESOURCES", json.dumps({"CPU": 2, "GPU": 2}))
        for name in ("RAY_worker_niceness", "CUDA_VISIBLE_DEVICES"):
            patch.delenv(name, raising=False)
        with connected() as counted:
            assert counted == [Node(2, 2)]
            yield


def test_workers_have_the_drivers_priority():
    def look():
        return os.nice(0), os.environ["RAY_worker_niceness"]  # noqa: SIM112

    assert ray.get(ray.remote(look).remote()) == (os.nice(0), "0")


def test_a_tasks_clear_error_is_shown_without_rays_traceback():
    def fail():
        raise InputError("the disk is full.")

    with pytest.raises(InputError, match="line") as caught:
        ray.get(ray.remote(fail).remote())
    assert own_words(caught.value) == "the disk is full."


def test_an_error_closes_its_iterators_while_ray_is_still_there():
    closed = []

    def answers():
        try:
            yield "the disk is full."
        finally:
            closed.append(True)

    def work():
        iterator = answers()
        raise InputError(next(iterator))

    with pytest.raises(InputError) as caught, connected():
        work()
    assert closed and caught.value.__traceback__


@without_cuda
def test_a_gpu_that_torch_cannot_use_is_left_out_or_refused_without_a_wait():
    assert nodes.usable_nodes() == [Node(2, 0)]
    assert (
        "1 worker with 2 CPU threads (torch cannot use the GPU"
        in nodes.plan_now(ClusterSettings()).describe()
    )
    with pytest.raises(InputError, match=r"torch cannot use the GPU .*--device cpu"):
        nodes.wait_for_plan(ClusterSettings(device="cuda", wait_minutes=0.1), pytest.fail)


def test_the_plan_names_a_gpu_that_works(monkeypatch):
    monkeypatch.setattr(nodes, "_answers", {ray.get_runtime_context().get_node_id(): Gpu("L40S")})
    assert nodes.plan_now(ClusterSettings()).describe() == "2 workers with 1 GPU each (L40S)"


@pytest.mark.parametrize(("actors", "share"), [(2, 0.5), (4, 0.25)])
def test_ray_gives_each_trainer_its_own_gpu_and_has_room_for_the_actors(actors, share):
    plan = plan_slots([Node(8, 2)], PoolSettings(actors=actors, actor_gpus=share))
    assert len(set(gpus_given([plan.trainers.gpus] * 2, [plan.actors.gpus] * actors))) == 2


def gpus_given(trainers, actors):
    """The trainers' devices. As in a job, the actors come once the trainers are placed."""
    groups = []
    try:
        for shares in (trainers, actors):
            groups.append(ray.util.placement_group([{"GPU": share} for share in shares], "PACK"))
            assert groups[-1].wait(60)
        ask = ray.remote(num_cpus=0, max_calls=0)(lambda: str(ray.get_gpu_ids()[0]))
        places = [PlacementGroupSchedulingStrategy(groups[0], rank) for rank in range(len(trainers))]
        return [ray.get(ask.options(num_gpus=trainers[0], scheduling_strategy=at).remote()) for at in places]
    finally:
        for group in groups:
            ray.util.remove_placement_group(group)


def test_a_trial_of_a_parallel_sweep_asks_for_the_nodes_of_all_and_takes_its_request_back():
    before = set(ray.util.placement_group_table())
    with pytest.raises(InputError, match="Each of 6 workers"):
        nodes.wait_for_plan(ClusterSettings(device="cpu", workers=2, wait_minutes=0.01), print, jobs=3)
    (asked,) = (group for key, group in ray.util.placement_group_table().items() if key not in before)
    assert len(asked["bundles"]) == 6 and asked["state"] == "REMOVED"


def test_ray_still_lists_draining_nodes_and_calls_the_pause(monkeypatch):
    assert draining_nodes() == set()
    pauses, dataset = [], numbered(2).map(lambda row: row)
    monkeypatch.setattr("raycap.cluster.ray_private.sleep", pauses.append)
    pause_between_steps(dataset)
    assert len(dataset.take_all()) == 2 and pauses


@pytest.fixture
def many_photos(tmp_path, monkeypatch):
    """More than a task's worth, which this process is not allowed to read. The first is no picture."""
    root = tiny.write_coco(tmp_path / "coco", train=11, val=1)
    (root / "train2017/0.jpg").write_bytes(b"text")
    keys = {file.stem: key_of(file.read_bytes()) for file in root.rglob("*.jpg")}
    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
    monkeypatch.setattr("raycap.engine.photos.PHOTOS_IN_A_TASK", 5)
    monkeypatch.setattr(Record, "content", Mock(side_effect=AssertionError("the driver read a photo")))
    return root, keys


def test_ray_data_hashes_loose_photos_and_finds_the_damaged_ones(many_photos):
    root, keys = many_photos
    job = local.plan_job("turbo", Request(tiny.OPTIONS | {"data": str(root), "device": "cpu"}))
    assert {photo.id: photo.key for photo in job.table.photos} == keys
    assert damaged_photos(job.table.photos, Mock()) == [("0", str(root / "train2017/0.jpg"), "not an image")]


def test_a_photo_that_a_task_cannot_read_is_missing_and_the_others_keep_their_order(many_photos, capfd):
    root, keys = many_photos
    data = read_data(str(root), DataSettings())
    (root / "train2017/3.jpg").unlink()
    (hashed,) = hashed_on_the_cluster([data], ClusterSettings())
    ids = [photo.id for photo in data.records if photo.id != "3"]
    assert [(photo.id, photo.key) for photo in hashed.records] == [(name, keys[name]) for name in ids]
    assert [entry.id for entry in hashed.missing] == ["3"] and not capfd.readouterr().out


def test_a_roll_call_ends_once_the_nodes_have_answered_or_are_gone(monkeypatch):
    answers = [[*nodes._active_nodes(), {"NodeID": ray.NodeID.from_random().hex()}]] * 4
    real = nodes._active_nodes
    monkeypatch.setattr(nodes, "_active_nodes", lambda: answers.pop() if answers else real())
    monkeypatch.setattr(nodes, "_ROLL_CALL_SECONDS", float("inf"))
    nodes.wait_for_roll_call()
    assert not answers


def damsm_gradients(rows):
    """The loss and its averaged gradients. The second half's captions are shorter, and one has a twin."""
    torch.manual_seed(0)
    settings = TextEncoderSettings(embedding=4, width=6, dropout=0)
    text, image, regions = TextEncoder(settings, 9), ImageEncoder(settings, 5), torch.randn(4, 3, 5)
    ids = torch.tensor([[3, 4, 5, 0], [6, 7, 0, 0], [6, 7, 0, 0], [8, 0, 0, 0]])[rows]
    ids = ids[:, : int((ids > 0).sum(1).max()) + 1]
    loss = sum(matching_loss(image(regions[rows]), text(ids), MatchingSettings()))
    gradients = list(torch.autograd.grad(loss, [*text.parameters(), *image.parameters()]))
    average_in_place(gradients)
    return [loss.detach(), *gradients]


def peer(file, rank):
    store = dist.FileStore(file, 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    try:
        gradients = damsm_gradients(slice(2 * rank, 2 * rank + 2))
        wait_for_all()
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
        store.set_timeout(timedelta(seconds=1))
        if rank == 0:
            time.sleep(2.5)  # as the first worker does while it completes captions offline
            store.set("late", "here")
        wait_for_all()
        return gradients, store.check(["late"])
    finally:
        dist.destroy_process_group()


@pytest.fixture(scope="module")
def peers(tmp_path_factory):
    file = str(tmp_path_factory.mktemp("peers") / "store")
    return ray.get([ray.remote(peer).remote(file, rank) for rank in range(2)], timeout=300)


def test_damsm_on_two_workers_has_the_loss_and_gradients_of_one(peers):
    for gradients, _ in peers:
        torch.testing.assert_close(gradients, damsm_gradients(slice(None)), atol=1e-4, rtol=1e-4)


def test_a_worker_waits_for_another_beyond_the_groups_timeout(peers):
    assert [saw_the_late_one for _, saw_the_late_one in peers] == [True, True]


def test_captioning_with_workers_goes_on_where_it_stopped(tmp_path, monkeypatch, capfd):
    stored = ROOT / "tests/stored/0.2.0"
    (photos := tmp_path / "photos").mkdir()
    for number, image in enumerate(2 * list(tiny.stored_photos(stored))):
        (photos / f"{number:02d}.jpg").write_bytes(image)
    out, added, add = tmp_path / "r.json", [], CaptionOutput.add

    def add_until_stopped(output, name, columns):
        add(output, name, columns)
        added.append(name)
        if len(added) == 32:
            raise KeyboardInterrupt

    monkeypatch.setattr(CaptionOutput, "add", add_until_stopped)
    command = ["caption", str(stored / "run"), str(photos), f"--out={out}", "--workers=2", "--device=cpu"]
    with pytest.raises(SystemExit, match="130"):
        main(command)
    assert len(json.loads(out.read_text())) == 32
    main(command)
    expected = 2 * json.loads((stored / "captions.json").read_text())
    assert [row["caption"] for row in json.loads(out.read_text())] == expected and len(added) == 48
    assert "Going on after 32 of 48" in capfd.readouterr().err


def test_workers_print_captions_and_name_a_photo_that_they_skip(tmp_path, capfd):
    stored = ROOT / "tests/stored/0.2.0"
    for name, image in zip("ab", tiny.stored_photos(stored), strict=False):
        (tmp_path / f"{name}.jpg").write_bytes(image)
    (tmp_path / "empty.jpg").touch()
    main(["caption", str(stored / "run"), str(tmp_path), "--workers=1", "--device=cpu"])
    (out, errors), captions = capfd.readouterr(), json.loads((stored / "captions.json").read_text())
    assert out.splitlines() == [f"a.jpg\t{captions[0]}", f"b.jpg\t{captions[1]}"]
    assert "empty.jpg: not an image" in errors


def test_the_doctor_reports_every_check_and_fails_for_the_broken_ones(monkeypatch, capfd):
    for name in ("SECONDS_FOR_THIS_MACHINE", "SECONDS_FOR_THE_EXCHANGE"):
        monkeypatch.setattr(f"raycap.cli.doctor.{name}", 300)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("raycap.runs.checks._LEAST_FREE_BYTES", 0)
    model = ROOT / "tests/stored/0.2.0/run/model"
    options = [f"--model={model}", "--model=nobody/nothing", f"--out={model}/model.json/run"]
    with pytest.raises(SystemExit, match=r"would fail on: storage, model\."):
        main(["doctor", "--workers=2", "--device=cpu", *options])
    lines = capfd.readouterr().out.splitlines()
    outcomes = [" ".join(line.split()[:2]) for line in lines if line.split()[1] != "Java"]
    assert outcomes == [
        *("ok storage", "FAIL storage", "ok model", "FAIL model"),
        *("ok MLflow", "ok device", "ok workers"),
    ]
    assert "Gloo adds up right; workers: 2" in lines[-1]


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda worker: torch.empty(1 << 46), "ran out of memory"),
        (lambda worker: Path("/dev/full").write_text("a"), "disk is full"),
    ],
)
def test_running_out_of_memory_or_disk_is_no_lost_worker(program, message):
    with pytest.raises(TrainingError, match=message) as caught:
        fit(program, {}, plan_slots([Node(2, 0)], ClusterSettings()), print)
    assert not isinstance(caught.value, WorkerLostError)


def test_a_lone_worker_reads_a_short_stream_itself_and_gets_the_batches_of_ray_data(tmp_path):
    shards = tiny.turbo_bench(tmp_path, tiny.settings(), train=6, val=1).shards()
    short = Stream(shards, ("id",), steps=7, batch_size=4, seed=0, start=2)
    streams, events = {"short": short, "long": replace(short, steps=300)}, []

    def program(worker):
        ids = {name: [rows["id"].to_pylist() for rows in worker.batches(name, 4)] for name in streams}
        worker.emit((list(worker.streams), ids))

    fit(program, streams, plan_slots([Node(2, 0)], ClusterSettings()), events.append)
    ((read_by_the_worker, ids),) = events
    assert read_by_the_worker == ["short"] and len(ids["long"]) == 298
    assert ids["short"] == ids["long"][:5]


def test_a_worker_that_cannot_reach_the_storage_is_worth_another_try():
    def program(worker):
        raise StorageError("s3://bucket/a: the storage did not answer.")

    with pytest.raises(WorkerLostError, match="storage did not answer"):
        fit(program, {}, plan_slots([Node(2, 0)], ClusterSettings()), print)
