"""How soon a command answers."""

import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from subject import SIZES, Subject
from timing import Line, duration, in_turns, ratio
from watched import Spent, Watched, on_both_clocks

from raycap.data.scenes import draw_scenes
from raycap.engine.request import option_name

RAYCAP = [sys.executable, "-m", "raycap"]


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


def trivial_job(folder: Path, device: str) -> Spent:
    """Up to its first batch."""
    mark = folder / f"first-batch-{uuid.uuid4().hex}"
    with Watched([sys.executable, Path(__file__).with_name("trivial.py"), mark, device]) as job:
        while not mark.exists():
            if job.process.poll() is not None:
                raise SystemExit("The trivial job failed.")
            time.sleep(0.05)
        return job.spent()


def commands(subject: Subject) -> Iterator[Line]:
    assert subject.model
    (photo := subject.folder / "photo.png").write_bytes(draw_scenes(1).records[0].image)
    works = [
        partial(_run, sys.executable, "-c", "import torch, timm"),
        partial(_run, *RAYCAP, "--help"),
        partial(
            _run, *RAYCAP, "caption", subject.folder / "subject/model", photo, "--device", subject.device.type
        ),
    ]
    theirs, *ours = in_turns(works, subject.repeats)
    for name, times in zip(("`raycap --help`", "`raycap caption`, one photo"), ours, strict=True):
        yield Line(name, duration(times), duration(theirs), f"{ratio(times, theirs)} of the import's time")


def second_run(subject: Subject) -> Iterator[Line]:
    """The laptop captioner on the cached features, so that its first step takes no time to speak of."""
    assert subject.model
    options = {
        name: value for name, value in SIZES.items() if name.startswith(("preset", "java", "backbone"))
    }
    options |= {
        "data": subject.data,
        "max_images": subject.images,
        "device": subject.device.type,
        "workers": 1,
    }
    options |= {"xe.steps": 1, "scst.steps": 1, "search.beam_size": 1}

    def ours() -> Spent:
        seeded = options | {"seed": uuid.uuid4().int % 2**32}  # or the stage would come from the cache
        command = [*RAYCAP, "pretrain", *(f"{option_name(name)}={value}" for name, value in seeded.items())]
        with Watched(command) as job:
            return job.until("xe ")

    rounds = [(ours(), trivial_job(subject.folder, subject.device.type)) for _ in range(subject.repeats)]
    yield from on_both_clocks("From command to first step", *zip(*rounds, strict=True))
