"""One stage's training on one worker, from its start or from a checkpoint."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import torch
from torch import Tensor

from raycap.engine.context import Context, Networks
from raycap.engine.identity import seed_from
from raycap.engine.plan import StagePlan
from raycap.engine.stage import AlternatingTerm, BatchMaker, Stage
from raycap.files import writing
from raycap.models.weights import load_weights
from raycap.runs.events import VALIDATION, Event, Measured, Pictured, Progress, Said, Sampled
from raycap.runs.folder import RunFolder
from raycap.training.adversarial import learners_in
from raycap.training.learner import Learner
from raycap.training.loop import Alarm, Logged, Step, Summand, SummedStep, TrainingLoop, diverged
from raycap.training.peers import gather, worker_count

if TYPE_CHECKING:
    from raycap.cluster.loop import Worker


def make_step(stage: Stage, context: Context, networks: Networks) -> Step:
    """It takes a batch from each of the stage's sources."""
    bound: list[Any] = [term.bind(context, networks) for term in stage.terms]
    if isinstance(stage.terms[0], AlternatingTerm):
        return bound[0]
    summands = [
        Summand(loss, [stage.sources.index(source) for source in term.sources], term.source.batch_size)
        for term, loss in zip(stage.terms, bound, strict=True)
    ]
    (trained,) = stage.trains
    return SummedStep(summands, Learner.of(getattr(networks, trained), stage.schedule), context.autocast)


class StageRun:
    """`save` lists all that a resume needs. The streams need nothing: their order follows from the step."""

    def __init__(
        self, plan: StagePlan, context: Context, networks: Networks, worker: "Worker", run: RunFolder
    ) -> None:
        self.plan, self.stage, self.context, self.networks = plan, plan.stage, context, networks
        self.worker, self.run = worker, run
        self.start = plan.saved.step if plan.saved else 0
        self.trained = {name: getattr(networks, name) for name in self.stage.trains}
        self.step = make_step(self.stage, context, networks)
        self.history: list[tuple[int, dict[str, float]]] = []
        """All that was logged, so that a resumed job can fill in what MLflow never got."""
        self.maker: BatchMaker | None = None
        self._made: Any = None

    def train(self) -> None:
        stage, worker, streams = self.stage, self.worker, self.plan.streams
        tables = [worker.batches(name, stream.batch_size) for name, stream in streams.items()]
        with ExitStack() as stack:
            batches: list[Any] = []
            for source, own in zip(stage.sources, tables, strict=True):
                if source.maker:
                    self.maker = stack.enter_context(source.maker(self, own))
                batches.append(self.maker if source.maker else map(self.context.collate, own))

            def step(rows: pa.Table | None) -> Logged:
                """The loop reads the first source, so that it can tell waiting from working."""
                others = [next(own) for own in (batches if rows is None else batches[1:])]
                self._made = others[-1] if self.maker else None
                return self.step(*others) if rows is None else self.step(self.context.collate(rows), *others)

            first = next(iter(streams.values()))
            torch.manual_seed(seed_from(first.seed + self.start, worker.rank))
            if self.start:
                self._restore()
            elif stage.keeps_best and (stage.after or stage.start):  # its start may be its best
                self.review(0)
                self.save(0)
            alarm = Alarm(60 * self.context.settings.checkpoints.minutes, worker.has_notice)
            loop = TrainingLoop(
                stage.name, first.steps, first.batch_size, step, self._log, self.review, self.save, alarm
            )
            loop.run([None] * (first.steps - self.start) if stage.sources[0].maker else tables[0], self.start)
        self._finish()

    @property
    def best_step(self) -> int | None:
        name = VALIDATION + (self.stage.merit if self.stage.keeps_best else "CIDEr")
        scored = [(terms[name], step) for step, terms in self.history if name in terms]
        return max(scored)[1] if scored else None

    def emit(self, event: Event) -> None:
        if isinstance(event, Progress | Measured) and event.terms:
            self.history.append((event.step, event.terms))
        self.worker.emit(event)

    def review(self, done: int) -> None:
        """Scores, pictures and samples. None of them draws a random number that training would have had."""
        stage, context = self.stage, self.context
        with _evaluating(self.networks):
            if "captioner" in stage.trains:
                scores = stage.corpus.validation.quick(context.model(self.networks), context.collate)
                self.emit(Measured(stage.name, done, {VALIDATION + key: own for key, own in scores.items()}))
            if stage.picture and self.worker.rank == 0:
                with writing(file := self.run.picture(stage.name, done)) as scratch:
                    stage.picture(context, self.networks).save(scratch, "PNG")
                self.emit(Pictured(stage.name, done, file))
        if self.maker and done:
            self.emit(Sampled(stage.name, done, self.maker.examples(self._made)))

    def save(self, done: int) -> None:
        self._check_weights(done)
        own = {"random": _random_state(self.worker.device), "feed": self.maker and self.maker.state_dict()}
        state: dict[str, Any] = {
            "learners": {name: learner.state_dict() for name, learner in learners_in(self.step)},
            "workers": gather([own]),
            "history": self.history,
        }
        if self.worker.rank == 0:
            files = self.plan.files
            state["mlflow_run_id"] = self.run.read_record().mlflow_run_id
            files.save(files.at(done), done, self.trained, state)
            files.prune(done, self.context.settings.checkpoints.keep, self.best_step)

    def _log(self, done: int, terms: dict[str, float]) -> None:
        self.emit(Progress(self.stage.name, done, self.stage.schedule.steps, terms))

    def _restore(self) -> None:
        assert self.plan.saved
        state = load_weights(self.plan.saved.path, self.trained)
        for name, learner in learners_in(self.step):
            learner.load_state_dict(state["learners"][name])
        for done, terms in state["history"]:
            self.emit(Measured(self.stage.name, done, terms))
        # With other workers the rows are dealt out anew, and fresh seeds serve.
        if len(state["workers"]) == worker_count():
            own = state["workers"][self.worker.rank]
            _set_random_state(self.worker.device, own["random"])
            if self.maker:
                self.maker.load_state_dict(own["feed"])

    def _finish(self) -> None:
        name, steps, files, best = self.stage.name, self.stage.schedule.steps, self.plan.files, self.best_step
        self._check_weights(steps)
        if self.worker.rank == 0:
            if self.stage.keeps_best and best is not None and best != steps and files.at(best).exists():
                load_weights(files.at(best), self.trained)
                self.emit(Said(f"{name} keeps step {best} of {steps}, which was its best on validation"))
            files.save(self.plan.weights, steps, self.trained, {"history": self.history})
            self.run.keep_checkpoint(name, self.plan.weights)
            files.prune(steps, 0, best)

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
