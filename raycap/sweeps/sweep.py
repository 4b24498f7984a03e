"""A sweep's driver: the control, which leaves the shared pre-training in the cache, and then the trials."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from raycap.cluster.connection import connected
from raycap.engine.driver import SweepPart, run_job
from raycap.engine.features import FeatureCache
from raycap.engine.job import Experiment, JobKind
from raycap.engine.loop import review_steps
from raycap.engine.request import Request
from raycap.engine.settings import JobSettings
from raycap.engine.validation import Validation
from raycap.errors import Say, TrainingError
from raycap.evaluation.table import as_text, comparison_table
from raycap.files import copy_file, copy_folder, read_json, write_json
from raycap.runs.events import VALIDATION, Event, Measured, Progress
from raycap.runs.terminal import quiet_terminal
from raycap.runs.tracking import Tracker, tracked
from raycap.settings import flatten
from raycap.sweeps.ranking import ranked, ranking_rows, write_csv, write_plot
from raycap.sweeps.space import Space
from raycap.sweeps.trials import SweepFolder, Trial

_CONTROL = "control"
_MLFLOW_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED", "running": "KILLED"}
_DRIVER_VARIABLE_PREFIXES = ("RAYCAP_", "MLFLOW_", "HF_HUB_OFFLINE")

Report = Callable[[int, float], None]
"""Takes the number of finished quarters of a trial's last stage, and the score so far."""


@dataclass(frozen=True)
class Sweep:
    """All that a trial needs. Ray sends it to the trial's process."""

    kind: JobKind
    space: Space
    request: Request
    """All settings of the control."""
    folder: SweepFolder
    parallel: int
    parent: str | None = None
    """The sweep's MLflow run."""
    environment: dict[str, str] = field(default_factory=dict)
    """From `_driver_environment`."""

    def run_trial(self, name: str, values: dict[str, Any], report: Report) -> float:
        """Just as the job's own command would, but for one stage alone. Returns its tuning photos' score."""
        _set_driver_environment(self.environment)
        request = replace(self.request, options=self.request.options | values)
        job = self.kind.plan(request, _silent)
        run = self.folder.run(name)

        if name == _CONTROL:
            stage = job.control
            part = SweepPart(self.parent, self.parallel, only=stage)
        else:
            stage = job.result
            reporter = _EarlyScoreReporter(stage, self.space.metric, report)
            part = SweepPart(self.parent, self.parallel, only=stage, listen=reporter)
        may_be_stopped = self.space.early_stopping and name != _CONTROL
        prepare = _TrialPreparation(job.prepare, self.space.metric, stage if may_be_stopped else None)
        run_job(replace(job, prepare=prepare), run, part)

        validation = prepare.validation
        write_json(self.folder.notes(name), validation.tuning_notes("the best trial"))
        scores = validation.tuning_part().scores(validation.tuning_captions(run, stage)).values
        for metric in self.space.metric:
            if metric not in scores:
                raise TrainingError(f"This data gives no {metric}; choose another `metric`.")
        return sum(scores[metric] for metric in self.space.metric)


@dataclass
class _TrialPreparation:
    """Prepares the job's experiment so that tuning photos give the scores which the sweep needs."""

    prepare: Callable[[FeatureCache], Experiment]
    metrics: Sequence[str]
    stage_to_stop: str | None
    validation: Validation = field(init=False)
    """The experiment's, once it is prepared."""

    def __call__(self, cache: FeatureCache) -> Experiment:
        experiment = self.prepare(cache)
        self.validation = replace(experiment.validation, is_used_for_tuning=True)
        if "F1" in self.metrics and not self.validation.quick_labelled:
            self.validation = replace(self.validation, quick_labelled=self.validation.quick_captioned)
        stages = [
            replace(stage, may_be_stopped=stage.name == self.stage_to_stop) for stage in experiment.stages
        ]
        return experiment._replace(stages=stages, validation=self.validation)


@dataclass
class _EarlyScoreReporter:
    """Listens to a trial, and reports the validation scores of one stage, by which it may be stopped."""

    stage: str
    metrics: Sequence[str]
    report: Report
    _reported_steps: list[int] = field(default_factory=list)

    def __call__(self, event: Event) -> None:
        if isinstance(event, Progress) and event.stage == self.stage:
            # The last review is left out, since a trial at its end is worth its evaluation.
            self._reported_steps = review_steps(event.steps)[:-1]
        elif isinstance(event, Measured) and event.stage == self.stage:
            self._report_if_scored(event)

    def _report_if_scored(self, event: Measured) -> None:
        names = [VALIDATION + metric for metric in self.metrics]
        has_every_metric = all(name in event.terms for name in names)
        if event.step in self._reported_steps and has_every_metric:
            quarter = self._reported_steps.index(event.step) + 1
            score = sum(event.terms[name] for name in names)
            self.report(quarter, score)


