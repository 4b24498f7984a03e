"""What the driver makes of the workers' events and captions: lines, MLflow's record, scores, the report."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from raycap.data.annotations import write_annotations
from raycap.data.prepared import SKIPPED
from raycap.data.record import Skipped, skipped_lines, version_of
from raycap.data.results import write_results
from raycap.data.split import write_split
from raycap.engine.job import Experiment, Job, ModelScores
from raycap.engine.plan import ExecutionPlan, identity_of
from raycap.engine.request import named_paths
from raycap.engine.stage import needed_for
from raycap.evaluation.evaluator import Evaluator
from raycap.evaluation.opening import opening_sentence
from raycap.evaluation.report import Curves, Example, choose_examples, report_page
from raycap.evaluation.summary import against_retrieval, summary
from raycap.evaluation.table import comparison_table
from raycap.files import write_json, write_text
from raycap.metrics.captions import Scores
from raycap.models import upgrade
from raycap.models.trained import TrainedModel
from raycap.runs.events import Event, Measured, Pictured, Progress, Said, Sampled, Scored
from raycap.runs.folder import LOOK_UP, SIZED, ZERO_SHOT, RunFolder
from raycap.runs.terminal import Terminal
from raycap.runs.tracking import Tracker


@dataclass
class Publisher:
    job: Job
    experiment: Experiment
    run: RunFolder
    terminal: Terminal
    tracker: Tracker
    scores_from_workers: dict[str, Scores] = field(default_factory=dict)
    """For each compared model, those that its stage's review measured."""
    curves: Curves = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def begin(self, unreadable: Iterable[Skipped]) -> None:
        """Results of other data or stages make way, and the folder gets this job's settings and split."""
        job, run, table = self.job, self.run, self.job.table
        execution = ExecutionPlan.of(self.experiment, job.settings, run, job.result)
        self._adopt_checkpoints(execution)

        data_version = version_of(table.photos)
        result = execution.stages[job.result]
        results = identity_of(
            [data_version, result.checkpoints.identity, result.stage.model.captioning_identity()]
        )
        if run.read_record().results != results:
            moved_to = run.put_results_away()
            if moved_to:
                self.terminal.say(f"The models and scores that the run had are kept in {moved_to}")

        run.write_config(job.config)
        write_split(run.path, job.trained_on, table.of_split("val"), table.earlier)
        self._hand_on_annotations()
        skipped = [*table.skipped, *unreadable]
        write_json(run.path / SKIPPED, [entry._asdict() for entry in skipped])
        self.warnings += skipped_lines(skipped)
        run.record(results=results)

        self.tracker.log_settings(job.settings.model_dump(mode="json"))
        self.tracker.log_file(run.config)
        self.tracker.log_values("data", job.counts)
        self.tracker.tag("run_folder", run.path)
        self.tracker.tag(
            "data", ", ".join(f"{data.format}: {len(data.records):,} photos" for data in table.sources)
        )
        self.tracker.tag("data.version", data_version)

    def record(self, event: Event) -> None:
        if isinstance(event, Progress | Measured):
            for name, value in event.terms.items():
                self.curves.setdefault((event.stage, name), {})[event.step] = value
            self.tracker.log_values(event.stage, event.terms, event.step)
        match event:
            case Progress():
                self.terminal.show(event)
            case Said(text):
                self.terminal.say(text)
            case Pictured(stage, step, file):
                self.tracker.log_picture(stage, file, step)
            case Sampled(stage, step, rows):
                self.tracker.log_rows(stage, rows, step)
            case Scored(stage, scores):
                self.scores_from_workers[stage] = scores

    def score(self, concludes: bool) -> ModelScores:
        """Score each compared model's captions. A sweep's trial has no controls, and so no conclusion."""
        job, run = self.job, self.run
        validation = self.experiment.validation
        evaluator = validation.evaluator()
        in_order = [name for name in job.order if name in self.scores_from_workers]

        scores: ModelScores = {}
        notes = []
        for name in dict.fromkeys([*in_order, *self.scores_from_workers]):
            captions = run.read_captions(name)
            of_captions = validation.scores(captions, job.settings.java_metrics)
            scores[name] = of_captions.values | self.scores_from_workers[name].values
            notes += of_captions.notes + self.scores_from_workers[name].notes
            write_json(run.metrics, scores)  # at once, since the next model's Java scores may take long
            by_label = evaluator.by_label(captions)
            if by_label:
                write_json(run.mentions(name), by_label)
        notes = list(dict.fromkeys(notes))
        if validation.is_used_for_tuning and validation.tuning_part().evaluator().reliable_scores:
            notes = validation.tuning_notes("the model") + notes

        if concludes:
            if job.conclude:
                scores, self.findings = job.conclude(run, self.experiment, scores)
            scores = self._score_retrieval(evaluator) | scores
        write_json(run.metrics, scores)
        self._log_scores(scores)
        self.warnings += notes
        table = [comparison_table(scores)] if any(scores.values()) else []
        self.terminal.say("\n".join(["", *table, *notes, *self.findings, ""]))
        return scores

    def publish(self, scores: ModelScores, result: str) -> None:
        """The report, and the model in MLflow's form."""
        job, run = self.job, self.run
        config = self.experiment.stage(job.result).model.config
        evaluator = self.experiment.validation.evaluator()
        captions = {name: run.read_captions(name) for name in scores}

        illustrator = TrainedModel.load(run.model()) if config.has_illustrations else None
        examples = choose_examples(result, captions, evaluator, job.table.of_split("val"), illustrator)
        if ZERO_SHOT in scores:
            self._say_before_and_after([group[0] for group in examples.values()], result)

        by_label = evaluator.by_label(captions[result])
        advice = config.advice(by_label)
        for line in advice:
            self.terminal.say(line)

        opening = opening_sentence(evaluator, captions[result], base=captions.get(ZERO_SHOT))
        self.terminal.say(opening)
        in_figures = []
        if captions[result]:
            in_figures = summary(f"This run's model “{result}”", evaluator, captions[result])
            in_figures[0] += " It did not learn from them."
        page = report_page(
            f"raycap {job.name}: {run.path.name}",
            scores,
            self.curves,
            examples,
            opening=opening,
            findings=in_figures + self.findings + advice,
            by_label=by_label,
            warnings=self.warnings,
            notes=job.table.lines(),
        )
        write_text(run.report, page)
        self.tracker.log_file(run.report)
        if config.takes_photos:
            self.tracker.log_model(run.model())
        self.terminal.say(f"Report: {run.report}")

    def _hand_on_annotations(self) -> None:
        """Of the bare photos, a later run gets only those that this one used."""
        handed_on = self.job.table.handed_on
        used = {photo.key for photo in self.job.trained_on}
        unused = {photo.key for photo in self.job.table.photos} - used
        photos = [photo for photo in handed_on.photos if photo.is_annotated or photo.key not in unused]
        if photos:
            write_annotations(self.run.path, handed_on._replace(photos=photos))

    def _adopt_checkpoints(self, execution: ExecutionPlan) -> None:
        job, run = self.job, self.run
        if run.changed(job.config | {SIZED: []}):  # also in a setting that follows the data
            return
        needed = {stage.name for stage in needed_for(job.result, self.experiment.stages)}
        stages = []
        for name, plan in execution.stages.items():
            made_shards = [shard for source in plan.stage.sources if source.maker for shard in source.shards]
            stage = upgrade.StageToResume(
                name,
                plan.checkpoints.identity,
                steps=plan.stage.schedule.steps,
                networks=list(plan.stage.trains),
                after=[earlier.name for earlier in plan.stage.after],
                is_trained=bool(plan.stage.terms),
                is_control=name not in needed,
                vocabulary_size=len(plan.stage.model.config.words),
                completions=run.completions(name),
                completion_files=list(map(plan.file_name, made_shards)),
            )
            stages.append(stage)
        files = named_paths(job.settings, read_by_workers=False)
        upgrade.adopt_checkpoints(run.path, stages, upgrade.RunInputs(job.table, job.trained_on, files))

    def _score_retrieval(self, evaluator: Evaluator) -> ModelScores:
        retrieval = self.experiment.retrieval
        if not retrieval:
            return {}
        retrieval.save(self.run.look_up)
        if not evaluator.references:
            return {}
        queries = self.experiment.retrieval_queries
        retrieved = retrieval.caption({photo: queries[photo] for photo in evaluator.references})
        write_results(self.run.captions(LOOK_UP), retrieved)
        captions = self.run.read_captions(self.job.result)
        self.findings.append(against_retrieval(evaluator.references, retrieved, captions))
        return {LOOK_UP: Evaluator(evaluator.references).scores(retrieved).values}

    def _log_scores(self, scores: ModelScores) -> None:
        for name, values in scores.items():
            self.tracker.log_values(name, values)
            for file in (self.run.captions(name), self.run.mentions(name)):
                if file.exists():
                    self.tracker.log_file(file, file.parent.name)
        self.tracker.log_file(self.run.metrics)

    def _say_before_and_after(self, examples: Sequence[Example], result: str) -> None:
        for example in examples:
            before, after = example.captions[ZERO_SHOT], example.captions[result]
            self.terminal.say(f"{example.id}\n  before: {before}\n  after:  {after}")
