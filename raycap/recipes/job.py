"""The driver's side of a job: check, prepare, train, score and report."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from raycap.cluster.connection import connected
from raycap.cluster.plan import Plan
from raycap.data.results import read_results
from raycap.data.settings import SCENES
from raycap.data.shards import Shard
from raycap.errors import TrainingError, WorkerLostError
from raycap.evaluation.examples import examples
from raycap.evaluation.report import Curves, report_page
from raycap.evaluation.table import comparison_table
from raycap.files import read_json, write_json, writing
from raycap.locations import Location, location
from raycap.metrics.captions import Scores
from raycap.models.trained import TrainedModel
from raycap.recipes.source import Source, prepare_source, source_texts
from raycap.recipes.stage import Recipe
from raycap.recipes.supplies import Supplies
from raycap.recipes.workshop import Corpus
from raycap.runs.events import Event, Measured, Pictured, Progress, Sampled, Scored
from raycap.runs.folder import RunFolder, RunRecord
from raycap.runs.home import home, local_home
from raycap.runs.terminal import Terminal, quiet_terminal
from raycap.runs.tracking import Tracker, tracked

if TYPE_CHECKING:
    from raycap.cluster.loop import Worker
    from raycap.recipes.program import Program


@dataclass(frozen=True)
class Membership:
    """A job's place in a sweep."""

    parent: str | None = None
    """The MLflow run above it."""
    jobs: int = 1
    """How many share the cluster."""
    listen: Callable[[Event], None] = lambda event: None


def run_job(
    recipe: Recipe[Any], source: Source, run: RunFolder, membership: Membership | None = None
) -> dict[str, dict[str, float]]:
    """Train, or resume what the run folder holds. Returns what `metrics.json` gets."""
    membership = membership or Membership()
    recipe.check_networks()
    if recipe.bottom_up:
        images = (*source_texts(source, "train"), *source_texts(source, "val"))
        recipe.bottom_up.check(texts.id for texts in images if texts.captions)
    settings = recipe.settings.model_dump(mode="json")
    with (
        run.held(settings),
        quiet_terminal(run.log) as terminal,
        tracked(
            recipe.name, run.path.name, run.unfinished_mlflow_run(), membership.parent, terminal.say
        ) as tracker,
    ):
        run.write_record(RunRecord(tracker.run_id))
        terminal.say(f"Run folder: {run.path} (Ray's output is in {run.log.name})")
        tracker.log_settings(settings)
        tracker.log_file(run.config)
        tracker.tag("run_folder", run.path)
        counts, lines = recipe.facts()
        tracker.log_values("data", counts)
        for line in lines:
            terminal.say(line)
        driver = _Driver(recipe, run, terminal, tracker, membership)
        with connected():
            corpus = driver.train(source)
        scores = driver.score(corpus)  # with Ray gone, Java has the memory
        if not membership.parent:  # a sweep's trials would each store a backbone again
            driver.publish(corpus)
            terminal.say(f"Report: {run.report}")
        terminal.say(f"Model:  {run.model()}\nMLflow: {tracker.how_to_open}")
    run.write_record(RunRecord(tracker.run_id, finished=not tracker.backlog))
    return scores


def prepare_job(recipe: Recipe[Any], source: Source, out: Location | None) -> None:
    """The first part of a job alone: shards, and the features that the job will ask for."""
    recipe.check_networks()
    with quiet_terminal(local_home() / "cache/logs/prepare.log") as terminal, connected():
        from raycap.cluster.nodes import check_shared, wait_for_plan

        plan = wait_for_plan(recipe.settings, terminal.say)
        check_shared([home(), *([out.parent] if out else [])], _inputs(recipe))
        data = prepare_source(source, recipe.settings, terminal.show, out)
        terminal.say(data.describe())
        supplies = Supplies(recipe.settings, recipe.features(), recipe.bottom_up, plan.extractors, terminal)
        supplies.features(data.captioned("train"), data.captioned("val"))
        terminal.say(f"Prepared: {data.folder}")