def _silent(line: str) -> None:
    pass


def _driver_environment() -> dict[str, str]:
    """The variables that a trial must share with the sweep.

    A trial does a driver's work, but inherits the environment of Ray's node, which may be shut off.
    """
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_DRIVER_VARIABLE_PREFIXES) or name.lower().endswith("_proxy")
    }


def _set_driver_environment(environment: dict[str, str]) -> None:
    for name in _driver_environment():
        del os.environ[name]
    os.environ.update(environment)


def run_sweep(
    kind: JobKind, space: Space, request: Request, out: str | None = None, parallel: int = 1
) -> list[Trial]:
    """Run or resume a sweep. Returns its trials, without the control."""
    settings = kind.plan(request, _silent).settings

    # The trials resolve no path and ask no cluster, and share cached stages only with equal workers.
    shared_settings = settings.model_dump(mode="json") | {"workers": settings.workers or 1}
    # A resumed sweep must have the config that it began with. The number of trials may grow.
    search_config = space.model_dump(mode="json", exclude={"trials", "settings"})
    config = shared_settings | {"sweep": search_config}

    folder = SweepFolder.choose(out, "sweep", config)
    control_request = Request(flatten(shared_settings), out=str(folder.path))
    print(_announcement(space, settings), flush=True)
    with (
        folder.held(config),
        quiet_terminal(folder.log) as terminal,
        tracked(space.job, folder.path.name, folder.read_record().mlflow_run_id, say=terminal.say) as tracker,
    ):
        folder.record(mlflow_run_id=tracker.run_id, finished=False)
        terminal.say(f"Sweep folder: {folder.path} (the runs' output is in {folder.log.name})")
        tracker.log_settings({"sweep": search_config})

        sweep = Sweep(kind, space, control_request, folder, parallel, tracker.run_id, _driver_environment())
        search = _Search(sweep, settings.seed, tracker, terminal.say, folder.read_trials())
        search.run()
        _publish(search)
    folder.record(finished=True)
    return search.trials


def _announcement(space: Space, settings: JobSettings) -> str:
    data = settings.data if isinstance(settings.data, str) else ", ".join(settings.data)
    return f"raycap sweep: {space.count} trials of {space.job}, preset {settings.preset}, data {data}"


