"""The driver's side of a job: check, prepare, train, score and report."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raycap.cluster.connection import connected
from raycap.cluster.plan import plan_slots
from raycap.errors import TrainingError
from raycap.evaluation.table import comparison_table
from raycap.files import write_json
from raycap.metrics.captions import Scores
from raycap.recipes.source import Source, prepare_source, source_texts
from raycap.recipes.stage import Recipe
from raycap.recipes.supplies import Supplies
from raycap.recipes.workshop import Corpus
from raycap.runs.events import Event, Pictured, Progress, Sampled, Scored
from raycap.runs.folder import RunFolder
from raycap.runs.home import cache
from raycap.runs.terminal import Terminal, quiet_terminal
from raycap.runs.tracking import Tracker, tracked

if TYPE_CHECKING:
    from raycap.cluster.loop import Worker


def run_job(recipe: Recipe[Any], source: Source, run: RunFolder) -> None:
    recipe.check_networks()
    if recipe.bottom_up:
        images = (*source_texts(source, "train"), *source_texts(source, "val"))
        recipe.bottom_up.check(texts.id for texts in images if texts.captions)
    settings = recipe.settings.model_dump(mode="json")
    run.claim(settings)
    with quiet_terminal(run.log) as terminal, tracked(recipe.name, run.path.name) as tracker:
        terminal.say(f"Run folder: {run.path} (Ray's output is in {run.log.name})")
        tracker.log_settings(settings)
        tracker.log_file(run.config)
        tracker.tag("run_folder", run.path)
        counts, lines = recipe.facts()
        tracker.log_values("data", counts)
        for line in lines:
            terminal.say(line)
        corpus, compared = _train(recipe, source, run, terminal, tracker)

        scores, notes = {}, []
        for name in dict.fromkeys([*filter(compared.__contains__, recipe.order), *compared]):
            own, more = recipe.scores(name, corpus, run), compared[name]  # with Ray gone, Java has the memory
            scores[name] = own.values | more.values
            notes += own.notes + more.notes
            write_json(run.metrics, scores)
            tracker.log_values(name, scores[name])
            for file in filter(Path.exists, (run.captions(name), run.mentions(name))):
                tracker.log_file(file, file.parent.name)
        tracker.log_file(run.metrics)
        terminal.say("\n".join(["", comparison_table(scores), *dict.fromkeys(notes), ""]))
        terminal.say(f"Model:  {run.model()}\nMLflow: {tracker.how_to_open}")


def prepare_job(recipe: Recipe[Any], source: Source, out: Path | None) -> None:
    """The first part of a job alone: shards, and the features that the job will ask for."""
    recipe.check_networks()
    with quiet_terminal(cache("logs", "prepare.log")) as terminal, connected() as nodes:
        from raycap.cluster.extraction import feature_shards

        slots = plan_slots(nodes, recipe.settings).extractors
        data = prepare_source(source, recipe.settings, terminal.show, out)
        terminal.say(data.describe())
        feature_shards(
            data.captioned("train") + data.captioned("val"), recipe.features(), slots, terminal.show
        )
        terminal.say(f"Prepared: {data.folder}")


def _train(
    recipe: Recipe[Any], source: Source, run: RunFolder, terminal: Terminal, tracker: Tracker
) -> tuple[Corpus, dict[str, Scores]]:
    scores: dict[str, Scores] = {}

    def on_event(event: Event) -> None:
        match event:
            case Progress(stage, step, _, terms):
                terminal.show(event)
                tracker.log_values(stage, terms, step)
            case Pictured(stage, step, file):
                tracker.log_picture(stage, file, step)
            case Sampled(stage, step, rows):
                tracker.log_rows(stage, rows, step)
            case Scored(stage, more):
                scores[stage] = more

    with connected() as nodes:
        # Ray reads its loopback setting on import, so these wait until `connected` has made it.
        from raycap.cluster.trainer import fit
        from raycap.recipes.program import Program

        plan = plan_slots(nodes, recipe.settings)
        supplies = Supplies(recipe.settings, recipe.features(), recipe.bottom_up, plan.extractors, terminal)
        data = supplies.prepared(source)
        channels = recipe.bottom_up.channels if recipe.bottom_up else None
        programs = [
            Program.plan(part, replace(corpus, channels=channels), run, plan.trainers.count)
            for part, corpus in recipe.parts(data, supplies)
        ]
        corpus = programs[-1].corpus
        terminal.say(f"{len(corpus.lexicon.vocabulary):,} words; {plan.describe()}")
        tags = {"data.version": data.version, "data": data.describe(), "workers": plan.describe()}
        for name, value in tags.items():
            tracker.tag(name, value)

        streams = {name: stream for program in programs for name, stream in program.streams.items()}
        if reused := ", ".join(name for one in programs for name in one.checkpoints if name not in streams):
            terminal.say(f"From the cache: {reused}")
            tracker.tag("reused_stages", reused)

        def work(worker: "Worker") -> None:
            for program in programs:
                program(worker)

        try:
            fit(work, streams, plan, on_event)
        except TrainingError as error:
            raise TrainingError(f"{error} (details: {run.log})") from error
    return corpus, scores
