"""The folder that a job leaves."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml
from filelock import FileLock, Timeout

from raycap.data.readers.entries import Entry
from raycap.data.results import read_results
from raycap.errors import InputError
from raycap.files import (
    check_format,
    copy_file,
    copy_folder,
    fingerprint,
    read_yaml,
    write_json,
    write_text,
    writing,
)
from raycap.home import home, lasting_path, local_home, lock
from raycap.locations import Location, Uri, matching, remove
from raycap.models import upgrade
from raycap.runs.cache import using_cache
from raycap.settings import flatten

CONFIG_FORMAT = 2
RECORD_FORMAT = 1
_OF_THE_CLUSTER = ("workers", "threads", "device", "actors", "actor_gpus", "retries", "wait_minutes")
MAY_CHANGE = (*_OF_THE_CLUSTER, "checkpoints", "no_control")
"""Settings that a resumed run need not share with its start."""
SIZED = "sized_by_the_data"
"""In a config file, it lists the settings that nobody gave. They change with the data."""
_RESULT = re.compile(
    r"model(-.*)?|captions|mentions|evaluations|report\.html|look-up\..*"
    r"|(metrics|split|keys|skipped|annotations)\.json"
)
LOOK_UP = "look_up"
"""The retrieval baseline's name among the models."""
ZERO_SHOT = "zero_shot"
"""The name of a pretrained base as it was published."""
LABELLED = "-labelled"
"""Ends the name of a file with the captions of photos that have labels alone."""
TUNING = "-tuning"
"""Ends the name of a file with the captions of photos that choose a model, and are not scored."""
_RECORD = "run.json"
_LOCK = ".raycap.lock"


class RunRecord(NamedTuple):
    mlflow_run_id: str | None = None
    finished: bool = False
    results: str | None = None
    """Stands for the data and the stages that the run's models and scores come from."""


class StoredSettings(NamedTuple):
    values: dict[str, Any]
    """By dotted name."""
    sized: list[str] | None
    """Those that the data decided, if the file says."""


