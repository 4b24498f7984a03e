"""A sweep's folder, and its list of trials."""

from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from raycap.errors import InputError
from raycap.files import check_format, read_json, write_json
from raycap.locations import Location
from raycap.runs.folder import RunFolder

FORMAT = 1


class Trial(BaseModel):
    name: str
    settings: dict[str, Any]
    status: Literal["running", "finished", "stopped", "failed"] = "running"
    early_scores: dict[int, float] = {}
    """After each quarter of the last stage, on the tuning photos."""
    score: float | None = None
    """The final score, or else the last early one."""
    problem: str = ""


class SweepFolder(RunFolder):
    @property
    def config(self) -> Location:
        return self.path / "sweep.yaml"

    @property
    def best_config(self) -> Location:
        """A copy of the best trial's settings."""
        return self.path / "config.yaml"

    @property
    def trial_list(self) -> Location:
        return self.path / "trials.json"

    def run(self, name: str) -> RunFolder:
        return RunFolder(self.path / "trials" / name)

    def notes(self, trial: str) -> Location:
        return self.run(trial).path / "notes.json"

    def read_notes(self, trial: str) -> list[str]:
        """Which photos the trial's scores are from. A trial of an earlier release has no such file."""
        if not self.notes(trial).exists():
            return ["The scored photos also chose the best trial, so the scores flatter it."]
        return list(read_json(self.notes(trial)))

    def read_trials(self) -> list[Trial]:
        path = self.trial_list
        if not path.exists():
            return []
        try:
            document = read_json(path)
            check_format(path, document["format"], FORMAT)
            return [Trial.model_validate(entry) for entry in document["trials"]]
        except (KeyError, TypeError, ValidationError):
            raise InputError(f"{path}: is not a list of trials; restore it, or give another --out.") from None

    def write_trials(self, trials: list[Trial]) -> None:
        entries = [trial.model_dump() for trial in trials]
        write_json(self.trial_list, {"format": FORMAT, "trials": entries})
