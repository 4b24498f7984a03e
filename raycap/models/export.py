"""A model on a pretrained base as a folder that transformers loads, with no raycap and no peft."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoImageProcessor

from raycap.decoding.once import RUN
from raycap.errors import InputError
from raycap.files import write_json, writing
from raycap.locations import Location
from raycap.models import lookup
from raycap.models.base import (
    LoadedBase,
    Pictures,
    codec_of,
    processor_of,
    quantisation_of,
    square_side,
    tokenizer_options,
)
from raycap.models.encoders import ImageTextEncoder
from raycap.models.folder import WEIGHTS, model_folder, read_description
from raycap.models.hub import is_folder
from raycap.models.naming import Naming, Verdict
from raycap.models.paths import is_shared
from raycap.models.settings import BackboneSettings, Base
from raycap.models.tagger import SHARPNESS
from raycap.models.weights import read_tensors
from raycap.models.writing import OFFER
from raycap.text.phrases import capitalised
from raycap.text.style import Style

_README = """\
# A captioner from raycap

It is {name} (revision {revision}) with a LoRA adapter merged in. That model's licence applies.

```python
import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor

processor = AutoProcessor.from_pretrained(folder)
model = AutoModelForImageTextToText.from_pretrained(folder)
upright = ImageOps.exif_transpose(Image.open(photo)).convert("RGB")
picture = upright.{sizing}


def write(instruction, opening="", **options):
{writing}
    ids = model.generate(**inputs, **options)[0, inputs["{ids}"].shape[1] :]
    return (opening + processor.decode(ids, skip_special_tokens=True)).strip()


caption = write({prompt!r})
```
"""
_BY_CHAT = """\
    content = [{{"type": "image"}}, {{"type": "text", "text": instruction}}]
    text = processor.apply_chat_template([{{"role": "user", "content": content}}], add_generation_prompt=True)
    inputs = processor(text=[text + opening], images=[[picture]], **{options}, return_tensors="pt")"""
_BY_TEXT = """\
    inputs = processor(text=[instruction], images=[[picture]], return_tensors="pt")
    inputs.pop("labels", None)
    """
_TO_A_DECODER = """start = {start} + processor.tokenizer.encode(opening, add_special_tokens=False)
    inputs["decoder_input_ids"] = torch.tensor([start])"""
_NO_OPENING = 'opening = ""  # its processor ends the prompt itself'
_SIGLIP = """
## The photo's embedding

What follows goes on from the code above.

```python
import json

from safetensors.torch import load_file
from torch.nn.functional import normalize, pad
from transformers import AutoImageProcessor, SiglipVisionModel

siglip = SiglipVisionModel.from_pretrained({siglip})
pictures = AutoImageProcessor.from_pretrained({siglip})
seen = normalize(siglip(**pictures(upright, return_tensors="pt")).pooler_output)
unnamed = {prompt!r}
```
"""
_OFFERS = """
## With a similar photo's caption

**`offers.json` holds captions that it learnt from, as they were written.** `lookup.safetensors` has
embeddings of the photos, and the captions that each votes for.

```python
lookup = load_file(f"{{folder}}/lookup.safetensors")
with open(f"{{folder}}/offers.json", encoding="utf-8") as file:
    offers = json.load(file)
if (seen @ lookup["photos"].float().T).max() >= {likeness}:
    weights = ({sharpness} * normalize(seen - lookup["centre"]) @ lookup["keys"].float().T).softmax(dim=1)
    totals = lookup["choices"].flatten().bincount((weights.T * lookup["votes"]).flatten().detach())
    unnamed += {offer!r} + offers[totals.argmax()]
caption = write(unnamed)
```
"""
_NAMES = """
## With its names

`tagger.safetensors` has the tagger, with an embedding of each photo that it learnt from. This code opens the
caption with the photo's likeliest name, and bars the others. raycap itself also chooses among several
openings, gives several names or only their kind, and holds the number of sentences.

