"""The peer for required phrases. It runs under transformers 4.56, and prints captions and times as JSON."""

import json
import sys

import torch
from safetensors.torch import load_file
from timing import seconds
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig


def main(base: str, exported: str, prompts_file: str, repeats: str, *phrases: str) -> None:
    prompts = load_file(prompts_file, "cuda" if torch.cuda.is_available() else "cpu")["prompts"]
    config = AutoConfig.from_pretrained(base)  # this version would misread the exported one's rotary settings
    model = AutoModelForImageTextToText.from_pretrained(exported, config=config, dtype=prompts.dtype)
    model.to(prompts.device)
    tokenizer, search = AutoTokenizer.from_pretrained(base), GenerationConfig.from_pretrained(exported)
    forced = tokenizer([f" {phrase}" for phrase in phrases], add_special_tokens=False).input_ids
    captions = []

    def generate() -> None:
        mask = prompts.new_ones(prompts.shape[:2], dtype=torch.long)
        ids = model.generate(
            inputs_embeds=prompts,
            attention_mask=mask,
            generation_config=search,
            num_beams=5,
            force_words_ids=forced,
        )
        captions[:] = tokenizer.batch_decode(ids, skip_special_tokens=True)

    print(json.dumps({"seconds": [seconds(generate) for _ in range(int(repeats))], "captions": captions}))


if __name__ == "__main__":
    main(*sys.argv[1:])
