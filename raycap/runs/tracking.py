"""The MLflow record of a job. The driver alone writes it, so a SQLite store serves a cluster too."""

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from filelock import FileLock
from PIL import Image

import raycap
from raycap.errors import InputError
from raycap.runs.folder import flatten
from raycap.runs.home import home, source_fingerprint

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # read when MLflow is imported
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")  # so that a wrong address fails in seconds

from mlflow import MlflowClient
from mlflow.entities import Metric, Param


class Tracker:
    def __init__(self, job: str, name: str) -> None:
        given = os.environ.get("MLFLOW_TRACKING_URI")
        self.uri = given or f"sqlite:///{home() / 'mlflow.db'}"
        experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME", f"raycap-{job}")
        home().mkdir(parents=True, exist_ok=True)
        # Without this a database store would keep its artifacts under the working directory.
        artifacts = (
            None if self._is_server or self.uri.startswith("databricks") else str(home() / "mlflow-artifacts")
        )
        try:
            with FileLock(home() / "mlflow.lock"):  # MLflow races when two processes create one store
                self.client = MlflowClient(self.uri)
                known = self.client.get_experiment_by_name(experiment_name)
                experiment = (
                    known.experiment_id
                    if known
                    else self.client.create_experiment(experiment_name, artifacts)
                )
            self.run_id: str = self.client.create_run(
                experiment, run_name=name, tags=_code_version()
            ).info.run_id
        except Exception as error:  # each kind of store raises its own driver's errors
            reason = str(error).partition("\n")[0][:200]
            raise InputError(f"MLflow at {self._shown_uri}: {reason}; check MLFLOW_TRACKING_URI.") from None

    @property
    def _is_server(self) -> bool:
        return urlsplit(self.uri).scheme in ("http", "https")

    @property
    def _shown_uri(self) -> str:
        return re.sub(r"(://[^/:]*):[^/]*@", r"\1:PASSWORD@", self.uri)

    @property
    def how_to_open(self) -> str:
        if self._is_server:
            return self._shown_uri
        program = Path(sys.executable).with_name("mlflow")
        return shlex.join(
            [str(program) if program.exists() else "mlflow", "ui", "--backend-store-uri", self._shown_uri]
        )

    def log_settings(self, settings: dict[str, Any]) -> None:
        params = [Param(name, str(value)) for name, value in flatten(settings).items()]
        self.client.log_batch(self.run_id, params=params)

    def tag(self, name: str, value: object) -> None:
        self.client.set_tag(self.run_id, name, str(value))

    def log_values(self, group: str, values: Mapping[str, float], step: int = 0) -> None:
        now = int(time.time() * 1000)
        metrics = [Metric(f"{group}/{name}", value, now, step) for name, value in values.items()]
        self.client.log_batch(self.run_id, metrics=metrics)

    def log_picture(self, name: str, file: Path, step: int) -> None:
        with Image.open(file) as picture:
            self.client.log_image(self.run_id, picture.copy(), key=name, step=step, synchronous=True)

    def log_rows(self, name: str, rows: Sequence[Mapping[str, str]], step: int) -> None:
        """Add to a table, which the UI shows among the artifacts."""
        columns = {"step": [step] * len(rows)} | {key: [row[key] for row in rows] for key in rows[0]}
        self.client.log_table(self.run_id, columns, f"samples/{name}.json")

    def log_file(self, file: Path, folder: str | None = None) -> None:
        self.client.log_artifact(self.run_id, str(file), folder)


@contextmanager
def tracked(job: str, name: str) -> Iterator[Tracker]:
    """An MLflow run that ends as FINISHED, KILLED or FAILED."""
    tracker = Tracker(job, name)
    try:
        yield tracker
    except BaseException as error:
        stopped = isinstance(error, KeyboardInterrupt | SystemExit)
        with suppress(Exception):  # the first error is the one to report
            tracker.client.set_terminated(tracker.run_id, "KILLED" if stopped else "FAILED")
        raise
    tracker.client.set_terminated(tracker.run_id)


def _code_version() -> dict[str, str]:
    tags = {"raycap.version": raycap.__version__, "raycap.source": source_fingerprint()}
    checkout = Path(raycap.__file__).parents[1]
    if (checkout / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = [
                "git",
                "-C",
                str(checkout),
                "describe",
                "--always",
                "--dirty",
                "--abbrev=40",
                "--exclude=*",
            ]
            commit, _, dirty = subprocess.check_output(command, text=True).strip().partition("-")
            tags |= {"mlflow.source.git.commit": commit, "mlflow.source.git.dirty": str(bool(dirty))}
    return tags
