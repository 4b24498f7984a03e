"""What the driver makes of the workers' events and captions: lines, MLflow's record, scores, the report."""

from dataclasses import dataclass, field

from raycap.data.results import read_results
from raycap.engine.job import Job, ModelScores
from raycap.engine.stage import Corpus
from raycap.evaluation.examples import examples
from raycap.evaluation.report import Curves, report_page
from raycap.evaluation.table import comparison_table
from raycap.evaluation.validation import LABELLED
from raycap.files import write_json, writing
from raycap.metrics.captions import Scores
from raycap.runs.events import Event, Measured, Pictured, Progress, Said, Sampled, Scored
from raycap.runs.folder import RunFolder
from raycap.runs.split import write_split
from raycap.runs.terminal import Terminal
from raycap.runs.tracking import Tracker


@dataclass
class Publisher:
    job: Job
    run: RunFolder
    terminal: Terminal
    tracker: Tracker
    compared: dict[str, Scores] = field(default_factory=dict)
    curves: Curves = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)

    def begin(self) -> None:
        self.tracker.log_values("data", self.job.counts)
        if self.job.split:
            write_split(self.run.path, self.job.split)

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
            case Scored(stage, more):
                self.compared[stage] = more

    def score(self, corpus: Corpus, concludes: bool) -> ModelScores:
        job, run, scores, notes = self.job, self.run, {}, []
        for name in dict.fromkeys([*(name for name in job.order if name in self.compared), *self.compared]):
            own, mentions = corpus.validation.final(*stored_captions(run, name), job.settings.java_metrics)
            scores[name] = own.values | self.compared[name].values
            notes += own.notes + self.compared[name].notes
            write_json(run.metrics, scores)
            if mentions:
                write_json(run.mentions(name), mentions)
        if job.conclude and concludes:
            scores, self.findings = job.conclude(run, corpus, scores)
            write_json(run.metrics, scores)
        for name, values in scores.items():
            self.tracker.log_values(name, values)
            for file in (run.captions(name), run.mentions(name)):
                if file.exists():
                    self.tracker.log_file(file, file.parent.name)
        self.tracker.log_file(run.metrics)
        self.terminal.say(
            "\n".join(["", comparison_table(scores), *dict.fromkeys(notes), *self.findings, ""])
        )
        return scores

    def publish(self, corpus: Corpus, scores: ModelScores, result: str) -> None:
        """The report, and the model in MLflow's form."""
        run, validation = self.run, corpus.validation
        captions = {name: stored_captions(run, name) for name in scores}
        by_model = {name: other | one for name, (one, other) in captions.items()}
        shown = examples(run.model(), result, by_model, validation)
        if "zero_shot" in scores:
            for example in (group[0] for group in shown.values()):
                before, after = example.captions["zero_shot"], example.captions[result]
                self.terminal.say(f"{example.id}\n  before: {before}\n  after:  {after}")
        page = report_page(
            f"raycap {self.job.name}: {run.path.name}",
            scores,
            self.curves,
            shown,
            self.findings,
            validation.final(*captions[result], java=False)[1],
        )
        with writing(run.report) as scratch:
            scratch.write_text(page, encoding="utf-8")
        self.tracker.log_file(run.report)
        if not corpus.channels:  # otherwise it cannot caption a photo alone
            self.tracker.log_model(run.model())
        self.terminal.say(f"Report: {run.report}")


def stored_captions(run: RunFolder, name: str) -> tuple[dict[str, str], dict[str, str]]:
    """A model's captions of the validation photos that have captions, and of those with labels alone."""
    first, second = (run.captions(name + part) for part in ("", LABELLED))
    return read_results(first) if first.exists() else {}, read_results(second) if second.exists() else {}
