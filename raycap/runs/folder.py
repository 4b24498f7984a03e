"""The folder that a job leaves."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml
from filelock import FileLock, Timeout

from raycap.data.entries import Entry
from raycap.errors import InputError
from raycap.files import check_format, copy_file, fingerprint, read_yaml, write_json, writing
from raycap.locations import Location, Uri, matching
from raycap.runs.cache import using_cache
from raycap.runs.home import home, lasting_path, local_home, lock

CONFIG_FORMAT = 1
RECORD_FORMAT = 1
MAY_CHANGE = (
    "workers",
    "threads",
    "device",
    "actors",
    "actor_gpus",
    "retries",
    "wait_minutes",
    "checkpoints",
    "no_control",
)
"""Settings that a resumed run need not share with its start."""
_RECORD = "run.json"
_LOCK = ".raycap.lock"


class RunRecord(NamedTuple):
    mlflow_run_id: str | None = None
    finished: bool = False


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

    def mentions(self, stage: str) -> Location:
        return self.path / "mentions" / f"{stage}.json"

    def picture(self, stage: str, step: int) -> Location:
        return self.path / "pictures" / f"{stage}-{step:06d}.png"

    def began_without(self, switch: str) -> bool:
        """Whether it holds a run that has the switch off, or is from a release that lacked it."""
        return self.config.is_file() and not read_yaml(self.config).get(switch)

    def check_free_for(self, settings: dict[str, Any]) -> None:
        """Refuse a folder that holds anything but a run with these very settings."""
        if not self.config.is_file():
            check_unused(self.path)
        elif change := self._changed(settings):
            raise InputError(f"{self.path}: holds a run with other settings ({change}); give another --out.")

    def claim(self, settings: dict[str, Any]) -> None:
        self.check_free_for(settings)
        config = {"format": CONFIG_FORMAT, **settings}
        with writing(self.config) as scratch:
            scratch.write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), encoding="utf-8")

    @contextmanager
    def held(self, settings: dict[str, Any]) -> Iterator[None]:
        """Claim the folder, and keep other jobs out of it."""
        if not self.config.is_file():
            check_unused(self.path)  # before the lock's file is put into somebody's folder
        try:
            holding = self._lock().acquire(timeout=1)
        except Timeout:
            raise InputError(
                f"{self.path}: another job is using it; wait for it, or give another --out."
            ) from None
        with holding:
            self.claim(settings)
            try:
                with using_cache():
                    yield
            finally:
                if isinstance(self.path, Uri) and self.log.exists():
                    copy_file(self.log, self.path / self.log.name)

    def read_record(self) -> RunRecord:
        if not (path := self.path / _RECORD).exists():
            return RunRecord()
        entry = Entry.read(path)
        check_format(path, int(entry.number("format")), RECORD_FORMAT)
        return RunRecord(entry.text("mlflow_run_id"), entry.value.get("finished") is True)

    def unfinished_mlflow_run(self) -> str | None:
        """A finished run that is run again gets a new one, since its data may have changed."""
        record = self.read_record()
        return None if record.finished else record.mlflow_run_id

    def write_record(self, record: RunRecord) -> None:
        write_json(self.path / _RECORD, {"format": RECORD_FORMAT, **record._asdict()})

    def keep_checkpoint(self, stage: str, cached: Location) -> None:
        """The run keeps its own link or copy, so that the cache can be deleted."""
        copy_file(cached, self.path / "checkpoints" / f"{stage}.safetensors")

    def _lock(self) -> FileLock:
        """Inside the folder, so that it holds against every home and machine that can see the folder."""
        if isinstance(self.path, Uri):
            return lock(self.path)
        self.path.mkdir(parents=True, exist_ok=True)
        return FileLock(self.path / _LOCK)

    def _changed(self, settings: dict[str, Any]) -> str | None:
        old, new = flatten(read_yaml(self.config)), flatten({"format": CONFIG_FORMAT, **settings})
        # A setting that the file lacks came with a later release.
        for name in old:
            if old[name] != new.get(name) and name.partition(".")[0] not in MAY_CHANGE:
                return f"{name} is {old[name]}, not {new.get(name)}"
        return None

    def _waits_for(self, settings: dict[str, Any]) -> bool:
        """Whether this is a stopped run with these settings."""
        try:
            record = self.read_record()
            if record.finished or not record.mlflow_run_id or self._changed(settings):
                return False
            with self._lock().acquire(blocking=False):
                return True
        except (InputError, Timeout):
            return False


def check_unused(path: Location) -> None:
    """A job that was killed before its first file was whole leaves a folder that is still unused."""
    if path.exists() and (not path.is_dir() or not all(_is_leftover(file.name) for file in path.iterdir())):
        raise InputError(f"{path}: is there already and is not an empty folder; give another --out.")


def _is_leftover(name: str) -> bool:
    """The lock, or the scratch file of a write."""
    return name == _LOCK or bool(re.fullmatch(r".+\.[0-9a-f]{8}\.partial|\..+\.partial", name))


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under their dotted names."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat
