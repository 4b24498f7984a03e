"""raycap from Python. Importing it imports neither torch nor Ray."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from raycap.errors import InputError
from raycap.locations import Location
from raycap.models.collector import collector_paused
from raycap.text.labels import Texts

if TYPE_CHECKING:
    from raycap.models.trained import TrainedModel


class Run(NamedTuple):
    """A finished job."""

    folder: Location
    scores: dict[str, dict[str, float]]
    """By model, as in `metrics.json`."""


@collector_paused()
def load(folder: str | Location, device: str = "auto") -> "TrainedModel":
    """The model of a run, or a pretrained one by its name on the hub. `auto` takes a GPU if there is one."""
    from raycap.models.trained import load_model

    return load_model(folder, device)


def score(captions: Mapping[str, str], references: Texts, java: bool = False) -> dict[str, float]:
    """BLEU, ROUGE-L and CIDEr-D under pycocoevalcap's keys; `java` adds METEOR and SPICE where they run."""
    from raycap.metrics.captions import score_captions

    if not captions:
        raise InputError("There is no caption to score; give a caption for each image id.")
    for image_id in captions:
        its_references = references.get(image_id)
        if not its_references or isinstance(its_references, str):
            raise InputError(f"Image {image_id!r} has no list of references; give one for each caption.")

    scores = score_captions(captions, references, java)
    for note in scores.notes:
        warnings.warn(note, stacklevel=2)
    return scores.values


def train(
    job: Literal["train", "turbo", "ps3", "pretrain"],
    out: str | Location | None = None,
    config: str | Location | None = None,
    **settings: Any,
) -> Run:
    """Run or resume a job, as its command does. Settings nest as in a config file: `xe={"steps": 100}`."""
    from raycap.cli.jobs import JOB_NAMES, job_kind
    from raycap.engine.launch import launch
    from raycap.engine.request import Request
    from raycap.settings import flatten

    if job not in JOB_NAMES:
        raise InputError(f"There is no job {job!r}; choose from {', '.join(JOB_NAMES)}.")

    options = {}
    for name, value in flatten(settings).items():
        options[name] = str(value) if isinstance(value, Path) else value
    request = Request(
        options,
        config=str(config) if config else None,
        out=str(out) if out else None,
    )
    run_folder, scores = launch(job_kind(job), request)
    return Run(run_folder.path, scores)
