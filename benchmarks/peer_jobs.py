"""Whole `raycap train` commands on the default base: beside TRL and a trivial job."""

import argparse
import json
import os
import re
import subprocess
import sys
import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from measure import tree_memory
from starting import RAYCAP, trivial_job
from timing import Line, faster
from watched import Spent, Watched, on_both_clocks

from raycap.models.trained import chosen_device

_A_TENTH = ("--max-images=10", "--xe.steps=10")


class Run(NamedTuple):
    to_model: Spent
    peak_bytes: int
    updates: int


def training(photos: Path, home: Path, out: Path, *options: str) -> Watched:
    threads = len(os.sched_getaffinity(0))  # Ray would count the cores that `taskset` has taken away
    command = [*RAYCAP, "train", f"--data={photos}", f"--out={out}", f"--threads={threads}"]
    return Watched([*command, "--no-control", "--java-metrics=false", *options], {"RAYCAP_HOME": str(home)})


def train(photos: Path, home: Path, out: Path, *options: str) -> Run:
    peaks, finished = [0], threading.Event()
    with training(photos, home, out, *options) as job:

        def watch_memory() -> None:
            while not finished.wait(5):
                peaks.append(tree_memory(job.process))

        threading.Thread(target=watch_memory, daemon=True).start()
        lines = [(job.spent(), line) for line in job.lines()]
        has_failed = job.process.wait()
    finished.set()
    if has_failed:
        raise SystemExit("".join(line for _, line in lines))
    updates = next(int(step[1]) for _, line in lines if (step := re.match(r"final +\d+/(\d+)", line)))
    to_model = next(spent for spent, line in lines if line.startswith("The model is ready"))
    return Run(to_model, max(peaks), updates)


@dataclass
class Bench:
    options: argparse.Namespace
    kept: Path
    scratch: Path

    @property
    def device(self) -> torch.device:
        return chosen_device("auto")

    @property
    def photos(self) -> Path:
        return self.options.samples / "flickr-100"

    @property
    def unseen(self) -> Path:
        return self.options.samples / "flickr-dev-300"

    @cached_property
    def tuned(self) -> Run:
        """The run that all lines share. It starts with an empty cache, and writes `kept`/run."""
        if not (record := self.kept / "tuned.json").exists():
            record.write_text(json.dumps(train(self.photos, self.kept / "home", self.kept / "run")))
        to_model, *others = json.loads(record.read_text())
        return Run(Spent(*to_model), *others)

    @cached_property
    def small(self) -> Run:
        return self.fresh(*_A_TENTH)

    def fresh(self, *options: str) -> Run:
        folder = self.scratch / uuid.uuid4().hex
        return train(self.photos, folder / "home", folder / "run", *options)

    def cider(self, model: Path) -> float:
        out = self.scratch / uuid.uuid4().hex
        subprocess.run(
            [*RAYCAP, "evaluate", model, self.unseen, "--out", out], check=True, capture_output=True
        )
        return next(iter(json.loads((out / "metrics.json").read_text()).values()))["CIDEr"]


def fine_tuning(bench: Bench) -> Iterator[Line]:
    all_updates = bench.tuned.updates
    updates = bench.options.peer_updates or all_updates
    ours, theirs = [], []
    for repeat in range(bench.options.repeats):
        ours.append((bench.fresh() if repeat else bench.tuned).to_model)
        peer = bench.scratch / f"peer-{repeat}"
        theirs.append(_sft_trainer(bench.photos, peer, updates, all_updates))
        print(f"raycap: {ours[-1]}; TRL: {theirs[-1]}", file=sys.stderr, flush=True)

    if updates == all_updates:
        note = f"CIDEr {bench.cider(bench.kept / 'run'):.3f} against {bench.cider(peer):.3f}"
    else:
        note = f"TRL's time is scaled up from {updates} of its {all_updates} updates"
    (our_elapsed, our_cpu), (their_elapsed, their_cpu) = zip(*ours, strict=True), zip(*theirs, strict=True)
    yield faster("Fine-tune, from command to saved model: elapsed time", our_elapsed, their_elapsed, note)
    yield faster("Fine-tune, from command to saved model: CPU time", our_cpu, their_cpu, note)


def _sft_trainer(photos: Path, out: Path, updates: int, all_updates: int) -> Spent:
    """With the time that the updates which it leaves out would take."""
    with Watched([sys.executable, Path(__file__).with_name("sft_trainer.py"), photos, out, updates]) as job:
        after_each = [job.until("updated") for _ in range(updates)]
        saved = job.until("saved")
        job.process.wait()
    if updates == all_updates:
        return saved
    if updates < 2:
        raise SystemExit("Give --peer-updates 2 or more, since the first update is slower than the others.")
    clocks = zip(saved, after_each[0], after_each[-1], strict=True)
    factor = (all_updates - updates) / (updates - 1)
    return Spent(*(whole + factor * (last - first) for whole, first, last in clocks))


def first_step(bench: Bench) -> Iterator[Line]:
    assert bench.tuned  # which cached the image tokens

    def ours() -> Spent:
        seed = uuid.uuid4().int % 2**32  # or the stage would come from the cache
        one_step = ("--xe.steps=1", "--xe.batch-size=1", f"--seed={seed}")
        with training(bench.photos, bench.kept / "home", bench.scratch / f"run-{seed}", *one_step) as job:
            return job.until("final ")

    rounds = [(ours(), trivial_job(bench.scratch, bench.device.type)) for _ in range(bench.options.repeats)]
    yield from on_both_clocks("From command to first step", *zip(*rounds, strict=True))


def ten_times_the_photos(bench: Bench) -> Iterator[Line]:
    large, small = bench.tuned.peak_bytes / 1e9, bench.small.peak_bytes / 1e9
    yield Line(
        "Peak memory, 100 photos against 10",
        f"{large:.2f} GB",
        f"{small:.2f} GB",
        f"{large / small:.2f} times",
    )
