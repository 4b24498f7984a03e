"""A pretrained image-to-text model from transformers: which work, their prompt, and their tower."""

import io
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from raycap.errors import InputError, RaycapError
from raycap.models.hub import (
    NO_CODE,
    description_folder,
    is_folder,
    quietly,
    read_config,
    revision_of,
    whole_folder,
)
from raycap.models.precision import dtype_on
from raycap.models.settings import DEFAULT_BASE, GPU_BASE, Base
from raycap.models.tower import speed_up, without_blocks
from raycap.settings import Precision
from raycap.text.pieces import Pieces

_TILED = ("idefics3", "smolvlm")
_ANY_SIZE = ("qwen2_vl", "qwen2_5_vl")
_LONGEST_SIDE = 768
_SIDE_FOR_ANY_SIZE = 448
_SAMPLE_CAPTION = "Zebras"


def checked_base(base: Base) -> Base:
    """With its revision pinned. A model that cannot work is refused from its description alone."""
    folder = description_folder(base.name, base.revision)
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as KINDS

    if (family := read_config(folder).get("model_type")) not in KINDS:
        raise InputError(
            f"{base.name}: is a {family} model; give --base an image-text-to-text model of transformers, "
            f"such as {DEFAULT_BASE}."
        )
    if quantised := quantisation_of(base):
        _check_quantiser(base.name, quantised)
    codec_of(base)
    try:
        _try_without_weights(base)
    except RaycapError:
        raise
    except Exception as error:  # each family fails in its own way
        reason = str(error).strip().partition("\n")[0][:200]
        raise InputError(
            f"{base.name}: cannot answer about a photo ({reason}); give another --base."
        ) from None
    return base.model_copy(update={"revision": revision_of(base.name, base.revision)})


