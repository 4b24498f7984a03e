"""A pretrained image-to-text model from transformers: which work, their prompt, and their tower."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from raycap.errors import InputError
from raycap.models.attention import speed_up_tower
from raycap.models.hub import description_folder, is_folder, quietly, read_config, revision_of, whole_folder
from raycap.models.precision import autocast
from raycap.models.settings import DEFAULT_BASE, Base
from raycap.settings import Precision
from raycap.text.pieces import Pieces

_TILED = ("idefics3", "smolvlm")
_ANY_SIZE = ("qwen2_vl", "qwen2_5_vl")
FAMILIES = (*_TILED, "llava", *_ANY_SIZE)
"""Each puts image tokens into the prompt of a causal text model, and nowhere else."""
_TEXT_MODELS = ("llama", "mistral", "qwen2", "qwen3", "qwen2_vl_text", "qwen2_5_vl_text")
_SIDE_FOR_ANY_SIZE = 448
_SAMPLE_CAPTION = "Zebras"


def checked_base(base: Base) -> Base:
    """With its revision pinned. A model that cannot work is refused from its description alone."""
    folder = description_folder(base.name, base.revision)
    family = read_config(folder).get("model_type")
    if family not in FAMILIES:
        raise InputError(
            f"{base.name}: is a {family} model; give --base one of the kinds {', '.join(FAMILIES)}, "
            f"such as {DEFAULT_BASE}."
        )
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if (text_model := config.get_text_config().model_type) not in _TEXT_MODELS:
        raise InputError(f"{base.name}: its text model is {text_model}; use one on Llama, Mistral or Qwen.")
    if getattr(config, "quantization_config", None):
        raise InputError(f"{base.name}: is quantised; give --base the model that it was made from.")
    codec_of(base)  # which needs the processor and its chat template
    return base.model_copy(update={"revision": revision_of(base.name, base.revision)})


def channels_of(base: Base) -> int:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(description_folder(base.name, base.revision), trust_remote_code=False)
    return int(config.get_text_config().hidden_size)


def fetch_base(base: Base) -> Path:
    return whole_folder(base.name, base.revision)


@cache
def processor_of(name: str, revision: str | None) -> Any:
    """Set to give every photo the same number of tokens. A tile would cost as much as a whole picture."""
    from transformers import AutoConfig, AutoProcessor

    folder = description_folder(name, revision)
    try:
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{name}: its processor cannot be loaded ({reason}); give another --base.") from None
    if not (getattr(processor, "chat_template", None) and hasattr(processor, "image_processor")):
        raise InputError(f"{name}: has no processor with a chat template; give its instruction-tuned form.")
    if len(processor.tokenizer) < AutoConfig.from_pretrained(folder).get_text_config().vocab_size / 2:
        fix = "save its processor into the folder" if is_folder(name) else f"run: hf download {name}"
        raise InputError(
            f"{name}: its tokenizer has {len(processor.tokenizer)} tokens, so files are missing; {fix}"
        )
    if read_config(folder)["model_type"] in _TILED:
        pictures = processor.image_processor
        pictures.do_image_splitting = False
        pictures.size = type(pictures.size)(longest_edge=pictures.max_image_size["longest_edge"])
    return processor


def chat_text(base: Base, caption: str | None = None) -> str:
    """The prompt as the model's template writes it; with a caption, the whole exchange."""
    processor = processor_of(base.name, base.revision)
    added = processor.tokenizer.get_added_vocab()
    if marks := [mark for mark in added if mark.strip() and mark in base.prompt]:
        raise InputError(f"--prompt holds {marks[0]}, which {base.name} reads as a mark; leave it out.")
    turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": base.prompt}]}]
    if caption:
        turns.append({"role": "assistant", "content": [{"type": "text", "text": caption}]})
    return str(processor.apply_chat_template(turns, add_generation_prompt=not caption))


@cache
def codec_of(base: Base) -> Pieces:
    tokenizer, prompt = processor_of(base.name, base.revision).tokenizer, chat_text(base)
    exchange = chat_text(base, _SAMPLE_CAPTION)
    lead, _, closing = exchange.removeprefix(prompt).rpartition(_SAMPLE_CAPTION)
    marks = [one for one in tokenizer.encode(closing, add_special_tokens=False) if _is_mark(tokenizer, one)]
    end = marks[0] if marks else tokenizer.eos_token_id
    if not exchange.startswith(prompt) or end is None:
        raise InputError(f"{base.name}: its chat template does not answer its own prompt; change --base.")
    return Pieces(tokenizer, end, prompt[-1], lead)


def _is_mark(tokenizer: Any, piece: int) -> bool:
    return piece in tokenizer.added_tokens_decoder and tokenizer.added_tokens_decoder[piece].special


