"""The driver's side of a job: prepare, train, score and publish."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from raycap.cluster.connection import connected
from raycap.cluster.slots import Plan
from raycap.data.record import Records
from raycap.engine.features import FeatureCache
from raycap.engine.job import Experiment, Job, ModelScores
from raycap.engine.plan import ExecutionPlan
from raycap.engine.publishing import Publisher
from raycap.engine.request import named_paths
from raycap.engine.settings import JobSettings
from raycap.engine.worker import run_stages
from raycap.errors import TrainingError, WorkerLostError
from raycap.home import home, local_home
from raycap.locations import Location
from raycap.models.features import FeatureExtractor
from raycap.runs.events import Event, Listen
from raycap.runs.folder import RunFolder
from raycap.runs.terminal import Terminal, quiet_terminal
from raycap.runs.tracking import tracked


@dataclass(frozen=True)
class SweepPart:
    """A job's place in a sweep."""

    parent: str | None = None
    """The MLflow run above it."""
    jobs: int = 1
    """How many share the cluster."""
    only: str | None = None
    """Train this stage alone, with those that it needs."""
    listen: Listen = field(default=lambda event: None)


def run_job(job: Job, run: RunFolder, part: SweepPart | None = None) -> ModelScores:
    """Train, or resume what the run folder holds."""
    part = part or SweepPart()
    with (
        run.held(job.config),
        quiet_terminal(run.log) as terminal,
        tracked(job.name, run.path.name, run.unfinished_mlflow_run(), part.parent, terminal.say) as tracker,
    ):
        run.record(mlflow_run_id=tracker.run_id, finished=False)
        terminal.say(f"Run folder: {run.path} (Ray's output is in {run.log.name})")

        with connected():
            features = _feature_cache(job.settings, terminal, [run.path], part.jobs)
            if job.check_gpu_memory and features.slots.gpu_memory:
                job.check_gpu_memory(features.slots.gpu_memory)
            experiment = job.prepare(features)
            publisher = Publisher(job, experiment, run, terminal, tracker)
            publisher.begin(features.skipped.values())
            try:
                _fit_until_done(experiment, publisher, part)
            except TrainingError as error:
                raise TrainingError(f"{error} (details: {run.path / run.log.name})") from error

        scores = publisher.score(concludes=not part.only)  # with Ray gone, Java has the memory
        if not part.parent:  # a sweep's trials would each store a backbone again
            publisher.publish(scores, part.only or job.result)
        terminal.say(f"Model:  {run.model()}\nMLflow: {tracker.how_to_open}")
    run.record(finished=not tracker.backlog)
    return scores


def store_features(settings: JobSettings, extractor: FeatureExtractor, photos: Records) -> None:
    """The first part of a job alone."""
    with quiet_terminal(local_home() / "cache/logs/prepare.log") as terminal, connected():
        store = _feature_cache(settings, terminal, outputs=[]).extract(extractor, photos)
        terminal.say(f"Features of {len(store.places):,} photos: {store.folder}")


def _feature_cache(
    settings: JobSettings, terminal: Terminal, outputs: Sequence[Location], jobs: int = 1
) -> FeatureCache:
    """Once the cluster has room for the job, and all its nodes see the job's files."""
    # Ray reads its loopback setting on import, so what imports it waits until `connected` has made it.
    from raycap.cluster.nodes import check_shared, wait_for_plan

    slots = wait_for_plan(settings, terminal.say, jobs)
    check_shared([home(), *outputs], named_paths(settings, read_by_workers=True))
    return FeatureCache(slots, terminal, settings.max_skipped)


def _fit_until_done(experiment: Experiment, publisher: Publisher, part: SweepPart) -> None:
    """After a lost worker, plan again as a new command would: for what is left, from the checkpoints."""
    from raycap.cluster.nodes import wait_for_plan, wait_for_roll_call
    from raycap.cluster.trainer import fit

    def on_event(event: Event) -> None:
        publisher.record(event)
        part.listen(event)

    job, terminal = publisher.job, publisher.terminal
    failures = 0
    last_first_steps = None
    while True:
        slots = wait_for_plan(job.settings, terminal.say, part.jobs, shrink=bool(failures))
        execution = ExecutionPlan.of(
            experiment,
            job.settings,
            publisher.run,
            result=part.only or job.result,
            workers=slots.trainers.count,
            has_actors=bool(slots.actors.count),
            only_result=bool(part.only),
        )
        first_steps = {name: stream.start for name, stream in execution.streams.items()}
        if first_steps != last_first_steps:  # the last try gained a checkpoint
            failures = 0
            last_first_steps = first_steps

        _announce(execution, slots, publisher)
        try:
            return fit(partial(run_stages, execution), execution.streams, slots, on_event)
        except WorkerLostError as error:
            failures += 1
            if failures > job.settings.retries:
                raise
            terminal.end_bar()
            terminal.say(f"{error}; trying again")
            wait_for_roll_call()


def _announce(execution: ExecutionPlan, slots: Plan, publisher: Publisher) -> None:
    """Say which stages start again, come from the cache or resume. The first kind's files are moved away."""
    say = publisher.terminal.say
    words = execution.stages[execution.result].stage.model.config.words
    say(f"{len(words):,} words; {slots.describe()}" if words else slots.describe())
    publisher.tracker.tag("workers", slots.describe())

    reused, resumed = [], []
    for name, plan in execution.stages.items():
        moved_to = plan.checkpoints.set_aside()
        if moved_to:
            reason = "its checkpoints are for other data or settings, or for a method that has changed"
            say(f"{name} starts again: {reason}. They go to {moved_to}")
        if plan.saved:
            resumed.append(f"{name} at step {plan.saved.step}" if plan.streams else f"{name} is finished")
        elif plan.stage.terms and not plan.streams:
            reused.append(name)
    if reused:
        say(f"From the cache: {', '.join(reused)}")
        publisher.tracker.tag("reused_stages", ", ".join(reused))
    if resumed:
        say(f"Resuming: {', '.join(resumed)}")
