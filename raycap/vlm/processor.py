"""A base's processor: its chat template, its tokenizer, and the size at which it sees a photo."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

from raycap.errors import InputError
from raycap.models.hub import description_folder, is_folder, model_type
from raycap.vlm.settings import Base
from raycap.vlm.tokenizer import SubwordTokenizer

TILING_FAMILIES = ("idefics3", "smolvlm")
_FAMILIES_OF_ANY_SHAPE = ("qwen2_vl", "qwen2_5_vl")
_LONGEST_SIDE = 768
_SQUARE_SIDE = 448
_SAMPLE_CAPTION = "Zebras"


def hub_config(name: str, revision: str | None) -> Any:
    """A new copy at each call, since callers change it."""
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(description_folder(name, revision), trust_remote_code=False)


def processor_of(base: Base) -> Any:
    return _processor(base.name, base.revision, base.picture_size)


@cache
def _processor(name: str, revision: str | None, picture_size: int) -> Any:
    from transformers import AutoProcessor

    try:
        processor = AutoProcessor.from_pretrained(description_folder(name, revision), trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise InputError(
            f"{name}: its processor cannot be loaded ({first_line(error)}); give another --base."
        ) from None

    has_fast_tokenizer = hasattr(getattr(processor, "tokenizer", None), "backend_tokenizer")
    if not (hasattr(processor, "image_processor") and has_fast_tokenizer):
        raise InputError(f"{name}: has no processor for pictures and text; give another --base.")

    # Without its files, transformers makes a tokenizer of the special tokens alone.
    config = hub_config(name, revision)
    if len(processor.tokenizer) < config.get_text_config().vocab_size / 2:
        fix = "save its processor into the folder" if is_folder(name) else f"run: hf download {name}"
        raise InputError(
            f"{name}: its tokenizer has {len(processor.tokenizer)} tokens, so files are missing; {fix}"
        )

    # Tiles only where the picture size asks for them, since each costs as much as a whole picture.
    if config.model_type in TILING_FAMILIES:
        image_processor = processor.image_processor
        tile_side = image_processor.max_image_size["longest_edge"]
        image_processor.do_image_splitting = picture_size > tile_side
        image_processor.size = type(image_processor.size)(longest_edge=max(picture_size, tile_side))

    if processor.tokenizer.pad_token is None:
        processor.tokenizer.pad_token = processor.tokenizer.eos_token
    if isinstance(processor.chat_template, str):
        processor.chat_template = _template_without_thinking(processor)
    return processor


def _template_without_thinking(processor: Any) -> str:
    """A thinking base is prompted with its thoughts closed and empty, so that its answer is the caption.

    The template itself says so, and an export therefore does too.
    """
    template: str = processor.chat_template
    question = _chat(processor, "?")
    before_answer = _chat(processor, "?", answer=_SAMPLE_CAPTION).rpartition(_SAMPLE_CAPTION)[0]
    closing = before_answer.removeprefix(question).rstrip(" ") if before_answer.startswith(question) else ""
    if not closing.strip() and question.rstrip().endswith("<think>"):  # it shows no thoughts in past turns
        closing = "\n</think>\n\n"
    if not closing.strip():
        return template
    ending = "{% if add_generation_prompt %}{{ " + json.dumps(closing, ensure_ascii=False) + " }}{% endif %}"
    return template.removesuffix("\n") + ending


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]


# Text


def chat_text(base: Base, prompt: str, answer: str | None = None) -> str:
    """The user's turn as the chat template writes it, up to the answer. With an answer, the whole exchange.

    A prompt may hold a user's facts, so any special token in it is taken out.
    """
    processor = processor_of(base)
    prompt = _with_task_spelt_out(processor, prompt)
    for token in _added_tokens_in(processor, prompt):
        prompt = prompt.replace(token, " ")
    return _chat(processor, prompt, answer) if processor.chat_template else prompt


def _chat(processor: Any, prompt: str, answer: str | None = None) -> str:
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
    if answer:
        messages.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
    return str(processor.apply_chat_template(messages, add_generation_prompt=not answer))


def check_prompt(base: Base) -> None:
    processor = processor_of(base)
    tokens = _added_tokens_in(processor, _with_task_spelt_out(processor, base.prompt))
    if tokens:
        raise InputError(f"--prompt holds {tokens[0]}, which {base.name} reads as a mark; leave it out.")


def _with_task_spelt_out(processor: Any, prompt: str) -> str:
    """Florence-2 takes a task such as "<CAPTION>" only with nothing after it."""
    for task, words in getattr(processor, "task_prompts_without_inputs", {}).items():
        prompt = prompt.replace(task, words)
    return prompt


def _added_tokens_in(processor: Any, prompt: str) -> list[str]:
    return [token for token in processor.tokenizer.get_added_vocab() if token.strip() and token in prompt]


@cache
def tokenizer_of(base: Base) -> SubwordTokenizer:
    """A sample answer in the chat template shows how an answer starts, and which token ends it."""
    hub_tokenizer = processor_of(base).tokenizer
    question = chat_text(base, base.prompt)
    exchange = chat_text(base, base.prompt, answer=_SAMPLE_CAPTION)
    before_answer, has_answer, after_answer = exchange.rpartition(_SAMPLE_CAPTION)

    closing_ids = hub_tokenizer.encode(after_answer, add_special_tokens=False) if has_answer else []
    added_tokens = hub_tokenizer.added_tokens_decoder
    special_ids = [token for token in closing_ids if token in added_tokens and added_tokens[token].special]
    end_id = special_ids[0] if special_ids else hub_tokenizer.eos_token_id
    if end_id is None:
        raise InputError(f"{base.name}: has no token that ends an answer; give another --base.")

    # Nothing merges with a mark such as [/INST], and so it is with a line break.
    ends_with_a_mark = question.endswith(tuple(hub_tokenizer.get_added_vocab()))
    prompt_end = question[-1] if has_answer and not ends_with_a_mark else "\n"
    answer_start = before_answer.removeprefix(question) if before_answer.startswith(question) else ""
    return SubwordTokenizer(hub_tokenizer, end_id, prompt_end, answer_start)


def tokenizer_options(base: Base) -> dict[str, bool]:
    """Some chat templates write the start token themselves. With no template, the processor knows best."""
    processor = processor_of(base)
    if not processor.chat_template:
        return {}
    start_token = processor.tokenizer.bos_token
    template_writes_it = bool(start_token) and chat_text(base, base.prompt).startswith(start_token)
    return {"add_special_tokens": not template_writes_it}


# Pictures


def default_picture_size(base: Base) -> int:
    """For a new model. Qwen2-VL takes any shape, so it need not see a square."""
    return _LONGEST_SIDE if model_type(base.name, base.revision) in _FAMILIES_OF_ANY_SHAPE else 0


def longest_side(base: Base) -> int:
    """Of a picture off the shared-prefix path."""
    return base.picture_size or _LONGEST_SIDE


@cache
def square_side(base: Base) -> int | None:
    """With no picture size, a base that takes any shape sees a square, so all photos have as many tokens."""
    takes_any_shape = model_type(base.name, base.revision) in _FAMILIES_OF_ANY_SHAPE
    return _SQUARE_SIDE if takes_any_shape and not base.picture_size else None


def stored_picture(base: Base, picture: Image.Image) -> Image.Image:
    """As the plain path caches it: no larger than the processor needs, and with no metadata."""
    return Image.fromarray(np.asarray(within(picture, longest_side(base))))


def model_inputs(base: Base, pictures: Sequence[Image.Image], prompt: str) -> Any:
    """For the base's own `forward` and `generate`."""
    side = square_side(base)
    if side:
        pictures = [picture.resize((side, side), Image.Resampling.BICUBIC) for picture in pictures]
    elif base.picture_size:
        pictures = [within(picture, base.picture_size) for picture in pictures]

    text = image_mark(base) + chat_text(base, prompt)
    return processor_of(base)(
        text=[text] * len(pictures),
        images=[[picture] for picture in pictures],
        padding=len(pictures) > 1,
        return_tensors="pt",
        **tokenizer_options(base),
    )


def image_mark(base: Base) -> str:
    """What must stand before the text. PaliGemma would add it itself, with a warning for each photo."""
    processor = processor_of(base)
    needs_one = type(processor).__name__ == "PaliGemmaProcessor" and not processor.chat_template
    return str(processor.image_token) if needs_one else ""


def largest_inputs(base: Base) -> Any:
    """Of the picture that takes the most tokens."""
    side = longest_side(base)
    pictures = [Image.new("RGB", (side, side)), Image.new("RGB", (side, side * 3 // 4))]
    inputs = [model_inputs(base, [picture], base.prompt) for picture in pictures]
    return max(inputs, key=lambda of_picture: of_picture["input_ids"].shape[1])


def within(picture: Image.Image, side: int) -> Image.Image:
    if max(picture.size) <= side:
        return picture
    picture = picture.copy()
    picture.thumbnail((side, side))
    return picture
