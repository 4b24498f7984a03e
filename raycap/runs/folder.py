"""The folder that a job leaves."""

import os
import shutil
import uuid
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from raycap.errors import InputError
from raycap.files import read_yaml, writing
from raycap.runs.home import home, lasting_path

CONFIG_FORMAT = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def choose(cls, out: str | None, job: str) -> "RunFolder":
        name = f"{job}-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
        return cls(lasting_path(out) if out else home() / "runs" / name)

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.json"

    @property
    def log(self) -> Path:
        return self.path / "ray.log"

    def model(self, stage: str | None = None) -> Path:
        """The job's result, or the model of a stage that it is compared with."""
        return self.path / (f"model-{stage}" if stage else "model")

    def captions(self, stage: str) -> Path:
        return self.path / "captions" / f"{stage}.json"

    def mentions(self, stage: str) -> Path:
        return self.path / "mentions" / f"{stage}.json"

    def picture(self, stage: str, step: int) -> Path:
        return self.path / "pictures" / f"{stage}-{step:06d}.png"

    def claim(self, settings: dict[str, Any]) -> None:
        """Make the folder, unless it holds anything but a run with these very settings."""
        config = {"format": CONFIG_FORMAT, **settings}
        if self.config.is_file():
            old, new = flatten(read_yaml(self.config)), flatten(config)
            # A setting that the file lacks came with a later release.
            if changed := [name for name in old if old[name] != new.get(name)]:
                raise InputError(
                    f"{self.path}: holds a run with other settings ({changed[0]} is {old[changed[0]]}, "
                    f"not {new.get(changed[0])}); give another --out."
                )
        else:
            check_unused(self.path)
        with writing(self.config) as scratch:
            scratch.write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), encoding="utf-8")

    def keep_checkpoint(self, stage: str, cached: Path) -> None:
        """The run keeps its own link or copy, so that the cache can be deleted."""
        kept = self.path / "checkpoints" / f"{stage}.safetensors"
        with writing(kept) as scratch:
            try:
                os.link(cached, scratch)
            except OSError:
                shutil.copyfile(cached, scratch)

    def keep_completions(self, cached: Path) -> None:
        if cached.exists():
            with writing(self.path / "completions") as scratch:
                shutil.copytree(cached, scratch)


def check_unused(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path}: is there already and is not an empty folder; give another --out.")


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under their dotted names."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat
