"""Time a trained model beside transformers on the same weights. docs/performance.md describes each line.

python benchmarks/captioning.py RUN PHOTOS

PHOTOS is a folder with a captions.csv, as samples.py writes it. Times are the CPU time of one thread.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from starting import RAYCAP
from timing import Line, Stopwatch, cpu_seconds, duration, faster, ratio
from transformers import AutoModelForImageTextToText, AutoProcessor

import raycap
from raycap.cluster.slots import Slots, take_slot
from raycap.evaluation.table import as_markdown
from raycap.metrics.bootstrap import Tally, mean_of_ratios, paired_interval
from raycap.metrics.captions import score_subsets
from raycap.models.generation import open_photo
from raycap.models.hub import whole_folder
from raycap.models.precision import dtype_on
from raycap.models.trained import ENCODED_AT_ONCE
from raycap.vlm.config import VlmConfig
from raycap.vlm.export import export
from raycap.vlm.model import VlmModel
from raycap.vlm.processor import chat_text
from raycap.vlm.settings import DEFAULT_BASE, DEFAULT_PROMPT

_BEAMS = 3
_BATCHES = 3
_DISTINCT_PHOTOS = 8
_DTYPE = dtype_on("cpu", "auto")
"""The faster one on this processor."""


@dataclass
class Bench:
    options: argparse.Namespace
    scratch: Path

    @cached_property
    def references(self) -> dict[Path, list[str]]:
        captions = defaultdict(list)
        with (self.options.photos / "captions.csv").open() as table:
            for row in csv.DictReader(table):
                captions[self.options.photos / row["image"]].append(row["caption"])
        return dict(captions)

    def files(self, round_number: int) -> list[Path]:
        """Each round has other photos, counted from the end since the first ones chose the settings."""
        count = self.options.count
        return list(self.references)[::-1][round_number * count : (round_number + 1) * count]

    @cached_property
    def exported(self) -> Path:
        export(self.options.run, self.scratch / "exported")
        return self.scratch / "exported"

    def cider(self, captions: dict[Path, str]) -> Tally:
        names = [{file.name} for file in captions]
        texts = {file.name: text for file, text in captions.items()}
        of_each, _ = score_subsets(texts, {file.name: self.references[file] for file in captions}, names)
        values = np.array([[scores["CIDEr"]] for scores in of_each])
        return mean_of_ratios(values, np.ones_like(values))


def folder(bench: Bench) -> Iterator[Line]:
    """Decoding is all that follows the image encoders: the prompts' pass through the text model too."""
    ours = raycap.load(bench.options.run, "cpu")
    theirs: Any = AutoModelForImageTextToText.from_pretrained(bench.exported, dtype=_DTYPE)
    processor = AutoProcessor.from_pretrained(bench.exported)
    prompt = chat_text(ours.config.base, ours.config.base.prompt)
    our_decoding, their_generate, their_tower = Stopwatch(), Stopwatch(), Stopwatch()
    theirs.model.get_image_features = their_tower.around(theirs.model.get_image_features)

    def generate(files: list[Path]) -> list[str]:
        texts = []
        batch_size = bench.options.peer_batch
        for start in range(0, len(files), batch_size):
            images = [[Image.open(file).convert("RGB")] for file in files[start : start + batch_size]]
            inputs = processor(text=[prompt] * len(images), images=images, return_tensors="pt").to(_DTYPE)
            # An export's rule against loops would only slow it down here.
            ids = their_generate.around(theirs.generate)(**inputs, num_beams=_BEAMS, no_repeat_ngram_size=0)
            texts += processor.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return [text.strip() for text in texts]

    sides = {"ours": ours.caption, "theirs": generate}
    for caption in sides.values():
        caption(bench.files(0)[:1])  # what a process does once

    captions, whole, decoding = defaultdict(dict), defaultdict(list), defaultdict(list)
    for round_number in range(bench.options.repeats):
        files = bench.files(round_number)
        our_decoding.seconds = their_generate.seconds = their_tower.seconds = 0
        for side, caption in sides.items():
            watch = Stopwatch()
            with patch.object(VlmModel, "generate", our_decoding.around(VlmModel.generate)):
                captions[side] |= zip(files, watch.around(caption)(files), strict=True)
            whole[side].append(watch.seconds)
        decoding["ours"].append(our_decoding.seconds)
        decoding["theirs"].append(their_generate.seconds - their_tower.seconds)

    for file, text in captions["ours"].items():
        print(file.name, text, captions["theirs"][file], sep="\t", file=sys.stderr)
    equal = sum(text == captions["theirs"][file] for file, text in captions["ours"].items())
    our_cider, their_cider = bench.cider(captions["ours"]), bench.cider(captions["theirs"])
    low, high = paired_interval([our_cider], [their_cider], resamples=2000)
    note = (
        f"CIDEr {our_cider.value:.3f} against {their_cider.value:.3f} ({low:+.3f} to {high:+.3f}), "
        f"and {equal} of {len(captions['ours'])} captions are equal"
    )
    yield faster(f"{bench.options.count} photos from their files", *whole.values(), note)
    yield faster("Their decoding alone", *decoding.values())


