"""What every worker does: train the stages that are not finished, and caption with the compared ones."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import repeat
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import torch
from torch import Tensor

from raycap.cluster.peers import gather, wait_for_all, worker_count
from raycap.data.results import write_results
from raycap.data.split import KEYS
from raycap.engine.loop import CheckpointTimer, Logged, TrainingLoop, diverged
from raycap.engine.model import Context, Networks
from raycap.engine.plan import ExecutionPlan, StagePlan, seed_from
from raycap.engine.stage import BatchMaker, RunningStage, make_step
from raycap.engine.validation import MERIT
from raycap.files import copy_file, writing
from raycap.metrics.captions import Scores
from raycap.models.weights import load_weights, peek_state
from raycap.runs.events import VALIDATION, Event, Measured, Pictured, Progress, Said, Sampled, Scored
from raycap.runs.folder import LABELLED, TUNING

if TYPE_CHECKING:
    from raycap.cluster.trainer import Worker


def run_stages(execution: ExecutionPlan, worker: "Worker") -> None:
    for plan in execution.stages.values():
        context = Context(plan.stage.model, worker.device)
        if plan.streams:
            StageTrainer(execution, plan, context, worker).train()
            wait_for_all()
        elif plan.stage.terms and worker.rank == 0:
            _reuse_finished(execution, plan, worker)
        if plan.stage.compared:
            _save_and_caption(execution, plan, context, worker)


def stage_networks(
    execution: ExecutionPlan, plan: StagePlan, context: Context, trained: bool = False
) -> Networks:
    """The networks as the stage starts with them, or as it leaves them."""
    torch.cuda.empty_cache()
    stage = plan.stage
    finished = [*stage.judged_with, *stage.after]
    if trained and stage.terms:
        finished.append(stage)
    # Of several stages that train one network, the last counts.
    files = {name: execution.stages[other.name].weights for other in finished for name in other.trains}
    builders = {name: build for other in (*finished, stage) for name, build in other.trains.items()}

    networks = Networks()
    for name, build in builders.items():
        torch.manual_seed(seed_from(plan.seed, name))  # equal on all workers
        network = build(context)
        if name in files:
            load_weights(files[name], {name: network})
        if trained or name not in stage.trains:
            network.requires_grad_(False).eval()
        networks.add_module(name, network)
    return networks.to(context.device)


def _reuse_finished(execution: ExecutionPlan, plan: StagePlan, worker: "Worker") -> None:
    """Take a finished stage into the run, with its curves."""
    if plan.weights != plan.checkpoints.result:
        execution.run.keep_checkpoint(plan.stage.name, plan.weights)
    for step, values in (peek_state(plan.weights) or {}).get("history", ()):
        worker.emit(Measured(plan.stage.name, step, values))


def _save_and_caption(execution: ExecutionPlan, plan: StagePlan, context: Context, worker: "Worker") -> None:
    """Write the stage's model folder, and its captions of the validation photos. The driver scores them."""
    stage, run, validation = plan.stage, execution.run, execution.validation
    networks = stage_networks(execution, plan, context, trained=True)
    model = stage.model.trained_model(networks, context.device)

    is_result = stage.name == execution.result
    if worker.rank == 0:
        folder = run.model(None if is_result else stage.name)
        model.save(folder)
        copy_file(run.path / KEYS, folder / KEYS)  # so that a moved model still says what it learnt from
    if is_result:
        worker.emit(Said(f"The model is ready to use: {run.model()}"))

    kept_for_tuning = validation.kept_for_tuning
    variant_names: dict[str, None] = {}
    for file_suffix, shards in (("", validation.captioned), (LABELLED, validation.labelled)):
        if not shards:
            continue
        captions_by_model = {stage.name: validation.caption(model, context, shards)}
        for suffix, captions in stage.review.variants(context, networks, model, shards).items():
            captions_by_model[stage.name + suffix] = captions
            variant_names[stage.name + suffix] = None
        if worker.rank == 0:
            for name, captions in captions_by_model.items():
                for_tuning = {photo: text for photo, text in captions.items() if photo in kept_for_tuning}
                scored = {photo: text for photo, text in captions.items() if photo not in kept_for_tuning}
                write_results(run.captions(name + file_suffix), scored)
                if for_tuning:
                    write_results(run.captions(name + TUNING + file_suffix), for_tuning)

    worker.emit(Scored(stage.name, stage.review.scores(context, networks, model)))
    for name in variant_names:
        worker.emit(Scored(name, Scores({}, [])))


