"""Constrained beam search on Ray: an actor pool for online PS3, and a Ray Data pass for offline EM."""

import uuid
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import pyarrow as pa
import ray
import torch
from torch import Tensor

from raycap.cluster.plan import Slots
from raycap.cluster.process import take_slot
from raycap.cluster.streams import numbered
from raycap.data.shards import Shard
from raycap.locations import Location
from raycap.models.captioner import Captioner
from raycap.training.completion import Captions, Completer
from raycap.training.offline import complete_shard
from raycap.training.peers import gather, wait_for_all, worker_count, worker_rank

PATIENCE_SECONDS = 180.0


class CompletionActor:
    """It keeps nothing that a call does not bring, so a restarted one needs no setting up."""

    def __init__(
        self, build: Callable[[torch.device], Captioner], completer: Completer, slots: Slots
    ) -> None:
        take_slot(slots)
        device = torch.device("cuda" if slots.gpus else "cpu")
        self.model, self.completer = build(device).to(device).eval(), completer
        self.step: int | None = None

    def ready(self) -> bool:
        return True

    def complete(self, step: int, weights: list[Any], rows: pa.Table, draw: int) -> Captions:
        """The weights' reference is in a list, so that Ray does not fetch them for every call."""
        self.load(step, weights[0])
        return self.completer(self.model, rows, draw)

    def load(self, step: int, weights: Any) -> None:
        if step != self.step:  # all trainers hold equal weights, so the step names them
            self.model.load_state_dict({name: torch.tensor(part) for name, part in ray.get(weights).items()})
            self.step = step


class Pool:
    """One trainer's view of the actors, which all trainers share. Every trainer must make one.

    Trainers start the actors, not the driver: parts of GPUs that were handed out first could leave
    too few whole enough for the trainers.
    """

    def __init__(
        self, build: Callable[[torch.device], Captioner], completer: Completer, slots: Slots
    ) -> None:
        name = gather([uuid.uuid4().hex])[0]
        kind = ray.remote(CompletionActor)
        options = {"num_cpus": slots.cpus, "num_gpus": slots.gpus, "scheduling_strategy": "SPREAD"}
        self.actors = [
            kind.options(
                name=f"completion-{name}-{number}", get_if_exists=True, max_restarts=-1, **options
            ).remote(build, completer, slots)
            for number in range(slots.count)
        ]
        self._recovering: dict[int, Any] = {}
        """For each actor that failed, a call that returns once it is back."""
        self._turn = worker_rank()

    def publish(self, step: int, weights: dict[str, Tensor]) -> None:
        self._published = (step, [_put(weights)])

    def submit(self, rows: pa.Table, draw: int) -> Callable[[], Captions | None]:
        working = [number for number in range(len(self.actors)) if self._works(number)]
        if not working:
            return lambda: None
        self._turn += 1
        number = working[self._turn % len(working)]
        answer = self.actors[number].complete.remote(*self._published, rows, draw)

        @cache
        def result() -> Captions | None:
            try:
                return ray.get(answer, timeout=0 if number in self._recovering else PATIENCE_SECONDS)
            except ray.exceptions.RayError as error:
                print(f"Completion actor {number} failed, so the trainer completes: {error}")
                self._recovering[number] = self.actors[number].ready.remote()
                return None

        return result

    def close(self) -> None:
        wait_for_all()
        for actor in self.actors if worker_rank() == 0 else ():
            ray.kill(actor)

    def _works(self, number: int) -> bool:
        if number in self._recovering and ray.wait([self._recovering[number]], timeout=0)[0]:
            try:
                ray.get(self._recovering.pop(number))
            except ray.exceptions.RayError:
                self._recovering[number] = self.actors[number].ready.remote()
        return number not in self._recovering


class _ShardCompleter(CompletionActor):
    def __init__(
        self, weights: list[Any], work: tuple[Sequence[Shard], int, Location], *arguments: Any
    ) -> None:
        super().__init__(*arguments)
        self.load(0, weights[0])
        self.work = work

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        shards, draw, folder = self.work
        for index in batch["id"]:
            complete_shard(self.completer, self.model, shards[index], draw, folder)
        return batch


def complete_all(
    model: Captioner,
    build: Callable[[torch.device], Captioner],
    completer: Completer,
    slots: Slots,
    shards: Sequence[Shard],
    draw: int,
    folder: Location,
    count: Callable[[int], None] = lambda photos: None,
) -> None:
    """Store a completion for every row. All trainers call this; with no actors they share the work."""
    if not slots.count:
        for shard in shards[worker_rank() :: worker_count()]:
            complete_shard(completer, model, shard, draw, folder, count)
    elif worker_rank() == 0:
        numbered(len(shards)).map_batches(
            _ShardCompleter,
            fn_constructor_args=([_put(model.state_dict())], (shards, draw, folder), build, completer, slots),
            compute=ray.data.ActorPoolStrategy(size=min(slots.count, len(shards))),
            batch_size=1,
            num_cpus=slots.cpus,
            num_gpus=slots.gpus,
        ).materialize()
    wait_for_all()


def _put(weights: dict[str, Tensor]) -> Any:
    return ray.put({name: part.cpu().numpy() for name, part in weights.items()})
