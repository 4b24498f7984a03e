"""Constrained beam search on Ray: an actor pool for online PS3, and a Ray Data pass for offline EM."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import pyarrow as pa
import ray
import torch
from torch import Tensor, nn

from raycap.cluster.peers import gather, wait_for_all, worker_rank
from raycap.cluster.slots import Slots, take_slot
from raycap.cluster.streams import on_actors

PATIENCE_SECONDS = 180.0


Build = Callable[[str], nn.Module]
"""Gives the captioner on a device."""
Complete = Callable[..., Any]
"""Takes the captioner, some rows and the number of the draw."""


class CompletionActor:
    """It keeps nothing that a call does not bring, so a restarted one needs no setting up."""

    def __init__(self, build: Build, completer: Complete, slots: Slots) -> None:
        take_slot(slots)
        self.model, self.completer = build("cuda" if slots.gpus else "cpu").eval(), completer
        self.step: int | None = None

    def ready(self) -> bool:
        return True

    def complete(self, step: int, weights: list[Any], rows: pa.Table, draw: int) -> Any:
        """The weights' reference is in a list, so that Ray does not fetch them for every call."""
        if step != self.step:  # all trainers hold equal weights, so the step names them
            _load(self.model, weights[0])
            self.step = step
        return self.completer(self.model, rows, draw)


class Pool:
    """One trainer's view of the actors, which all trainers share. Every trainer must make one.

    Trainers start the actors, not the driver: parts of GPUs that were handed out first could leave
    too few whole enough for the trainers.
    """

    def __init__(self, build: Build, completer: Complete, slots: Slots) -> None:
        name = gather([uuid.uuid4().hex])[0]
        kind = ray.remote(CompletionActor)
        options = {"num_cpus": slots.cpus, "num_gpus": slots.gpus, "scheduling_strategy": "SPREAD"}
        options |= {"get_if_exists": True, "max_restarts": -1}
        named = (kind.options(name=f"completion-{name}-{number}", **options) for number in range(slots.count))
        self.actors = [actor.remote(build, completer, slots) for actor in named]
        self._recovering: dict[int, Any] = {}
        """For each actor that failed, a call that returns once it is back."""
        self._turn = worker_rank()

    def publish(self, step: int, weights: dict[str, Tensor]) -> None:
        self._published = (step, [_put(weights)])

    def submit(self, rows: pa.Table, draw: int) -> Callable[[], Any]:
        working = [number for number in range(len(self.actors)) if self._works(number)]
        if not working:
            return lambda: None
        self._turn += 1
        number = working[self._turn % len(working)]
        answer = self.actors[number].complete.remote(*self._published, rows, draw)

        @cache
        def result() -> Any:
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


def complete_on_actors(
    model: nn.Module, build: Build, work: Complete, parts: Sequence[object], slots: Slots
) -> Iterator[Any]:
    """What `work` gives for each part, with the model's weights of this moment."""
    weights = _put(model.state_dict())
    return on_actors(lambda device: partial(work, _load(build(device).eval(), weights)), parts, slots)


def _load(model: nn.Module, weights: Any) -> nn.Module:
    model.load_state_dict({name: torch.tensor(part) for name, part in ray.get(weights).items()})
    return model


def _put(weights: dict[str, Tensor]) -> Any:
    return ray.put({name: part.cpu().numpy() for name, part in weights.items()})