@dataclass
class _Search:
    """Runs the trials and keeps their record. Ray Tune calls `begin`, `scored` and `end`."""

    sweep: Sweep
    seed: int
    tracker: Tracker
    say: Say
    runs: list[Trial]
    """The control, and then the trials."""
    _begun: set[str] = field(default_factory=set)
    """The trials that this process has begun. Any other that is `running` was interrupted."""

    @property
    def control(self) -> Trial:
        return self.runs[0]

    @property
    def trials(self) -> list[Trial]:
        return self.runs[1:]

    @property
    def ended(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status != "running"]

    @property
    def trials_left(self) -> int:
        total = max(self.sweep.space.count, len(self.trials))
        return total - len(self.ended)

    def run(self) -> None:
        try:
            if self.ended:
                self.say(f"Resuming after {len(self.ended)} of {self.sweep.space.count} trials")
            while self.trials_left:  # after a trial's process has died, the others need a new connection
                with connected():
                    self._run_control()
                    self._run_trials()
        finally:
            for trial in self.trials:
                if trial.status == "running":
                    self._log_to_mlflow(trial)

    def begin(self) -> tuple[str, dict[str, Any]] | None:
        trial = self._interrupted_trial()
        if trial is None:
            if len(self.trials) >= self.sweep.space.count:
                return None
            trial = self._add_trial()
        self._begun.add(trial.name)
        return trial.name, trial.settings

    def scored(self, name: str, quarter: int, score: float) -> None:
        trial = self._named(name)
        trial.early_scores[quarter] = score
        trial.score = score

    def end(self, name: str, final: float | None, problem: str) -> None:
        trial = self._named(name)
        if problem:
            trial.status = "failed"
        elif final is None:
            trial.status = "stopped"
        else:
            trial.status = "finished"
        if final is not None:
            trial.score = final
        trial.problem = problem

        self._log_to_mlflow(trial)
        self.sweep.folder.write_trials(self.runs)
        self.say(_outcome(trial, self.sweep.space))

    def _run_control(self) -> None:
        if not self.runs:
            self.runs.append(Trial(name=_CONTROL, settings={}))
        if self.control.status != "finished":
            self.say("Pre-training, and the control")
            score = self.sweep.run_trial(_CONTROL, values={}, report=lambda quarter, score: None)
            self.end(_CONTROL, score, problem="")

    def _run_trials(self) -> None:
        from raycap.cluster.tuning import tune_trials

        past_scores = None
        if self.sweep.space.early_stopping:
            past_scores = [trial.early_scores for trial in self.ended]
        tune_trials(self.sweep.run_trial, self, self.trials_left, self.sweep.parallel, past_scores)

    def _interrupted_trial(self) -> Trial | None:
        for trial in self.trials:
            if trial.status == "running" and trial.name not in self._begun:
                return trial
        return None

    def _add_trial(self) -> Trial:
        sweep = self.sweep
        settings_class = type(sweep.kind.resolve(sweep.request))
        values = sweep.space.suggest(self.trials, self.seed, settings_class)
        trial = Trial(name=f"trial-{len(self.runs):03d}", settings=values)
        self.runs.append(trial)
        sweep.folder.write_trials(self.runs)
        return trial

    def _log_to_mlflow(self, trial: Trial) -> None:
        """Also ends its MLflow run, which a trial whose process died cannot."""
        run_id = self.sweep.folder.run(trial.name).read_record().mlflow_run_id
        is_interrupted = trial.status == "running"
        if is_interrupted and not run_id:
            return

        tracker = self.tracker.child(self.sweep.space.job, trial.name, run_id)
        tracker.log_settings(trial.settings)
        tracker.tag("sweep.status", "interrupted" if is_interrupted else trial.status)
        if trial.problem:
            tracker.tag("sweep.problem", trial.problem)
        if not is_interrupted and trial.score is not None:
            tracker.log_values("sweep", {"score": trial.score})
        tracker.end(_MLFLOW_STATUS[trial.status])

    def _named(self, name: str) -> Trial:
        return next(trial for trial in self.runs if trial.name == name)


def _outcome(trial: Trial, space: Space) -> str:
    """The line that the user reads when a trial ends."""
    result = trial.problem or f"{'+'.join(space.metric)} {trial.score:.3f}"
    line = f"{trial.name} {trial.status}: {result}"
    if trial.settings:
        values = ", ".join(f"{name} {value}" for name, value in trial.settings.items())
        line += f" ({values})"
    return line


def _publish(search: _Search) -> None:
    """Write the ranking, the plot and the best trial's model to the sweep's folder, and log them."""
    space = search.sweep.space
    folder = search.sweep.folder
    tracker = search.tracker

    rows = ranking_rows(space, search.trials, search.control)
    table_file = folder.path / "ranking.csv"
    write_csv(table_file, rows)
    search.say(f"\n{as_text(rows)}\n")

    best = ranked(search.trials)[0]
    if best.status != "finished":
        raise TrainingError(f"No trial finished; {best.name} says: {best.problem}")
    plot_file = folder.path / "scores.png"
    write_plot(plot_file, space, search.trials, search.control)
    _keep_best(folder, best)

    for file in (table_file, plot_file, folder.best_config):
        tracker.log_file(file)
    tracker.tag("sweep.best", best.name)
    scores = {"best": best.score or 0.0, "control": search.control.score or 0.0}
    tracker.log_values("sweep", scores, len(search.trials))

    search.say("The ranking is by the photos that chose the best trial, so it flatters that one.")
    search.say(
        "\n".join(["", comparison_table(read_json(folder.metrics)), *folder.read_notes(best.name), ""])
    )
    search.say(f"Model:  {folder.model()}\nConfig: {folder.best_config}\nMLflow: {tracker.how_to_open}")


def _keep_best(folder: SweepFolder, best: Trial) -> None:
    """Copy the trial's config and model to the sweep's folder, with its scores beside the control's."""
    best_run = folder.run(best.name)
    copy_file(best_run.config, folder.best_config)
    copy_folder(best_run.model(), folder.model())

    best_scores = read_json(best_run.metrics)
    control_scores = {}
    for model, scores in read_json(folder.run(_CONTROL).metrics).items():
        name = "baseline" if model in best_scores else model
        control_scores[name] = scores
    write_json(folder.metrics, control_scores | best_scores)
