"""raycap from Python. Importing it imports neither torch nor Ray."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from raycap.errors import InputError
from raycap.locations import Location

if TYPE_CHECKING:
    from raycap.inference import Model


class Run(NamedTuple):
    folder: Location
    scores: dict[str, dict[str, float]]
    """By model, as in `metrics.json`."""


def load(folder: str | Location, device: str = "auto") -> "Model":
    """The model of a run, or a pretrained one by its name on the hub. `auto` takes a GPU if there is one."""
    from raycap.inference import Model, chosen_device, load_model

    return Model(load_model(folder, chosen_device(device)))


def score(
    captions: Mapping[str, str], references: Mapping[str, Sequence[str]], java: bool = False
) -> dict[str, float]:
    """BLEU, ROUGE-L and CIDEr-D under pycocoevalcap's keys; `java` adds METEOR and SPICE where they run."""
    import warnings

    from raycap.metrics.captions import score_captions

    if not captions:
        raise InputError("There is no caption to score; give a caption for each image id.")
    for image_id in captions:
        if not references.get(image_id) or isinstance(references[image_id], str):
            raise InputError(f"Image {image_id!r} has no list of references; give one for each caption.")
    values, notes = score_captions(captions, references, java)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return values


def train(
    job: Literal["train", "turbo", "ps3", "pretrain"],
    out: str | Location | None = None,
    config: str | Location | None = None,
    **settings: Any,
) -> Run:
    """Run or resume a job, as its command does. Settings nest as in a config file: `xe={"steps": 100}`."""
    from raycap.recipes.launch import JOBS, launch
    from raycap.recipes.request import Request
    from raycap.runs.folder import flatten

    if job not in JOBS:
        raise InputError(f"There is no job {job!r}; choose from {', '.join(JOBS)}.")
    options = {
        name: str(value) if isinstance(value, Path) else value for name, value in flatten(settings).items()
    }
    run, scores = launch(job, Request(options, str(config) if config else None, str(out) if out else None))
    return Run(run.path, scores)