class Prefix(NamedTuple):
    """What stands before the caption: the prompt with a photo's tokens in it."""

    embeddings: Tensor  # (images, tokens, width)
    is_image: Tensor  # (tokens,)
    positions: Tensor
    """(1, tokens), or (3, 1, tokens) where image tokens have a row and a column."""


class _Reached(Exception):
    """Carries the text model's arguments out of the whole model's forward pass."""


class LoadedBase:
    """Frozen, and in bfloat16 where that is fast. One that never `writes` has no layers in its text model."""

    def __init__(self, base: Base, device: torch.device, precision: Precision, writes: bool = True) -> None:
        from transformers import AutoConfig, AutoModelForImageTextToText
        from transformers.utils import logging

        logging.disable_progress_bar()
        self.settings, self.device = base, device
        with autocast(device, precision):
            dtype = torch.bfloat16 if torch.is_autocast_enabled(device.type) else torch.float32
        config = AutoConfig.from_pretrained(folder := fetch_base(base), trust_remote_code=False)
        config.get_text_config().num_hidden_layers *= writes
        with nullcontext() if writes else quietly():
            self.model: Any = AutoModelForImageTextToText.from_pretrained(
                folder, config=config, dtype=dtype, trust_remote_code=False, use_safetensors=True
            )
        if not writes:
            self.model.set_output_embeddings(torch.nn.Identity())
        self.model.requires_grad_(False).eval().to(device)
        if device.type == "cpu" and dtype == torch.bfloat16 and self.model.config.model_type in _TILED:
            speed_up_tower(self.model.model.vision_model.config)
        self.decoder = self.model.get_decoder()
        self.channels: int = self.decoder.config.hidden_size

    def features(self, photos: Sequence[Image.Image]) -> Tensor:
        """(photos, tokens, width): the image tokens, which depend on neither prompt nor adapter."""
        prefix = self._prefix(photos)
        return prefix.embeddings[:, prefix.is_image].float()

    @cached_property
    def prompt(self) -> Prefix:
        """Around a black picture, whose tokens any photo's can replace."""
        return self._prefix([Image.new("RGB", (64, 64))])

    def after_image(self, prompt: str) -> list[int]:
        """The tokenizer's ids from the picture to the caption, with this instruction less its marks."""
        tokenizer = processor_of(self.settings.name, self.settings.revision).tokenizer
        for mark in filter(str.strip, tokenizer.get_added_vocab()):
            prompt = prompt.replace(mark, " ")
        text = chat_text(self.settings.model_copy(update={"prompt": prompt}))
        ids: list[int] = tokenizer.encode(text, add_special_tokens=False)
        return ids[ids.index(self.model.config.image_token_id) + 1 :]

    @property
    def side(self) -> int | None:
        """To which photos are squashed, where the processor would give each its own number of tokens."""
        return _SIDE_FOR_ANY_SIZE if self.model.config.model_type in _ANY_SIZE else None

    @property
    def adds_start(self) -> bool:
        """Whether the tokenizer may add its start token, which some chat templates write themselves."""
        start = processor_of(self.settings.name, self.settings.revision).tokenizer.bos_token
        return not (start and chat_text(self.settings).startswith(start))

    def inputs(self, photos: Sequence[Image.Image]) -> Any:
        """For the model's own `forward` and `generate`."""
        processor, text = processor_of(self.settings.name, self.settings.revision), chat_text(self.settings)
        if side := self.side:
            photos = [photo.resize((side, side), Image.Resampling.BICUBIC) for photo in photos]
        texts, images = [text] * len(photos), [[photo] for photo in photos]
        inputs = processor(text=texts, images=images, add_special_tokens=self.adds_start, return_tensors="pt")
        return inputs.to(self.device, self.model.dtype)

    @torch.no_grad()
    def _prefix(self, photos: Sequence[Image.Image]) -> Prefix:
        """Each family joins its tower to its text model in its own way, so the model itself does that."""

        def stop(module: object, positional: object, named: dict[str, Any]) -> None:
            raise _Reached(named)

        inputs = self.inputs(photos)
        own_precision = torch.autocast(self.device.type, enabled=False)
        with own_precision, self.decoder.register_forward_pre_hook(stop, with_kwargs=True):
            try:
                self.model(**inputs, use_cache=False)
            except _Reached as reached:
                (arguments,) = reached.args
        ids, positions = inputs["input_ids"][0], arguments.get("position_ids")
        if positions is None:
            positions = torch.arange(len(ids), device=self.device)[None]
        if positions.ndim == 3:
            positions = positions[-3:]
        is_image = ids == self.model.config.image_token_id
        return Prefix(arguments["inputs_embeds"], is_image, positions[..., :1, :])