def one_photo(bench: Bench) -> Iterator[Line]:
    """Whole commands. The script is timed with 3 beams, as raycap has, and with one."""
    script = [sys.executable, Path(__file__).with_name("plain_script.py")]
    dtype = str(_DTYPE).removeprefix("torch.")
    run = partial(subprocess.run, check=True, capture_output=True, env=os.environ | {"OMP_NUM_THREADS": "1"})

    for work, our_model, their_model in (
        ("One photo with the base as it is", DEFAULT_BASE, whole_folder(DEFAULT_BASE)),
        ("One photo with the trained model", bench.options.run, bench.exported),
    ):
        rounds = []
        for photo in bench.files(0)[: bench.options.repeats]:
            commands = [[*RAYCAP, "caption", our_model, photo, "--device=cpu"]]
            commands += [[*script, their_model, photo, str(beams), dtype] for beams in (_BEAMS, 1)]
            rounds.append([cpu_seconds(partial(run, command)) for command in commands])
        ours, theirs, greedy = zip(*rounds, strict=True)
        note = f"{ratio(ours, greedy)} of its time with one beam"
        yield Line(work, duration(ours), duration(theirs), f"{ratio(ours, theirs)} of its time", note)


def long_captions(bench: Bench) -> Iterator[Line]:
    """The base as it is, from image tokens. One photo of each batch is asked for a paragraph."""
    model = raycap.load(DEFAULT_BASE, "cpu")
    encoded = model.encode([open_photo(file) for file in bench.files(0)[:_DISTINCT_PHOTOS]])
    photos = []
    for number, photo in zip(range(_BATCHES * ENCODED_AT_ONCE), cycle(encoded)):
        batch, place = divmod(number, ENCODED_AT_ONCE)
        prompt = "Describe the image in great detail." if place == batch else DEFAULT_PROMPT
        photos.append((str(number), photo._replace(facts=(prompt,))))

    def first_and_all(may_postpone: bool) -> tuple[float, float]:
        captions = model.caption_each(photos, model.generation_config()._replace(may_postpone=may_postpone))
        first = cpu_seconds(partial(next, captions))
        return first, first + cpu_seconds(partial(list, captions))

    with patch.object(VlmConfig, "prompt", lambda config, facts, prediction: facts[0]):
        rounds = [(*first_and_all(True), *first_and_all(False)) for _ in range(bench.options.repeats)]
    our_first, our_all, first_in_order, all_in_order = zip(*rounds, strict=True)
    note = "Against raycap, when each batch waits for its long caption"
    yield faster("The short captions of the first batch", our_first, first_in_order, note)
    yield faster(f"All {len(photos)} captions, {_BATCHES} of them long", our_all, all_in_order, note)


BENCHMARKS = {"folder": folder, "one": one_photo, "long": long_captions}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path, help="A run on the default base, with no names and no facts.")
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--count", type=int, default=32, help="Photos in each round. [32]")
    parser.add_argument("--peer-batch", type=int, default=16, help="Photos in a call of `generate`. [16]")
    parser.add_argument("--repeats", type=int, default=3, help="Rounds. [3]")
    options = parser.parse_args()

    take_slot(Slots(count=1, cpus=1, gpus=0, threads=1))  # its tuning of the allocator helps the peer too
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options, Path(scratch))
        for name in options.only:
            for line in BENCHMARKS[name](bench):
                print("; ".join(filter(None, line)), flush=True)
                lines.append(line)
    print(f"\n{_DTYPE}, PyTorch {torch.__version__}\n")
    print(as_markdown([Line("Work", "raycap", "Compared with", "Ratio (range)", "Note"), *lines]))


if __name__ == "__main__":
    main()
