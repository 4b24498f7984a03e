"""The peer: TRL's SFTTrainer with raycap's default base, prompt, LoRA and updates. It needs `trl`.

    python benchmarks/sft_trainer.py FOLDER_WITH_captions.csv OUT UPDATES

OUT/model is the peer's adapter as a raycap model, so that `raycap evaluate` decodes and scores both alike.
"""

import csv
import re
import sys
from pathlib import Path

import torch
from datasets import Dataset, Image, List
from peft import LoraConfig
from transformers import AutoModelForImageTextToText, TrainerCallback
from trl import SFTConfig, SFTTrainer

from raycap.models.hub import whole_folder
from raycap.models.precision import has_fast_bfloat16
from raycap.vlm.network import checked_base
from raycap.vlm.processor import processor_of
from raycap.vlm.settings import DEFAULT_BASE, Base


def example(folder, row, prompt):
    caption = re.sub(r" +(?=[.,;:!?](?: |$))", "", row["caption"])
    return {
        "images": [str(folder / row["image"])],
        "prompt": [{"role": "user", "content": prompt}],
        "completion": [{"role": "assistant", "content": caption}],
    }


class SayUpdated(TrainerCallback):
    """For peer_jobs.py, which reads its clocks at each line."""

    def on_step_end(self, *arguments, **options):
        print("updated", flush=True)


def train(folder, out, updates, base):
    with (folder / "captions.csv").open() as file:
        examples = [example(folder, row, base.prompt) for row in csv.DictReader(file)]
    halved = has_fast_bfloat16("cuda" if torch.cuda.is_available() else "cpu")
    trainer = SFTTrainer(
        AutoModelForImageTextToText.from_pretrained(
            whole_folder(base.name, base.revision), dtype=torch.bfloat16 if halved else torch.float32
        ),
        SFTConfig(
            str(out),
            max_steps=updates,
            per_device_train_batch_size=5,
            gradient_accumulation_steps=4,
            learning_rate=4e-4,
            lr_scheduler_type="cosine",
            warmup_steps=updates // 20,
            bf16=halved,
            max_length=None,
            gradient_checkpointing=False,
            use_cpu=not torch.cuda.is_available(),
            report_to=[],
            save_strategy="no",
        ),
        train_dataset=Dataset.from_list(examples).cast_column("images", List(Image())),
        processing_class=processor_of(base),
        callbacks=[SayUpdated()],
        peft_config=LoraConfig(
            r=base.lora.rank, lora_alpha=base.lora.alpha, target_modules=r".*text_model.*_proj"
        ),
    )
    trainer.train()
    trainer.save_model(str(out))
    print("saved", flush=True)


def as_raycap_model(out, base):
    from safetensors.torch import load_file

    from raycap.models.trained import load_model

    model = load_model(base.name, "cpu", base.prompt)
    model.captioner.load_state_dict(
        {
            name.partition("text_model.")[2].replace(".weight", ".default.weight"): weight
            for name, weight in load_file(out / "adapter_model.safetensors").items()
        }
    )
    model.save(out / "model")


if __name__ == "__main__":
    base = checked_base(Base(name=DEFAULT_BASE))
    train(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), base)
    as_raycap_model(Path(sys.argv[2]), base)
