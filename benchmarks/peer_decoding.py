"""Captioning with the fine-tuned model, beside transformers' `generate` on the same weights, merged."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peer_jobs import Bench
from PIL import Image
from safetensors.torch import save_file
from timing import Line, duration, faster, in_turns, matrix_peak, seconds
from transformers import AutoModelForImageTextToText, AutoProcessor

import raycap
from raycap.decoding.constraints import contains
from raycap.models.base import chat_text, fetch_base
from raycap.models.export import export
from raycap.text.tokenizer import tokenize

_BATCH = 8
_PHRASES = ("tennis court", "shiba inu")


class Pair(NamedTuple):
    ours: Any
    theirs: Any
    processor: Any
    files: list[Path]
    features: torch.Tensor

    @property
    def prompts(self) -> torch.Tensor:
        prompt = self.ours.trained.backbone.prompt
        embeddings = prompt.embeddings.repeat(len(self.features), 1, 1)
        embeddings[:, prompt.is_image] = self.features.to(embeddings.dtype)
        return embeddings

    def texts(self, ids: torch.Tensor) -> list[str]:
        return [text.strip() for text in self.processor.batch_decode(ids, skip_special_tokens=True)]

    def search(self, beam_size: int) -> Any:
        return self.ours.trained.config.search.model_copy(update={"beam_size": beam_size})


@cache
def _pair(kept: Path, photos: Path, device: torch.device) -> Pair:
    if not (exported := kept / "exported").exists():
        export(kept / "run", exported)
    ours, files = raycap.load(kept / "run", device=device.type), sorted(photos.glob("*.jpg"))[:_BATCH]
    theirs = AutoModelForImageTextToText.from_pretrained(exported, dtype=ours.trained.backbone.model.dtype)
    features = ours.trained.features([Image.open(file).convert("RGB") for file in files])
    return Pair(ours, theirs.to(device), AutoProcessor.from_pretrained(exported), files, features)


def pair_of(bench: Bench) -> Pair:
    assert bench.tuned
    return _pair(bench.kept, bench.unseen, bench.device)


def side_by_side(work: str, ours: Any, theirs: Any, repeats: int) -> Line:
    captions: list[Sequence[str]] = []
    times = in_turns([lambda: captions.append(ours()), lambda: captions.append(theirs())], repeats)
    equal = sum(one == other for one, other in zip(*captions[:2], strict=True))
    return faster(work, *times, f"{equal} of {_BATCH} captions are equal")


def beam_search(bench: Bench) -> Iterator[Line]:
    pair = pair_of(bench)

    def theirs() -> list[str]:
        mask = pair.prompts.new_ones(pair.prompts.shape[:2], dtype=torch.long)
        return pair.texts(pair.theirs.generate(inputs_embeds=pair.prompts, attention_mask=mask, num_beams=5))

    ours = partial(pair.ours.trained.caption_features, pair.features, pair.search(5))
    yield side_by_side("Beam search of 5 from image tokens", ours, theirs, bench.options.repeats)


def greedy_folder(bench: Bench) -> Iterator[Line]:
    pair = pair_of(bench)

    def theirs() -> list[str]:
        text, photos = chat_text(pair.ours.trained.config.base), map(Image.open, pair.files)
        images = [[photo.convert("RGB")] for photo in photos]
        inputs = pair.processor(text=[text] * _BATCH, images=images, return_tensors="pt")
        ids = pair.theirs.generate(**inputs.to(bench.device, pair.theirs.dtype), num_beams=1)
        return pair.texts(ids[:, inputs["input_ids"].shape[1] :])

    ours = partial(pair.ours.caption, pair.files, beam_size=1)
    yield side_by_side("Greedy captions from files", ours, theirs, bench.options.repeats)


def required_phrases(bench: Bench) -> Iterator[Line]:
    pair, prompts = pair_of(bench), bench.scratch / "prompts.safetensors"
    save_file({"prompts": pair.prompts}, prompts)
    base, script = fetch_base(pair.ours.trained.config.base), Path(__file__).with_name("forced_words.py")
    command = [
        sys.executable,
        script,
        base,
        bench.kept / "exported",
        prompts,
        str(bench.options.repeats),
        *_PHRASES,
    ]
    environment = os.environ | {"PYTHONPATH": str(bench.options.old_transformers)}
    theirs = json.loads(subprocess.check_output(command, env=environment))

    automata = [contains(_PHRASES[0]) & contains(_PHRASES[1])] * _BATCH
    ours = partial(pair.ours.trained.complete_features, pair.features, automata, pair.search(5))
    captions, times = ours(), [seconds(ours) for _ in range(bench.options.repeats)]
    whole = [
        sum(automata[0].accepts(tokenize(text)) for text in own) for own in (captions, theirs["captions"])
    ]
    print(*captions, *theirs["captions"], sep="\n", file=sys.stderr)
    note = f"{whole[0]} of {_BATCH} captions hold both, against {whole[1]}"
    yield faster("Two required phrases, beam 5", times, theirs["seconds"], note)


def image_tower(bench: Bench) -> Iterator[Line]:
    """Its matrix products over all of its time, the resizing of the photos included."""
    pair = pair_of(bench)
    model, photos = pair.ours.trained, [Image.open(file).convert("RGB") for file in pair.files[:2]]
    tower = model.backbone.model.config.vision_config
    tokens, width = (tower.image_size // tower.patch_size) ** 2, tower.hidden_size
    operations = tower.num_hidden_layers * 4 * tokens * width * (2 * width + tower.intermediate_size + tokens)
    times = [
        seconds(partial(model.features, photos)) / len(photos) for _ in range(1 + bench.options.repeats)
    ][1:]
    peak = matrix_peak(bench.device, model.backbone.model.dtype)
    share = operations / sorted(times)[len(times) // 2] / peak
    yield Line(
        "The image tower, one photo",
        duration(times),
        f"{peak / 1e12:.2f} TFLOP/s",
        f"{share:.0%} of that peak",
    )