@dataclass(frozen=True)
class RunFolder:
    path: Location

    @classmethod
    def choose(cls, out: str | None, job: str, settings: dict[str, Any] | None = None) -> Self:
        """`out`; or else the last stopped run with these settings; or else a new folder."""
        if settings and not out:
            for path in reversed(matching(home() / "runs", f"{job}-*")):
                if cls(path)._waits_for(settings):
                    return cls(path)
        name = f"{job}-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
        return cls(lasting_path(out) if out else home() / "runs" / name)

    @property
    def config(self) -> Location:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Location:
        return self.path / "metrics.json"

    @property
    def report(self) -> Location:
        return self.path / "report.html"

    @property
    def look_up(self) -> Location:
        return self.path / "look-up.safetensors"

    @property
    def log(self) -> Path:
        """On this machine. A run behind a URI gets a copy when the job ends."""
        if isinstance(self.path, Path):
            return self.path / "ray.log"
        return local_home() / "logs" / fingerprint(str(self.path)) / "ray.log"

    def model(self, stage: str | None = None) -> Location:
        """The job's result, or the model of a stage that it is compared with."""
        return self.path / (f"model-{stage}" if stage else "model")

    def captions(self, stage: str) -> Location:
        return self.path / "captions" / f"{stage}.json"

    def read_captions(self, stage: str) -> dict[str, str]:
        """A model's captions of the scored validation photos."""
        captions: dict[str, str] = {}
        for file in (self.captions(stage), self.captions(stage + LABELLED)):
            if file.exists():
                captions |= read_results(file)
        return captions

    def completions(self, stage: str) -> Location:
        folder = self.path / "completions"
        return folder if stage == "ps3" else folder / stage

    def mentions(self, stage: str) -> Location:
        return self.path / "mentions" / f"{stage}.json"

    def picture(self, stage: str, step: int) -> Location:
        return self.path / "pictures" / f"{stage}-{step:06d}.png"

    def check_free_for(self, settings: dict[str, Any]) -> None:
        """Refuse a folder that holds anything but a run with these very settings."""
        if not self.config.is_file():
            check_unused(self.path)
            return
        change = self.changed(settings)
        if change:
            raise InputError(f"{self.path}: holds a run with other settings ({change}); give another --out.")

    def write_config(self, settings: dict[str, Any]) -> None:
        values = {"format": CONFIG_FORMAT, **settings}
        write_text(self.config, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))

    def put_results_away(self) -> Location | None:
        """Move the models, with all that describes them, to a folder of their own. Returns that folder."""
        results = [path for path in matching(self.path, "*") if _RESULT.fullmatch(path.name)]
        if not any(path.name.startswith("model") for path in results):
            return None
        numbered_folders = (self.path / "earlier" / str(number) for number in count(1))
        folder = next(folder for folder in numbered_folders if not folder.exists())
        with writing(folder) as scratch:
            for path in (self.config, *results):
                copy = copy_folder if path.is_dir() else copy_file
                copy(path, scratch / path.name)
        for path in results:
            remove(path)
        return folder

    @contextmanager
    def held(self, settings: dict[str, Any]) -> Iterator[None]:
        """Claim the folder, and keep other jobs out of it."""
        if not self.config.is_file():
            check_unused(self.path)  # before the lock's file is put into somebody's folder
        try:
            holding = self._lock().acquire(timeout=1)
        except Timeout:
            raise InputError(f"{self.path}: another job is using it; wait, or give another --out.") from None
        with holding:
            self.check_free_for(settings)
            if not self.config.is_file():
                self.write_config(settings)
            try:
                with using_cache():
                    yield
            finally:
                if isinstance(self.path, Uri) and self.log.exists():
                    copy_file(self.log, self.path / self.log.name)

    def read_record(self) -> RunRecord:
        path = self.path / _RECORD
        if not path.exists():
            return RunRecord()
        entry = Entry.read(path)
        check_format(path, int(entry.number("format")), RECORD_FORMAT)
        stored = entry.value
        return RunRecord(stored.get("mlflow_run_id"), stored.get("finished") is True, stored.get("results"))

    def unfinished_mlflow_run(self) -> str | None:
        """A finished run that is run again gets a new one, since its data may have changed."""
        record = self.read_record()
        return None if record.finished else record.mlflow_run_id

    def record(self, **changes: Any) -> None:
        write_json(self.path / _RECORD, {"format": RECORD_FORMAT, **self.read_record()._asdict(), **changes})

    def keep_checkpoint(self, stage: str, cached: Location) -> None:
        """The run keeps its own link or copy, so that the cache can be deleted."""
        copy_file(cached, self.path / "checkpoints" / f"{stage}.safetensors")

    def _lock(self) -> FileLock:
        """Inside the folder, so that it holds against every home and machine that can see the folder."""
        if isinstance(self.path, Uri):
            return lock(self.path)
        self.path.mkdir(parents=True, exist_ok=True)
        return FileLock(self.path / _LOCK)

    def changed(self, settings: dict[str, Any]) -> str | None:
        """The first setting that the user changed. One that either side lacks is another release's."""
        old, was_sized = read_settings(self.config)
        new = flatten(settings)
        follow_the_data = set(settings.get(SIZED, ())).intersection(old if was_sized is None else was_sized)
        for name, old_value in old.items():
            is_in_both = name in new or name.startswith("sweep.")
            may_change = name in follow_the_data or name.partition(".")[0] in MAY_CHANGE
            if is_in_both and not may_change and old_value != new.get(name):
                return f"{name} is {old_value}, not {new.get(name)}"
        return None

    def _waits_for(self, settings: dict[str, Any]) -> bool:
        """Whether this is a stopped run with these settings."""
        try:
            record = self.read_record()
            if record.finished or not record.mlflow_run_id or self.changed(settings):
                return False
            with self._lock().acquire(blocking=False):
                return True
        except (InputError, Timeout):
            return False


def read_settings(path: Location) -> StoredSettings:
    """From a run's config file or a user's."""
    values = {}
    for name, value in flatten(read_yaml(path)).items():
        values[upgrade.setting_name(name.replace("-", "_"))] = value
    check_format(path, values.pop("format", CONFIG_FORMAT), CONFIG_FORMAT)
    sized = values.pop(SIZED, None)
    return StoredSettings(values, sized and list(map(upgrade.setting_name, sized)))


def check_unused(path: Location) -> None:
    """A job that was killed before its first file was whole leaves a folder that is still unused."""
    if not path.exists():
        return
    if not path.is_dir() or not all(_is_leftover(file.name) for file in path.iterdir()):
        raise InputError(f"{path}: is there already and is not an empty folder; give another --out.")


def _is_leftover(name: str) -> bool:
    """The lock, or the scratch file of a write."""
    return name == _LOCK or bool(re.fullmatch(r".+\.[0-9a-f]{8}\.partial|\..+\.partial", name))
