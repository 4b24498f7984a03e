"""A model on a pretrained base as a folder that transformers loads, with no raycap and no peft."""

from pathlib import Path

import torch

from raycap.errors import InputError
from raycap.files import writing
from raycap.locations import Location
from raycap.models.base import LoadedBase, codec_of, processor_of
from raycap.models.folder import WEIGHTS, model_folder, read_description
from raycap.models.weights import read_tensors

_README = """\
# A captioner from raycap

It is {name} (revision {revision}) with a LoRA adapter merged in. That model's licence applies.

```python
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

processor = AutoProcessor.from_pretrained(folder)
model = AutoModelForImageTextToText.from_pretrained(folder)
content = [{{"type": "image"}}, {{"type": "text", "text": {prompt!r}}}]
prompt = processor.apply_chat_template([{{"role": "user", "content": content}}], add_generation_prompt=True)
picture = Image.open(photo).convert("RGB"){resize}
inputs = processor(text=[prompt], images=[[picture]], add_special_tokens={adds_start}, return_tensors="pt")
ids = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
caption = processor.decode(ids, skip_special_tokens=True).strip()
```
"""


def export(run: Location, out: Location) -> None:
    """In float32, since bfloat16 would round much of the adapter away."""
    folder = model_folder(run)
    config = read_description(folder)[0]
    if not (base := config.base):
        raise InputError(f"{run}: is a small captioner, which transformers cannot load; use MLflow.")
    loaded = LoadedBase(base, torch.device("cpu"), "float32")
    adapter = read_tensors(folder / WEIGHTS, "captioner")
    for name in (name for name in adapter if ".lora_A." in name):
        change = adapter[name.replace(".lora_A.", ".lora_B.")] @ adapter[name]
        layer = loaded.decoder.get_submodule(name.partition(".lora_A.")[0])
        layer.weight.add_(change, alpha=base.lora.alpha / base.lora.rank)
    search = config.search
    loaded.model.generation_config.update(
        eos_token_id=codec_of(base).end, max_new_tokens=search.max_words, num_beams=search.beam_size
    )
    loaded.model.generation_config.update(
        do_sample=False, temperature=None, top_p=None, top_k=None, repetition_penalty=None
    )
    if search.beam_size > 1:
        loaded.model.generation_config.update(length_penalty=search.length_penalty)
    resize = f".resize(({loaded.side}, {loaded.side}))" if loaded.side else ""
    with writing(out) as scratch:
        loaded.model.save_pretrained(scratch)
        processor_of(base.name, base.revision).save_pretrained(scratch)
        text = _README.format(**base.model_dump(), resize=resize, adds_start=loaded.adds_start)
        Path(scratch, "README.md").write_text(text, encoding="utf-8")
