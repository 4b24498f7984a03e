"""Caption one photo as transformers' documentation does: `plain_script.py MODEL PHOTO BEAMS DTYPE`.

It sees one picture with no tiles, as raycap does.
"""

import sys

from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

PROMPT = "Describe the image in one short sentence."

folder, photo, beams, dtype = sys.argv[1:]
processor = AutoProcessor.from_pretrained(folder, do_image_splitting=False, size={"longest_edge": 512})
model = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)

content = [{"type": "image", "image": Image.open(photo)}, {"type": "text", "text": PROMPT}]
inputs = processor.apply_chat_template(
    [{"role": "user", "content": content}],
    add_generation_prompt=True,
    tokenize=True,
    return_dict=True,
    return_tensors="pt",
).to(model.dtype)
ids = model.generate(**inputs, num_beams=int(beams), max_new_tokens=256)
print(processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip())
