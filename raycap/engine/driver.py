"""The driver's side of a job: prepare, train, score and publish."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from raycap.cluster.connection import connected
from raycap.cluster.plan import Plan
from raycap.data.bottom_up import BottomUp
from raycap.data.settings import SCENES
from raycap.engine.datasets import DataSet
from raycap.engine.job import Job, ModelScores
from raycap.engine.loader import Loader
from raycap.engine.plan import RunPlan
from raycap.engine.publishing import Publisher
from raycap.engine.settings import JobSettings
from raycap.engine.stage import Stage
from raycap.engine.worker import run_stages
from raycap.errors import TrainingError, WorkerLostError
from raycap.locations import Location, location
from raycap.runs.events import Event
from raycap.runs.folder import RunFolder, RunRecord
from raycap.runs.home import home, local_home
from raycap.runs.terminal import Terminal, quiet_terminal
from raycap.runs.tracking import tracked
from raycap.training.features import FeatureRecipe, SmallView


@dataclass(frozen=True)
class SweepPart:
    """A job's place in a sweep."""

    parent: str | None = None
    """The MLflow run above it."""
    jobs: int = 1
    """How many share the cluster."""
    only: str | None = None
    """Train this stage alone, with those that it needs."""
    listen: Callable[[Event], None] = field(default=lambda event: None)


def run_job(job: Job, run: RunFolder, part: SweepPart | None = None) -> ModelScores:
    """Train, or resume what the run folder holds."""
    part, settings = part or SweepPart(), job.settings.model_dump(mode="json")
    with (
        run.held(settings),
        quiet_terminal(run.log) as terminal,
        tracked(job.name, run.path.name, run.unfinished_mlflow_run(), part.parent, terminal.say) as tracker,
    ):
        run.write_record(RunRecord(tracker.run_id))
        terminal.say(f"Run folder: {run.path} (Ray's output is in {run.log.name})")
        tracker.log_settings(settings)
        tracker.log_file(run.config)
        tracker.tag("run_folder", run.path)
        publisher = Publisher(job, run, terminal, tracker)
        publisher.begin()
        with connected():
            loader = _loader(job.settings, job.small_view, terminal, job.inputs, [run.path], part.jobs)
            stages = job.stages(loader)
            tracker.tag("data.version", loader.loaded[0].version)
            tracker.tag("data", loader.loaded[0].describe())
            try:
                _fit_until_done(stages, publisher, part)
            except TrainingError as error:
                raise TrainingError(f"{error} (details: {run.path / run.log.name})") from error
        corpus = next(stage.corpus for stage in stages if stage.name == job.result)
        scores = publisher.score(corpus, concludes=not part.only)  # with Ray gone, Java has the memory
        if not part.parent:  # a sweep's trials would each store a backbone again
            publisher.publish(corpus, scores, part.only or job.result)
        terminal.say(f"Model:  {run.model()}\nMLflow: {tracker.how_to_open}")
    run.write_record(RunRecord(tracker.run_id, finished=not tracker.backlog))
    return scores


def prepare_data(settings: JobSettings, data: DataSet, small: SmallView | None, out: Location | None) -> None:
    """The first part of a job alone: shards, and their features."""
    with quiet_terminal(local_home() / "cache/logs/prepare.log") as terminal, connected():
        inputs = [*filter(None, [settings.data, settings.backbone.features])]
        loader = _loader(settings, small, terminal, inputs, [out.parent] if out else [])
        prepared = loader.prepared(data, captioned=bool(small), folder=out)
        loader.features(
            [shard for shard in prepared.shards if shard.split != "test" and (shard.captioned or not small)]
        )
        terminal.say(f"Prepared: {prepared.folder}")


def _loader(
    settings: JobSettings,
    small: SmallView | None,
    terminal: Terminal,
    inputs: Sequence[str],
    outputs: Sequence[Location],
    jobs: int = 1,
) -> Loader:
    """Ray reads its loopback setting on import, so what imports it waits until `connected` has made it."""
    from raycap.cluster.nodes import check_shared, wait_for_plan

    slots = wait_for_plan(settings, terminal.say, jobs)
    check_shared([home(), *outputs], [location(text) for text in inputs if text != SCENES])
    features = FeatureRecipe(
        backbone=settings.backbone, precision=settings.precision, small=small, base=settings.pretrained
    )
    bottom_up = BottomUp.open(Path(settings.backbone.features)) if settings.backbone.features else None
    return Loader(settings, features, bottom_up, slots, terminal)


def _fit_until_done(stages: Sequence[Stage], publisher: Publisher, part: SweepPart) -> None:
    """After a lost worker, plan again as a new command would: for what is left, from the checkpoints."""
    from raycap.cluster.nodes import wait_for_plan
    from raycap.cluster.trainer import fit

    def on_event(event: Event) -> None:
        publisher.record(event)
        part.listen(event)

    job, terminal = publisher.job, publisher.terminal
    failures, last_starts = 0, None
    while True:
        slots = wait_for_plan(job.settings, terminal.say, part.jobs, shrink=bool(failures))
        plan = RunPlan.of(
            stages,
            job.settings,
            publisher.run,
            result=part.only or job.result,
            workers=slots.trainers.count,
            has_actors=bool(slots.actors.count),
            only=bool(part.only),
        )
        starts = {name: stream.start for name, stream in plan.streams.items()}
        if starts != last_starts:  # the last try gained a checkpoint
            failures, last_starts = 0, starts
        _announce(plan, slots, publisher)
        try:
            return fit(partial(run_stages, plan), plan.streams, slots, on_event)
        except WorkerLostError as error:
            failures += 1
            if failures > job.settings.retries:
                raise
            terminal.end_bar()
            terminal.say(f"{error}; trying again")


def _announce(plan: RunPlan, slots: Plan, publisher: Publisher) -> None:
    say, words = publisher.terminal.say, plan.stages[plan.result].stage.corpus.words
    say(f"{len(words.vocabulary):,} words; {slots.describe()}" if words else slots.describe())
    publisher.tracker.tag("workers", slots.describe())
    reused, resumed = [], []
    for name, own in plan.stages.items():
        if aside := own.files.set_aside():
            say(f"{name} starts again: its checkpoints are for other data or settings, and go to {aside}")
        if own.saved:
            resumed.append(f"{name} at step {own.saved.step}" if own.streams else f"{name} is finished")
        elif own.stage.terms and not own.streams:
            reused.append(name)
    if reused:
        say(f"From the cache: {', '.join(reused)}")
        publisher.tracker.tag("reused_stages", ", ".join(reused))
    if resumed:
        say(f"Resuming: {', '.join(resumed)}")