```python
tagger = {{key: own.float() for key, own in load_file(f"{{folder}}/tagger.safetensors").items()}}
with open(f"{{folder}}/names.json", encoding="utf-8") as file:
    known = json.load(file)
prior = pad(pad(seen, (0, 1), value=1) @ tagger["texts"].T, (0, 1)).softmax(dim=1)[:, :-1]
likeness = torch.exp({sharpness} * (seen @ normalize(tagger["photos"]).T - 1))
(scores,) = tagger["trust"] * prior + likeness @ tagger["weights"]
found = known[scores.argmax()] if scores.max() > tagger["threshold"] else None
names = [found["name"]] if found else []

barred = [text for one in known if one is not found for text in one["barred"]]
barred = [processor.tokenizer.encode(text, add_special_tokens=False) for text in barred]
asked = (found["prompt"], found["opening"]) if found else (unnamed, "")
caption = write(*asked, bad_words_ids=barred or None)
```
"""


def export(run: Location, out: Location) -> None:
    """In float32, since bfloat16 would round much of the adapter away."""
    folder = model_folder(run)
    config = read_description(folder)[0]
    if not (base := config.base):
        raise InputError(f"{run}: is a small captioner, which transformers cannot load; use MLflow.")
    loaded = LoadedBase(base, torch.device("cpu"), "float32")
    if quantisation_of(base):
        loaded.model.dequantize(torch.float32).requires_grad_(False)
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
    run_once = RUN if config.style.has_paragraphs else None
    loaded.model.generation_config.update(no_repeat_ngram_size=run_once, forced_eos_token_id=None)
    with writing(out) as scratch:
        loaded.model.save_pretrained(scratch)
        processor_of(base.name, base.revision, base.picture_size).save_pretrained(scratch)
        public = base.model_dump() | ({"name": Path(base.name).name} if is_folder(base.name) else {})
        text = _README.format(**public, **_code(loaded))
        if config.facts.columns:
            text += (
                f"\nReplace each name in braces with the photo's fact: {', '.join(config.facts.columns)}.\n"
            )
        if siglip := config.needed_siglip:
            text += _SIGLIP.format(siglip=_siglip(siglip, scratch), prompt=base.prompt)
        if config.offers:
            save_file(read_tensors(folder / WEIGHTS, "lookup"), Path(scratch, "lookup.safetensors"))
            write_json(
                scratch / "offers.json", [" ".join(codec_of(base).split(own)) for own in config.offers]
            )
            text += _OFFERS.format(likeness=lookup.LIKENESS, sharpness=lookup.SHARPNESS, offer=OFFER)
        if naming := config.naming:
            save_file(read_tensors(folder / WEIGHTS, "tagger"), Path(scratch, "tagger.safetensors"))
            write_json(scratch / "names.json", _names(naming, config.style, base))
            text += _NAMES.format(sharpness=SHARPNESS)
        Path(scratch, "README.md").write_text(text, encoding="utf-8")


def _code(loaded: LoadedBase) -> dict[str, str]:
    """The parts of the README's code that differ between bases."""
    base, sizing, ids = loaded.settings, "copy()", "input_ids"
    if side := square_side(base):
        sizing = f"resize(({side}, {side}))"
    elif base.picture_size or not is_shared(base):
        sizing += f"\npicture.thumbnail({(Pictures(base).side,) * 2})"
    if loaded.model.config.is_encoder_decoder:
        writing, ids = _BY_TEXT + _TO_A_DECODER.format(start=loaded.decoder_start), "decoder_input_ids"
    else:
        options = tokenizer_options(base)
        writing = _BY_CHAT.format(options=options) if options else _BY_TEXT + _NO_OPENING
    return {"sizing": sizing, "writing": writing, "ids": ids}


def _siglip(encoder: BackboneSettings, folder: Path) -> str:
    """The arguments that load it. One from the user's own disk comes along."""
    if not is_folder(encoder.name):
        return f"{encoder.name!r}, revision={encoder.revision!r}"
    ImageTextEncoder(encoder, torch.device("cpu")).network.save_pretrained(folder / "siglip")
    AutoImageProcessor.from_pretrained(encoder.name, trust_remote_code=False).save_pretrained(
        folder / "siglip"
    )
    return 'f"{folder}/siglip"'


def _names(naming: Naming, style: Style, base: Base) -> list[dict[str, object]]:
    """In the order of the tagger's columns."""
    rows: list[dict[str, object]] = []
    for key, name in naming.names.items():
        start = name.starts(style)[0]
        if name.is_opaque and not style.openings[0]:  # with no article, in the plural: "Conference pears"
            start = capitalised(name.said[-1])
        opening = codec_of(base).lead + start
        barred = [f" {own}" for own in name.phrases if not name.is_ordinary]
        prompt = naming.offer(base.prompt, Verdict((key,)))
        rows.append({"name": name.label, "prompt": prompt, "opening": opening, "barred": barred})
    return rows