def _check_quantiser(name: str, settings: dict[str, Any]) -> None:
    from transformers.quantizers import AutoHfQuantizer

    fix = "or give --base the model that it was made from"
    try:
        quantiser = AutoHfQuantizer.from_config(settings, pre_quantized=True)
        with suppress(RuntimeError):  # for want of a GPU, which the workers may have
            quantiser.validate_environment(device_map={"": "cpu"})
    except (ImportError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise InputError(f"{name}: is quantised ({reason}); install its library, {fix}.") from None
    if not quantiser.is_trainable:
        raise InputError(f"{name}: is quantised by a library that cannot train; use bitsandbytes, {fix}.")


def _try_without_weights(base: Base) -> None:
    if "input_ids" not in inputs_of(base, [Image.new("RGB", (64, 64))]):
        raise ValueError("it takes no prompt")
    if not isinstance(skeleton_of(base).get_output_embeddings(), torch.nn.Linear):
        raise ValueError("it has no output layer for text")


@cache
def skeleton_of(base: Base) -> Any:
    """Its layers, with no weights and no quantisation."""
    from transformers import AutoModelForImageTextToText

    with torch.random.fork_rng([]), torch.device("meta"), quietly():
        return AutoModelForImageTextToText.from_config(config_of(base))


def linear_layers(base: Base) -> list[str]:
    """Those of its text model, which get an adapter."""
    model = skeleton_of(base)
    layers = (pair for pair in model.get_decoder().named_modules() if isinstance(pair[1], torch.nn.Linear))
    return sorted(name for name, layer in layers if layer is not model.get_output_embeddings())


def quantisation_of(base: Base) -> dict[str, Any] | None:
    return getattr(config_of(base), "quantization_config", None)


def config_of(base: Base) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(description_folder(base.name, base.revision), trust_remote_code=False)


def usual_picture_size(base: Base) -> int:
    """For a new model. Qwen2-VL takes any shape, so it need not see a square."""
    return _LONGEST_SIDE if config_of(base).model_type in _ANY_SIZE else 0


def fetch_base(base: Base) -> Path:
    return whole_folder(base.name, base.revision)


@cache
def processor_of(name: str, revision: str | None, picture_size: int = 0) -> Any:
    """SmolVLM gets tiles only for a `picture_size`, since each costs as much as a whole picture."""
    from transformers import AutoProcessor

    folder = description_folder(name, revision)
    try:
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{name}: its processor cannot be loaded ({reason}); give another --base.") from None
    if not (
        hasattr(processor, "image_processor")
        and hasattr(getattr(processor, "tokenizer", None), "backend_tokenizer")
    ):
        raise InputError(f"{name}: has no processor for pictures and text; give another --base.")
    config = config_of(Base(name=name, revision=revision))
    if len(processor.tokenizer) < config.get_text_config().vocab_size / 2:
        fix = "save its processor into the folder" if is_folder(name) else f"run: hf download {name}"
        raise InputError(
            f"{name}: its tokenizer has {len(processor.tokenizer)} tokens, so files are missing; {fix}"
        )
    if config.model_type in _TILED:
        pictures = processor.image_processor
        tile = pictures.max_image_size["longest_edge"]
        pictures.do_image_splitting = picture_size > tile
        pictures.size = type(pictures.size)(longest_edge=max(picture_size, tile))
    return processor


def _marks(base: Base) -> list[str]:
    return list(filter(str.strip, processor_of(base.name, base.revision).tokenizer.get_added_vocab()))


def chat_text(base: Base, caption: str | None = None, instruction: str | None = None) -> str:
    """The prompt as the model's template writes it; with a caption, the whole exchange.

    An `instruction` takes the place of the prompt, less any marks in it.
    """
    processor, text = processor_of(base.name, base.revision), instruction or base.prompt
    for task, words in getattr(processor, "task_prompts_without_inputs", {}).items():
        text = text.replace(task, words)  # Florence-2 takes its "<CAPTION>" only with nothing after it
    for mark in (mark for mark in _marks(base) if mark in text):
        if not instruction:
            raise InputError(f"--prompt holds {mark}, which {base.name} reads as a mark; leave it out.")
        text = text.replace(mark, " ")
    if not processor.chat_template:
        return text
    turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
    if caption:
        turns.append({"role": "assistant", "content": [{"type": "text", "text": caption}]})
    return str(processor.apply_chat_template(turns, add_generation_prompt=not caption))


@cache
def codec_of(base: Base) -> Pieces:
    tokenizer, prompt = processor_of(base.name, base.revision).tokenizer, chat_text(base)
    exchange = chat_text(base, _SAMPLE_CAPTION)
    before, found, closing = exchange.rpartition(_SAMPLE_CAPTION)
    pieces = tokenizer.encode(closing, add_special_tokens=False) if found else []
    end = next((one for one in pieces if _is_mark(tokenizer, one)), tokenizer.eos_token_id)
    if end is None:
        raise InputError(f"{base.name}: has no token that ends an answer; give another --base.")
    lead = before.removeprefix(prompt) if before.startswith(prompt) else ""
    return Pieces(tokenizer, end, prompt[-1] if found else "\n", lead)


def tokenizer_options(base: Base) -> dict[str, bool]:
    """Some chat templates write the start token themselves. Without one, the processor knows."""
    processor = processor_of(base.name, base.revision)
    start = processor.tokenizer.bos_token
    adds_start = not (start and chat_text(base).startswith(start))
    return {"add_special_tokens": adds_start} if processor.chat_template else {}


@cache
def square_side(base: Base) -> int | None:
    """With no `picture_size`, Qwen2-VL sees a square."""
    return _SIDE_FOR_ANY_SIZE if config_of(base).model_type in _ANY_SIZE and not base.picture_size else None


def _sized(photo: Image.Image, base: Base) -> Image.Image:
    if side := square_side(base):
        return photo.resize((side, side), Image.Resampling.BICUBIC)
    return _within(photo, base.picture_size) if base.picture_size else photo


def _within(photo: Image.Image, side: int) -> Image.Image:
    (photo := photo.copy()).thumbnail((side, side))
    return photo


def inputs_of(base: Base, photos: Sequence[Image.Image], instruction: str | None = None) -> Any:
    """For the model's own `forward` and `generate`."""
    processor, text = (
        processor_of(base.name, base.revision, base.picture_size),
        chat_text(base, None, instruction),
    )
    images = [[_sized(photo, base)] for photo in photos]
    return processor(text=[text] * len(photos), images=images, **tokenizer_options(base), return_tensors="pt")


class Pictures:
    """The plain path's features, in one channel: 1 + each byte of a PNG file, then perhaps -1 - each byte of
    an instruction. 0 is padding."""

    channels = 1

    def __init__(self, base: Base) -> None:
        self.side = base.picture_size or _LONGEST_SIDE

    def features(self, photos: Sequence[Image.Image]) -> Tensor:
        files = [io.BytesIO() for _ in photos]
        for photo, file in zip(photos, files, strict=True):
            pixels = Image.fromarray(np.asarray(_within(photo, self.side)))  # without the photo's metadata
            pixels.save(file, "PNG", compress_level=1)
        return _rows(file.getvalue() for file in files)

    def with_instructions(self, features: Tensor, instructions: Sequence[str]) -> Tensor:
        return torch.cat([features, -_rows(text.encode() for text in instructions).to(features)], dim=1)

    def read(self, features: Tensor) -> tuple[Image.Image, str | None]:
        values = features.flatten().cpu()
        file, text = ((own[own > 0] - 1).byte().numpy().tobytes() for own in (values, -values))
        return Image.open(io.BytesIO(file), formats=["PNG"]), text.decode() or None


def _rows(contents: Iterable[bytes]) -> Tensor:
    rows = [torch.from_numpy(np.frombuffer(own, np.uint8) + np.float32(1)) for own in contents]
    return pad_sequence(rows, batch_first=True)[..., None]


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
    """Frozen, and in bfloat16 where that is fast. `layers` keeps so many of its text model's."""

    def __init__(
        self, base: Base, device: torch.device, precision: Precision, layers: int | None = None
    ) -> None:
        from transformers import AutoModelForImageTextToText
        from transformers.utils import logging

        logging.disable_progress_bar()
        self.settings, self.device = base, device
        dtype = dtype_on(device.type, precision)
        folder, config = fetch_base(base), config_of(base)
        if layers is not None:
            config.get_text_config().num_hidden_layers = min(
                layers, config.get_text_config().num_hidden_layers
            )
        with nullcontext() if layers is None else quietly():
            self.model: Any = AutoModelForImageTextToText.from_pretrained(
                folder, config=config, dtype=dtype, device_map={"": device}, **NO_CODE
            )
        if layers == 0:
            self.model.set_output_embeddings(torch.nn.Identity())
        self.model.requires_grad_(False).eval()
        layer: Any
        for layer in self.model.modules() if quantisation_of(base) else ():
            layer.support_avx512bf16_for_cpu = False  # bitsandbytes' kernel for it passes no gradient
        is_known = config.model_type in _TILED and not base.picture_size
        self._tower = self.model.model.vision_model if is_known and device.type == "cpu" else None
        self._may_round = precision == "auto" and base.name in (DEFAULT_BASE, GPU_BASE)
        self._is_sped_up = False
        self.decoder = self.model.get_decoder()
        self.channels: int = config.get_text_config().hidden_size

    def features(self, photos: Sequence[Image.Image]) -> Tensor:
        """(photos, tokens, width): the image tokens, which depend on neither prompt nor adapter."""
        if self._tower and not self._is_sped_up:  # not before, since a trainer never gets here
            speed_up(self._tower, self._may_round)
            self._is_sped_up = True
        size = 1 if self.device.type == "cpu" else len(photos)  # more would not fit the processor's cache
        prefixes = (self._prefix(photos[start : start + size]) for start in range(0, len(photos), size))
        return torch.cat([own.embeddings[:, own.is_image] for own in prefixes]).float()

    @cached_property
    def prompt(self) -> Prefix:
        """Around a black picture, whose tokens any photo's can replace."""
        with without_blocks(self._tower) if self._tower else nullcontext():
            return self._prefix([Image.new("RGB", (64, 64))])

    def after_image(self, prompt: str) -> list[int]:
        """The tokenizer's ids from the picture to the caption, with this instruction less its marks."""
        tokenizer = processor_of(self.settings.name, self.settings.revision).tokenizer
        text = chat_text(self.settings, None, prompt)
        ids: list[int] = tokenizer.encode(text, add_special_tokens=False)
        return ids[ids.index(self.model.config.image_token_id) + 1 :]

    @property
    def decoder_start(self) -> list[int]:
        """Of an encoder-decoder: the ids before a caption's."""
        own = self.model.generation_config
        return [piece for piece in (own.decoder_start_token_id, own.forced_bos_token_id) if piece is not None]

    def inputs(self, photos: Sequence[Image.Image], instruction: str | None = None) -> Any:
        return inputs_of(self.settings, photos, instruction).to(self.device, self.model.dtype)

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