@dataclass
class _Driver:
    """Ray reads its loopback setting on import, so what imports it waits until `connected` has made it."""

    recipe: Recipe[Any]
    run: RunFolder
    terminal: Terminal
    tracker: Tracker
    membership: Membership
    compared: dict[str, Scores] = field(default_factory=dict)
    curves: Curves = field(default_factory=dict)
    photos: tuple[Shard, ...] = ()
    """Of the validation split."""

    def train(self, source: Source) -> Corpus:
        from raycap.cluster.nodes import check_shared, wait_for_plan

        recipe, say = self.recipe, self.terminal.say
        plan = wait_for_plan(recipe.settings, say, self.membership.jobs)
        check_shared([home(), self.run.path], _inputs(recipe))
        supplies = Supplies(
            recipe.settings, recipe.features(), recipe.bottom_up, plan.extractors, self.terminal
        )
        data = supplies.prepared(source)
        self.photos = data.captioned("val")
        self.tracker.tag("data.version", data.version)
        self.tracker.tag("data", data.describe())
        channels = recipe.bottom_up.channels if recipe.bottom_up else None
        parts = [(part, replace(corpus, channels=channels)) for part, corpus in recipe.parts(data, supplies)]
        try:
            self._fit_until_done(parts)
        except TrainingError as error:
            raise TrainingError(f"{error} (details: {self.run.path / self.run.log.name})") from error
        return parts[-1][1]

    def score(self, corpus: Corpus) -> dict[str, dict[str, float]]:
        scores, notes = {}, []
        for name in dict.fromkeys([*filter(self.compared.__contains__, self.recipe.order), *self.compared]):
            own, more = self.recipe.scores(name, corpus, self.run), self.compared[name]
            scores[name] = own.values | more.values
            notes += own.notes + more.notes
            write_json(self.run.metrics, scores)
            self.tracker.log_values(name, scores[name])
            for file in (self.run.captions(name), self.run.mentions(name)):
                if file.exists():
                    self.tracker.log_file(file, file.parent.name)
        self.tracker.log_file(self.run.metrics)
        self.terminal.say("\n".join(["", comparison_table(scores), *dict.fromkeys(notes), ""]))
        return scores

    def publish(self, corpus: Corpus) -> None:
        """The report, and the model in MLflow's form."""
        run, model = self.run, TrainedModel.load(self.run.model())
        scores, result = read_json(run.metrics), self.recipe.chosen_stages()[-1].name
        captions = {name: read_results(run.captions(name)) for name in scores}
        shown = examples(model, result, captions, self.photos, corpus.val)
        with writing(run.report) as scratch:
            page = report_page(f"raycap {self.recipe.name}: {run.path.name}", scores, self.curves, shown)
            scratch.write_text(page, encoding="utf-8")
        self.tracker.log_file(run.report)
        if model.backbone:  # otherwise it cannot caption a photo alone
            self.tracker.log_model(run.model())

    def _fit_until_done(self, parts: list[tuple[Recipe[Any], Corpus]]) -> None:
        """After a lost worker, plan again as a new command would: for what is left, from the checkpoints."""
        from raycap.cluster.nodes import wait_for_plan
        from raycap.cluster.trainer import fit
        from raycap.recipes.program import Program

        settings, failures, reached = self.recipe.settings, 0, None
        while True:
            plan = wait_for_plan(settings, self.terminal.say, self.membership.jobs, shrink=bool(failures))
            programs = [Program.plan(part, corpus, self.run, plan.trainers.count) for part, corpus in parts]
            streams = {name: stream for program in programs for name, stream in program.streams.items()}
            if reached != (reached := {name: stream.start for name, stream in streams.items()}):
                failures = 0
            self._announce(plan, programs)
            try:
                return fit(partial(_run_all, programs), streams, plan, self._on_event)
            except WorkerLostError as error:
                if (failures := failures + 1) > settings.retries:
                    raise
                self.terminal.end_bar()
                self.terminal.say(f"{error}; trying again")

    def _announce(self, plan: Plan, programs: list["Program"]) -> None:
        self.terminal.say(f"{len(programs[-1].corpus.lexicon.vocabulary):,} words; {plan.describe()}")
        self.tracker.tag("workers", plan.describe())
        reused, resumed = [], []
        for program in programs:
            for name in program.checkpoints:
                if name in program.resumed:
                    resumed.append(
                        f"{name} at step {program.resumed[name].step}"
                        if name in program.streams
                        else f"{name} is finished"
                    )
                elif name not in program.streams:
                    reused.append(name)
        if reused:
            self.terminal.say(f"From the cache: {', '.join(reused)}")
            self.tracker.tag("reused_stages", ", ".join(reused))
        if resumed:
            self.terminal.say(f"Resuming: {', '.join(resumed)}")

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Progress | Measured):
            for name, value in event.terms.items():
                self.curves.setdefault((event.stage, name), {})[event.step] = value
        match event:
            case Progress(stage, step, _, terms):
                self.terminal.show(event)
                self.tracker.log_values(stage, terms, step)
            case Measured(stage, step, terms):
                self.tracker.log_values(stage, terms, step)
            case Pictured(stage, step, file):
                self.tracker.log_picture(stage, file, step)
            case Sampled(stage, step, rows):
                self.tracker.log_rows(stage, rows, step)
            case Scored(stage, more):
                self.compared[stage] = more
        self.membership.listen(event)


def _run_all(programs: list["Program"], worker: "Worker") -> None:
    for program in programs:
        program(worker)


def _inputs(recipe: Recipe[Any]) -> list[Location]:
    """What workers or their tasks read."""
    settings = recipe.settings
    named = [
        settings.data,
        settings.backbone.features,
        *(getattr(settings, name, None) for name in ("labelled", "unlabelled", "start")),
    ]
    return [location(text) for text in named if text and text != SCENES]
