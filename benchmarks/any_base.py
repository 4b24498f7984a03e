"""Time the batched path beside transformers' `generate` and TRL's SFTTrainer. It needs `trl`.

    python benchmarks/any_base.py

By default the bases are tiny, so their time goes to calls, as a large one's does on a GPU.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

sys.path.append(str(Path(__file__).parents[1]))  # for the tests' tiny bases

import pyarrow as pa
import torch
from datasets import Dataset, List
from datasets import Image as ImageColumn
from peft import LoraConfig
from PIL import Image
from timing import Line, faster
from transformers import AutoModelForImageTextToText, AutoProcessor, PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from raycap.cluster.slots import Slots, take_slot
from raycap.data.record import Record
from raycap.decoding.protocol import encode_captions
from raycap.evaluation.table import as_markdown
from raycap.methods.cross_entropy import cross_entropy
from raycap.models.hub import whole_folder
from raycap.models.precision import dtype_on
from raycap.models.trained import ENCODED_AT_ONCE, chosen_device
from raycap.vlm.captioner import PromptedImages
from raycap.vlm.export import export
from raycap.vlm.model import VlmModel
from raycap.vlm.network import adapted_layers
from raycap.vlm.preflight import with_checked_base
from raycap.vlm.processor import chat_text, processor_of, tokenizer_options
from raycap.vlm.settings import DEFAULT_SEARCH, VlmSettings
from raycap.vlm.spec import VlmSpec, feature_extractor
from tests import tiny, tiny_bases

_SHAPES = ((640, 320), (640, 480), (480, 640), (500, 500))
_CAPTIONS_OF_A_PHOTO = 5
_TEACHING_STEPS = 150
_LEARNING_RATE = 4e-4
_DEVICE = chosen_device("auto")


class Photo(NamedTuple):
    file: Path
    captions: list[str]


def now() -> float:
    """On a CPU this process's own time, which other work on the machine does not add to."""
    if _DEVICE.type == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def timed(work: Callable[[], object]) -> float:
    began = now()
    work()
    return now() - began


def write_photos(folder: Path, count: int) -> list[Photo]:
    photos = []
    for number, scene in enumerate(tiny.scenes(count)[:count]):
        file = folder / f"{number}.jpg"
        scene.open().resize(_SHAPES[number % len(_SHAPES)]).save(file)
        photos.append(Photo(file, list(scene.captions * _CAPTIONS_OF_A_PHOTO)[:_CAPTIONS_OF_A_PHOTO]))
    return photos


def teach(model: VlmModel, photos: list[Photo]) -> None:
    """Random weights write loops with no end, which raycap would search for a second time."""
    captioner, tokenizer = model.captioner, model.captioner.tokenizer
    images = model.encode_images([Image.open(photo.file) for photo in photos])
    features = PromptedImages(images, [model.config.base.prompt] * len(photos))
    ids = encode_captions([tokenizer.split(photo.captions[0]) for photo in photos], tokenizer).to(_DEVICE)
    optimiser = torch.optim.AdamW(captioner.adapter.values(), 1e-2)
    for _ in range(_TEACHING_STEPS):
        cross_entropy(captioner, features, ids[:, None]).backward()
        optimiser.step()
        optimiser.zero_grad()


def captioning(name: str, settings: VlmSettings, photos: list[Photo], folder: Path, repeats: int) -> Line:
    """From the files. `generate` has the export, whose adapter is merged in, and batches as large."""
    spec, files = VlmSpec.of(settings), [photo.file for photo in photos]
    model = VlmModel(spec.config, spec.new_captioner(_DEVICE).eval())
    if name in tiny_bases.FAMILIES:
        teach(model, photos)
    model.save(folder / "model")
    export(folder / "model", folder / "export")
    dtype = dtype_on(_DEVICE.type, settings.precision)
    merged = AutoModelForImageTextToText.from_pretrained(folder / "export", dtype=dtype).to(_DEVICE)
    processor = AutoProcessor.from_pretrained(folder / "export", padding_side="left")
    base = settings.pretrained

    def generate() -> list[str]:
        captions = []
        for start in range(0, len(files), ENCODED_AT_ONCE):
            images = [[Image.open(file).convert("RGB")] for file in files[start : start + ENCODED_AT_ONCE]]
            texts = [chat_text(base, base.prompt)] * len(images)
            inputs = processor(
                text=texts, images=images, padding=True, return_tensors="pt", **tokenizer_options(base)
            )
            ids = merged.generate(**inputs.to(_DEVICE, dtype))
            answers = ids[:, inputs["input_ids"].shape[1] :]
            captions += processor.batch_decode(answers, skip_special_tokens=True)
        return captions

    pairs = zip(model.caption(files), generate(), strict=True)  # which also fills the caches
    equal = sum(our_text == their_text.strip() for our_text, their_text in pairs)
    rounds = [(timed(partial(model.caption, files)), timed(generate)) for _ in range(repeats)]
    ours, theirs = zip(*rounds, strict=True)
    note = f"{settings.search.beam_size} beams; {equal} captions are equal"
    return faster(f"{name}: caption {len(files)} photos", ours, theirs, note)


