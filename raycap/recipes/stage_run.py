"""One stage's training on one worker, from its start or from a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn

from raycap.cluster.loop import Worker, diverged
from raycap.files import writing
from raycap.locations import Location
from raycap.models.weights import load_weights
from raycap.recipes.stage import Feed, Recipe, Stage
from raycap.recipes.workshop import Networks, Workshop
from raycap.runs.checkpoints import Checkpoints
from raycap.runs.events import VALIDATION, Event, Measured, Pictured, Progress, Sampled
from raycap.runs.folder import RunFolder
from raycap.training.peers import gather, worker_count
from raycap.training.steps import Step, Terms, learners_in


@dataclass
class StageRun:
    """`save` lists all that a resume needs. The stream needs nothing: its order follows from the step."""

    recipe: Recipe[Any]
    stage: Stage
    workshop: Workshop[Any]
    networks: Networks
    step: Step
    feed: Feed | None
    worker: Worker
    run: RunFolder
    checkpoints: Checkpoints
    history: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    """All that was logged, so that a resumed job can fill in what MLflow never got."""
    _second: list[Any] = field(default_factory=list)

    @property
    def trained(self) -> dict[str, nn.Module]:
        return {name: getattr(self.networks, name) for name in self.stage.trains}

    @property
    def best_step(self) -> int | None:
        name = f"{VALIDATION}CIDEr"
        return max(((terms[name], step) for step, terms in self.history if name in terms), default=(0, None))[
            1
        ]

    def emit(self, event: Event) -> None:
        if isinstance(event, Progress | Measured) and event.terms:
            self.history.append((event.step, event.terms))
        self.worker.emit(event)

    def train(self, rows: pa.Table) -> Terms:
        self._second = [next(self.feed)] if self.feed else []
        return self.step(self.workshop.collate(rows), *self._second)

    def review(self, done: int) -> None:
        """Scores, pictures and samples. None of them draws a random number that training would have had."""
        name = self.stage.name
        with _evaluating(self.networks):
            if "captioner" in self.stage.trains:
                scores = self.recipe.validate(self.workshop, self.networks)
                self.emit(Measured(name, done, {VALIDATION + key: value for key, value in scores.items()}))
            if self.worker.rank == 0 and (grid := self.recipe.picture(self.workshop, self.networks)):
                with writing(file := self.run.picture(name, done)) as scratch:
                    grid.save(scratch, "PNG")
                self.emit(Pictured(name, done, file))
        for item in self._second:
            if rows := self.recipe.samples(self.workshop, item):
                self.emit(Sampled(name, done, rows))

    def save(self, done: int) -> None:
        self._check_weights(done)
        own = {"random": _random_state(self.worker.device), "feed": self.feed and self.feed.state_dict()}
        state: dict[str, Any] = {
            "learners": {name: learner.state_dict() for name, learner in learners_in(self.step)},
            "workers": gather([own]),
            "history": self.history,
        }
        if self.worker.rank == 0:
            state["mlflow_run_id"] = self.run.read_record().mlflow_run_id
            self.checkpoints.save(self.checkpoints.at(done), done, self.trained, state)
            self.checkpoints.prune(done, self.recipe.settings.checkpoints.keep, self.best_step)

    def restore(self, path: Location) -> None:
        state = load_weights(path, self.trained)
        for name, learner in learners_in(self.step):
            learner.load_state_dict(state["learners"][name])
        for done, terms in state["history"]:
            self.emit(Measured(self.stage.name, done, terms))
        if (
            len(state["workers"]) == worker_count()
        ):  # otherwise rows are dealt out anew, and fresh seeds serve
            own = state["workers"][self.worker.rank]
            _set_random_state(self.worker.device, own["random"])
            if self.feed:
                self.feed.load_state_dict(own["feed"])

    def finish(self, cached: Location) -> None:
        steps = self.stage.schedule.steps
        self._check_weights(steps)
        if self.worker.rank == 0:
            self.checkpoints.save(cached, steps, self.trained, {"history": self.history})
            self.run.keep_checkpoint(self.stage.name, cached)
            self.checkpoints.prune(steps, 0, self.best_step)

    def _check_weights(self, done: int) -> None:
        """Workers hold equal weights, so all of them stop together."""
        parts = [part for network in self.trained.values() for part in network.state_dict().values()]
        if not torch.stack([part.isfinite().all() for part in parts]).all():
            raise diverged(self.stage.name, done, "a weight is not finite")


def _random_state(device: torch.device) -> dict[str, Tensor]:
    on_gpu = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return {"cpu": torch.get_rng_state(), **on_gpu}


def _set_random_state(device: torch.device, state: dict[str, Tensor]) -> None:
    torch.set_rng_state(state["cpu"].clone())
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"].clone(), device)


@contextmanager
def _evaluating(networks: Networks) -> Iterator[None]:
    training = [module for module in networks.modules() if module.training]
    networks.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True
