"""Captioning with the fine-tuned model, beside llama.cpp and transformers' constrained search."""

import csv
import json
import os
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from peer_jobs import Bench
from PIL import Image
from safetensors.torch import save_file
from starting import RAYCAP
from timing import Line, agree, duration, faster, in_turns, ratio, seconds

import raycap
from raycap.decoding.caption_constraints import Constraints
from raycap.decoding.text_automaton import text_automaton
from raycap.models.hub import whole_folder
from raycap.text.english import FUNCTION_WORDS
from raycap.text.tokenizer import tokenize
from raycap.vlm.export import export
from raycap.vlm.gguf import export_gguf
from raycap.vlm.model import VlmModel

_BATCH = 16
_PHRASES = ("tennis court", "shiba inu")


class Tuned(NamedTuple):
    model: VlmModel
    files: list[Path]


@cache
def _tuned(kept: Path, photos: Path, device: torch.device) -> Tuned:
    if not (exported := kept / "exported").exists():
        export(kept / "run", exported)
    ours, files = raycap.load(kept / "run", device=device.type), sorted(photos.glob("*.jpg"))[:_BATCH]
    ours.caption(files[0])  # what a process does once
    return Tuned(ours, files)


def tuned_of(bench: Bench) -> Tuned:
    assert bench.tuned
    return _tuned(bench.kept, bench.unseen, bench.device)


def llama_cpp(bench: Bench) -> Iterator[Line]:
    """Its command takes one photo, so its time includes the loading of the model."""
    tuned, gguf = tuned_of(bench), bench.kept / "gguf"
    if not gguf.exists():
        export_gguf(bench.kept / "run", gguf)
    command = [
        bench.options.llama_cli,
        "-m",
        gguf / "model.gguf",
        "--mmproj",
        gguf / "mmproj.gguf",
        "--jinja",
    ]
    command += [
        "--temp",
        0,
        "-t",
        torch.get_num_threads(),
        "--no-warmup",
        "-p",
        tuned.model.config.base.prompt,
    ]

    def theirs() -> None:
        for file in files:
            subprocess.run(list(map(str, [*command, "--image", file])), check=True, capture_output=True)

    files = tuned.files[:4]
    times = in_turns([partial(tuned.model.caption, files), theirs], bench.options.repeats)
    yield faster(f"{len(files)} photos, against llama.cpp's greedy captions", *times)


def required_phrases(bench: Bench) -> Iterator[Line]:
    tuned, file = tuned_of(bench), bench.scratch / "prompts.safetensors"
    model, base = tuned.model, tuned.model.config.base
    photos = model.encode([Image.open(photo).convert("RGB") for photo in tuned.files[:8]])

    blank = model.captioner.frozen.blank_input
    prompts = blank.embeddings.repeat(len(photos), 1, 1)  # (photos, tokens, width)
    prompts[:, blank.is_image_token] = torch.stack([photo.features for photo in photos]).to(prompts)
    save_file({"prompts": prompts}, file)
    base_folder = whole_folder(base.name, base.revision)
    command = [sys.executable, Path(__file__).with_name("forced_words.py"), base_folder]
    command += [bench.kept / "exported", file, str(bench.options.repeats), *_PHRASES]
    environment = os.environ | {"PYTHONPATH": str(bench.options.old_transformers)}
    theirs = json.loads(subprocess.check_output(command, env=environment))

    constraints, captions = Constraints.parse(must=_PHRASES), []

    def ours() -> None:
        named = [(str(number), photo) for number, photo in enumerate(photos)]
        generation = model.generation_config(constraints, beam_size=5)
        captions[:] = [caption.text for caption in model.caption_each(named, generation)]

    times = [seconds(ours) for _ in range(bench.options.repeats)]
    automaton = text_automaton(constraints)
    whole = [
        sum(automaton.read(text).is_accepted and text.endswith(".") for text in texts)
        for texts in (captions, theirs["captions"])
    ]
    print(*captions, *theirs["captions"], sep="\n", file=sys.stderr)
    note = f"{whole[0]} of {len(photos)} hold both and end with a full stop, against {whole[1]}"
    yield faster("Two required phrases, beam 5, from image tokens", times, theirs["seconds"], note)


def tags_and_names(bench: Bench) -> Iterator[Line]:
    """The tags are the three commonest content words of a photo's references."""
    tuned, samples, words = tuned_of(bench), bench.options.samples, defaultdict(Counter)
    with (bench.unseen / "captions.csv").open() as table:
        for row in csv.DictReader(table):
            words[row["image"]].update(
                word for word in tokenize(row["caption"]) if word not in FUNCTION_WORDS
            )
    tags = [[word for word, _ in words[file.name].most_common(3)] for file in tuned.files]
    pets = [min(breed.iterdir()) for breed in sorted((samples / "pets-10").iterdir())]
    naming = tuned.model.with_names((samples / "breeds.txt").read_text().splitlines())
    naming.caption(pets[0])
    for work, files, caption in (
        ("Three tags", tuned.files, partial(tuned.model.caption, tags=tags)),
        ("The tagger's name", pets, naming.caption),
    ):
        works = [partial(_show, caption, files), partial(tuned.model.caption, files)]
        ours, plain = in_turns(works, bench.options.repeats)
        cost = f"{ratio(ours, plain)} times the cost"
        yield Line(
            f"{work}, {len(files)} photos, against plain captions", duration(ours), duration(plain), cost
        )


def _show(caption: Callable[[list[Path]], list[str]], files: list[Path]) -> None:
    print(*caption(files), sep="\n", file=sys.stderr)


def two_workers(bench: Bench) -> Iterator[Line]:
    """Whole commands, on 64 photos."""
    assert bench.tuned
    command = [*RAYCAP, "caption", bench.kept / "run", *sorted(bench.unseen.glob("*.jpg"))[:64]]
    outs, times = [bench.scratch / name for name in ("workers.json", "alone.json")], []
    for out, more in zip(outs, (["--workers=2"], []), strict=True):
        times.append([seconds(partial(subprocess.run, [*command, f"--out={out}", *more], check=True))])
    agree(outs[0].read_text() == outs[1].read_text(), "their rows")
    yield faster("64 photos with --workers 2, against one process", *times, "The rows are equal")
