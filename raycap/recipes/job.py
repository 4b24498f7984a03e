"""The driver's side of a job: check, prepare, train, score and report."""

from pathlib import Path
from typing import Any

from raycap.cluster.connection import connected
from raycap.cluster.plan import plan_slots
from raycap.data.results import read_results
from raycap.errors import TrainingError
from raycap.evaluation.captions import score_validation
from raycap.evaluation.table import comparison_table
from raycap.files import write_json
from raycap.metrics.captions import Scores
from raycap.recipes.source import Source, prepare_source
from raycap.recipes.stage import Recipe
from raycap.recipes.workshop import Corpus, Lexicon
from raycap.runs.events import Event, Pictured, Progress, Scored
from raycap.runs.folder import RunFolder
from raycap.runs.home import cache
from raycap.runs.terminal import Terminal, quiet_terminal
from raycap.runs.tracking import Tracker, tracked


def run_job(recipe: Recipe[Any], source: Source, run: RunFolder) -> None:
    recipe.check_networks()
    settings = recipe.settings.model_dump(mode="json")
    run.claim(settings)
    with quiet_terminal(run.log) as terminal, tracked(recipe.name, run.path.name) as tracker:
        terminal.say(f"Run folder: {run.path} (Ray's output is in {run.log.name})")
        tracker.log_settings(settings)
        tracker.log_file(run.config)
        tracker.tag("run_folder", run.path)
        corpus, worker_scores = _train(recipe, source, run, terminal, tracker)

        scores, notes = {}, []
        for stage, more in worker_scores.items():  # with Ray gone, Java has the memory
            captions = read_results(run.captions(stage))
            own = score_validation(captions, corpus.val, corpus.is_scenes, recipe.settings.java_metrics)
            scores[stage] = own.values | more.values
            notes += own.notes + more.notes
            write_json(run.metrics, scores)
            tracker.log_values(stage, scores[stage])
            tracker.log_file(run.captions(stage), "captions")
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
            case Scored(stage, more):
                scores[stage] = more

    with connected() as nodes:
        # Ray reads its loopback setting on import, so these wait until `connected` has made it.
        from raycap.cluster.extraction import feature_shards
        from raycap.cluster.trainer import fit
        from raycap.recipes.program import Program

        plan = plan_slots(nodes, recipe.settings)
        data = prepare_source(source, recipe.settings, terminal.show)
        lexicon = Lexicon.of(data, recipe.settings.captioner)
        terminal.say(f"{data.describe()}\n{len(lexicon.vocabulary):,} words; {plan.describe()}")
        for name, value in (
            ("data.version", data.version),
            ("data", data.describe()),
            ("workers", plan.describe()),
        ):
            tracker.tag(name, value)

        train, val = data.captioned("train"), data.captioned("val")
        shards = feature_shards(train + val, recipe.features(), plan.extractors, terminal.show)
        corpus = Corpus(shards[: len(train)], shards[len(train) :], lexicon, data.source_format)
        program = Program.plan(recipe, corpus, run, plan.trainers.count)
        if reused := ", ".join(name for name in program.checkpoints if name not in program.streams):
            terminal.say(f"From the cache: {reused}")
            tracker.tag("reused_stages", reused)
        try:
            fit(program, program.streams, plan, on_event)
        except TrainingError as error:
            raise TrainingError(f"{error} (details: {run.log})") from error
    return corpus, scores