class StageTrainer:
    """Trains one stage on one worker.

    `save` lists all that a resume needs. The streams need nothing: their order follows from the step.
    """

    def __init__(self, execution: ExecutionPlan, plan: StagePlan, context: Context, worker: "Worker") -> None:
        self.execution = execution
        self.plan = plan
        self.stage = plan.stage
        self.context = context
        self.worker = worker
        self.first_step = plan.saved.step if plan.saved else 0
        self.networks = stage_networks(execution, plan, context)
        self.trained_networks = {name: getattr(self.networks, name) for name in self.stage.trains}
        self.step = make_step(self.stage, context, self.networks)
        self.maker: BatchMaker | None = None
        self.history: list[tuple[int, dict[str, float]]] = []
        """All that was logged, so that a resumed job can fill in what MLflow never got."""

    def train(self) -> None:
        stage = self.stage
        first_stream = next(iter(self.plan.streams.values()))
        with ExitStack() as stack:
            rows_by_source = [
                self.worker.batches(name, stream.batch_size) for name, stream in self.plan.streams.items()
            ]
            batches_by_source: list[Iterator[Any] | BatchMaker] = []
            for source, rows in zip(stage.sources, rows_by_source, strict=True):
                if source.maker:
                    self.maker = stack.enter_context(source.maker(self._running_stage(), source.shards, rows))
                    batches_by_source.append(self.maker)
                else:
                    batches_by_source.append(map(self.context.collate, rows))

            torch.manual_seed(seed_from(first_stream.seed + self.first_step, self.worker.rank))
            if self.first_step:
                self._restore()
            elif stage.keeps_best and (stage.after or stage.model.start):  # its start may be its best
                self.review(0)
                self.save(0)

            def step(first_rows: pa.Table | None) -> Logged:
                other_batches = [next(batches) for batches in batches_by_source[1:]]
                first_batch = (
                    next(batches_by_source[0]) if first_rows is None else self.context.collate(first_rows)
                )
                return self.step(first_batch, *other_batches)

            timer = CheckpointTimer(60 * self.execution.settings.checkpoints.minutes, self.worker.has_notice)
            loop = TrainingLoop(
                stage.name,
                first_stream.steps,
                first_stream.batch_size,
                step,
                self.log,
                self.review,
                self.save,
                timer,
            )
            # The loop reads the first source's rows, so that it can tell waiting from working.
            # A maker reads its rows itself.
            steps_left = first_stream.steps - self.first_step
            loop.run(
                repeat(None, steps_left) if stage.sources[0].maker else rows_by_source[0], self.first_step
            )
        self._finish()

    @property
    def best_step(self) -> int | None:
        name = VALIDATION + (MERIT if self.stage.keeps_best else "CIDEr")
        scored = [(values[name], step) for step, values in self.history if name in values]
        return max(scored)[1] if scored else None

    def log(self, step: int, values: dict[str, float]) -> None:
        self._emit(Progress(self.stage.name, step, self.stage.schedule.steps, values))

    def review(self, step: int) -> None:
        """Scores, pictures and samples. None of them draws a random number that training would have had."""
        stage = self.stage
        with _in_eval_mode(self.networks):
            wants_scores = stage.keeps_best or stage.may_be_stopped or stage.model.is_quick_to_validate
            if "captioner" in stage.trains and wants_scores:
                model = stage.model.trained_model(self.networks, self.context.device)
                scores = self.execution.validation.quick_scores(model, self.context)
                self._emit(Measured(stage.name, step, {VALIDATION + name: scores[name] for name in scores}))
            picture = stage.review.picture(self.context, self.networks) if self.worker.rank == 0 else None

        if picture:
            file = self.execution.run.picture(stage.name, step)
            with writing(file) as scratch:
                picture.save(scratch, "PNG")
            self._emit(Pictured(stage.name, step, file))
        if self.maker and step:
            self._emit(Sampled(stage.name, step, self.maker.examples()))

    def save(self, step: int) -> None:
        self._check_weights(step)
        of_this_worker = {
            "random": _random_state(self.worker.device),
            "feed": self.maker.state_dict() if self.maker else None,
        }
        of_all_workers = gather([of_this_worker])
        if self.worker.rank != 0:
            return
        state = {
            "learners": {name: learner.state_dict() for name, learner in self.step.learners.items()},
            "workers": of_all_workers,
            "history": self.history,
            "mlflow_run_id": self.execution.run.read_record().mlflow_run_id,
        }
        checkpoints = self.plan.checkpoints
        checkpoints.save(checkpoints.at(step), step, self.trained_networks, state)
        checkpoints.prune(step, self.execution.settings.checkpoints.keep, self.best_step)

    def _restore(self) -> None:
        assert self.plan.saved
        state = load_weights(self.plan.saved.path, self.trained_networks)
        for name, learner in self.step.learners.items():
            learner.load_state_dict(state["learners"][name])
        for step, values in state["history"]:
            self._emit(Measured(self.stage.name, step, values))

        # With another number of workers the rows are dealt out anew, and fresh seeds serve.
        if len(state["workers"]) == worker_count():
            of_this_worker = state["workers"][self.worker.rank]
            _set_random_state(self.worker.device, of_this_worker["random"])
            if self.maker:
                self.maker.load_state_dict(of_this_worker["feed"])

    def _finish(self) -> None:
        name, steps = self.stage.name, self.stage.schedule.steps
        self._check_weights(steps)
        if self.worker.rank != 0:
            return
        checkpoints, best = self.plan.checkpoints, self.best_step
        if self.stage.keeps_best and best is not None and best != steps and checkpoints.at(best).exists():
            load_weights(checkpoints.at(best), self.trained_networks)
            self._emit(Said(f"{name} keeps step {best} of {steps}, which was its best on validation"))
        checkpoints.save(self.plan.weights, steps, self.trained_networks, {"history": self.history})
        self.execution.run.keep_checkpoint(name, self.plan.weights)
        checkpoints.prune(steps, 0, best)

    def _running_stage(self) -> RunningStage:
        return RunningStage(
            self.context,
            self.networks.captioner,
            self.worker,
            steps=self.stage.schedule.steps,
            first_step=self.first_step,
            folder=self.execution.run.completions(self.stage.name),
            file_name=self.plan.file_name,
        )

    def _emit(self, event: Event) -> None:
        if isinstance(event, Progress | Measured) and event.terms:
            self.history.append((event.step, event.terms))
        self.worker.emit(event)

    def _check_weights(self, step: int) -> None:
        """Workers hold equal weights, so all of them stop together."""
        weights = [
            weight for network in self.trained_networks.values() for weight in network.state_dict().values()
        ]
        if not torch.stack([weight.isfinite().all() for weight in weights]).all():
            raise diverged(self.stage.name, step, "a weight is not finite")


def _random_state(device: torch.device) -> dict[str, Tensor]:
    state = {"cpu": torch.get_rng_state()}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def _set_random_state(device: torch.device, state: dict[str, Tensor]) -> None:
    torch.set_rng_state(state["cpu"].clone())
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"].clone(), device)


@contextmanager
def _in_eval_mode(networks: Networks) -> Iterator[None]:
    """Afterwards each module has the mode that it had, since frozen ones must stay as they are."""
    were_training = [module for module in networks.modules() if module.training]
    networks.eval()
    try:
        yield
    finally:
        for module in were_training:
            module.training = True