def raycap_training(settings: VlmSettings, batches: list[list[Photo]], passes: int) -> tuple[float, float]:
    """The time, with the tower's one pass over the photos, and the first batch's loss for a token."""
    spec, extract = VlmSpec.of(settings), feature_extractor(settings).load(_DEVICE)
    captioner, tokenizer = spec.new_captioner(_DEVICE), spec.tokenizer
    adapter = list(captioner.adapter.values())
    optimiser = torch.optim.AdamW(adapter, _LEARNING_RATE)
    losses = []

    began = now()
    stored = [
        pa.concat_tables(extract([Record(photo.file.name, photo.file, "train") for photo in batch]))
        for batch in batches
    ]
    for batch, rows in list(zip(batches, stored, strict=True)) * passes:
        features = PromptedImages(spec.images(rows, _DEVICE), [settings.prompt] * len(batch))
        words = [tokenizer.split(caption) for photo in batch for caption in photo.captions]
        ids = encode_captions(words, tokenizer).unflatten(0, (len(batch), -1)).to(_DEVICE)
        loss = cross_entropy(captioner, features, ids)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(adapter, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item() * len(words) / len(captioner.targets(ids)))
    return now() - began, losses[0]


class _Clock(TrainerCallback):
    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.began = now()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds = now() - self.began


def trl_training(
    settings: VlmSettings, batches: list[list[Photo]], passes: int, folder: Path
) -> tuple[float, float]:
    """The same updates, with the same processor and adapted layers."""
    base, dtype = settings.pretrained, dtype_on(_DEVICE.type, settings.precision)
    examples = [
        {
            "images": [str(photo.file)],
            "prompt": [{"role": "user", "content": base.prompt}],
            "completion": [{"role": "assistant", "content": caption}],
        }
        for batch in batches
        for photo in batch
        for caption in photo.captions
    ]
    model = AutoModelForImageTextToText.from_pretrained(whole_folder(base.name, base.revision), dtype=dtype)
    text_model = next(name for name, module in model.named_modules() if module is model.get_decoder())
    layers = [f"{text_model}.{name}" for name in adapted_layers(base)]
    clock = _Clock()
    trainer = SFTTrainer(
        model,
        SFTConfig(
            str(folder),
            num_train_epochs=passes,
            per_device_train_batch_size=len(batches[0]) * _CAPTIONS_OF_A_PHOTO,
            train_sampling_strategy="sequential",
            learning_rate=_LEARNING_RATE,
            bf16=dtype == torch.bfloat16,
            max_length=None,
            gradient_checkpointing=False,
            use_cpu=_DEVICE.type == "cpu",
            report_to=[],
            save_strategy="no",
            logging_first_step=True,
            disable_tqdm=True,
        ),
        train_dataset=Dataset.from_list(examples).cast_column("images", List(ImageColumn())),
        processing_class=processor_of(base),
        peft_config=LoraConfig(r=base.lora.rank, lora_alpha=base.lora.alpha, target_modules=layers),
        callbacks=[clock],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return clock.seconds, trainer.state.log_history[0]["loss"]


def training(
    name: str, settings: VlmSettings, photos: list[Photo], folder: Path, options: argparse.Namespace
) -> Line:
    batches = [photos[start : start + options.batch] for start in range(0, len(photos), options.batch)]
    ours, theirs = [], []
    for _ in range(options.repeats):
        our_seconds, our_loss = raycap_training(settings, batches, options.passes)
        their_seconds, their_loss = trl_training(settings, batches, options.passes, folder / "trl")
        ours.append(our_seconds)
        theirs.append(their_seconds)
    work = (
        f"{name}: {len(batches) * options.passes} updates of {options.batch * _CAPTIONS_OF_A_PHOTO} captions"
    )
    # TRL also learns what the template writes after a caption's end, so its loss may be higher.
    return faster(work, ours, theirs, f"first losses {our_loss:.2f} and {their_loss:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--bases", nargs="+", default=["qwen3_vl", "gemma3"], help="Tiny families, hub names or folders."
    )
    parser.add_argument("--picture-size", type=int, help="As in `raycap train`.")
    parser.add_argument("--only", nargs="+", choices=("folder", "tune"), default=["folder", "tune"])
    parser.add_argument("--photos", type=int, default=32, help="[32]")
    parser.add_argument("--batch", type=int, default=4, help="The photos of an update. [4]")
    parser.add_argument("--passes", type=int, default=2, help="Of the training over the photos. [2]")
    parser.add_argument("--repeats", type=int, default=3, help="Of each timing. [3]")
    options = parser.parse_args()
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    take_slot(Slots(1, threads, 0, threads))  # as raycap's commands do, for the peers too

    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        photos = write_photos(Path(scratch), options.photos)
        for number, name in enumerate(options.bases):
            folder = Path(scratch, str(number))
            base = tiny_bases.write_base(folder / "base", name) if name in tiny_bases.FAMILIES else name
            settings = VlmSettings(base=base, picture_size=options.picture_size, search=DEFAULT_SEARCH)
            settings = with_checked_base(settings)
            if "folder" in options.only:
                lines.append(captioning(name, settings, photos, folder, options.repeats))
            if "tune" in options.only:
                lines.append(training(name, settings, photos, folder, options))

    on_cpu = _DEVICE.type == "cpu"
    hardware = f"CPU time with {threads} threads" if on_cpu else torch.cuda.get_device_name()
    print(f"\n{hardware}, {dtype_on(_DEVICE.type, 'auto')}, PyTorch {torch.__version__}\n")
    print(as_markdown([Line("Work", "raycap", "Peer", "Ratio (range)", "Note"), *lines]))


if __name__ == "__main__":
    main()
