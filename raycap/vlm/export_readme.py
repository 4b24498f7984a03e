"""The parts of an export's README. The tests run its code."""

README = """\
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
WITH_A_CHAT_TEMPLATE = """\
    content = [{{"type": "image"}}, {{"type": "text", "text": instruction}}]
    text = processor.apply_chat_template([{{"role": "user", "content": content}}], add_generation_prompt=True)
    inputs = processor(text=[text + opening], images=[[picture]], **{options}, return_tensors="pt")"""
WITH_PLAIN_TEXT = """\
    inputs = processor(text=[{text}], images=[[picture]], return_tensors="pt")
    inputs.pop("labels", None)
    """
OPENING_FOR_THE_DECODER = """start = {start} + processor.tokenizer.encode(opening, add_special_tokens=False)
    inputs["decoder_input_ids"] = torch.tensor([start])"""
NO_OPENING = 'opening = ""  # its processor ends the prompt itself'
ATTRIBUTES = """
Only raycap reads attributes from a photo. Put those that you know into the prompt, as in {prompt!r}.
"""
SIGLIP = """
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
asked, names, barred = ({prompt!r}, ""), [], []
```
"""
PRIOR = """
## With the captions that it learnt from

**`captions.json` holds those captions.** `lookup.safetensors` has an embedding of each of their photos, and
the captions that each votes for. This code mixes the model's next token with what follows in the captions of
similar photos.

```python
lookup = {{key: tensor.float() for key, tensor in load_file(f"{{folder}}/lookup.safetensors").items()}}
with open(f"{{folder}}/captions.json", encoding="utf-8") as file:
    captions = json.load(file)
likeness = float((seen @ lookup["photos"].T).max().detach())
share = max({share}, {near_copy} * min(max((likeness - {unlike}) / ({like} - {unlike}), 0), 1))
relevance = ({sharpness} * normalize(seen - lookup["centre"]) @ lookup["keys"].T).softmax(dim=1).detach()
votes = (relevance.T * lookup["votes"]).flatten()
votes = lookup["choices"].long().flatten().bincount(votes, minlength=len(captions)).double() + {least_vote}

weights = (votes / votes.max()) ** (1 / (1 - share))
if names:
    weights *= {without_its_name}
    with_its_name = [index for index, caption in enumerate(captions) if names[0] in caption["names"]]
    if with_its_name:
        weights[with_its_name] = (votes[with_its_name] / votes[with_its_name].max()) ** (1 / (1 - share))
best = weights.topk(min({most}, len(weights))).indices.tolist()
starts = []


def with_prior(input_ids, scores):
    starts.append(input_ids.shape[1])
    probabilities = scores.softmax(dim=1)
    for row, ids in enumerate(input_ids[:, starts[0] :].tolist()):
        written, followers = [-1] * {shortest} + ids, torch.zeros(scores.shape[1])
        for index in best:
            known = [-1] * {shortest} + captions[index]["ids"]
            for at in range({shortest}, len(known)):
                for length in range({shortest}, min({longest}, at, len(written)) + 1):
                    if known[at] is not None and known[at - length : at] == written[-length:]:
                        followers[known[at]] += weights[index] * {context_weight} ** (length - {shortest})
        followers /= followers.sum() + {doubt}
        probabilities[row] = (1 - share * followers.sum()) * probabilities[row] + share * followers
    return probabilities.log()


caption = write(*asked, bad_words_ids=barred or None, logits_processor=[with_prior])
```
"""
NAMES = """
## With its names

`tagger.safetensors` has the tagger, with an embedding of each photo that it learnt from. This code asks for
the photo's likeliest name, and bars the others. raycap itself also guarantees the name, chooses among several
openings, and gives several names or only their kind.

```python
tagger = {{key: tensor.float() for key, tensor in load_file(f"{{folder}}/tagger.safetensors").items()}}
with open(f"{{folder}}/names.json", encoding="utf-8") as file:
    known = json.load(file)
prior = pad(pad(seen, (0, 1), value=1) @ tagger["texts"].T, (0, 1)).softmax(dim=1)[:, :-1]
likeness = torch.exp({sharpness} * (seen @ normalize(tagger["photos"]).T - 1))
(scores,) = tagger["trust"] * prior + likeness @ tagger["weights"]
found = known[scores.argmax()] if scores.max() > tagger["threshold"] else None
names = [found["name"]] if found else []

barred = [text for other in known if other is not found for text in other["barred"]]
barred = [processor.tokenizer.encode(text, add_special_tokens=False) for text in barred]
asked = (found["prompt"], found["opening"]) if found else asked
caption = write(*asked, bad_words_ids=barred or None)
```
"""
