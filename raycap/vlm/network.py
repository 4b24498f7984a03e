"""A base's network as transformers builds it: without weights to check it, and frozen to run it."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from raycap.errors import InputError, RaycapError
from raycap.models.hub import NO_CODE, is_folder, model_type, quietly, revision_of, whole_folder
from raycap.models.precision import dtype_on
from raycap.settings import Precision
from raycap.vlm import cpu_tower
from raycap.vlm.processor import (
    TILING_FAMILIES,
    check_prompt,
    default_picture_size,
    first_line,
    hub_config,
    model_inputs,
    tokenizer_of,
)
from raycap.vlm.settings import DEFAULT_BASE, GPU_BASE, Base


@cache
def has_image_tokens(base: Base) -> bool:
    """Whether its tower's output stands in its prompt."""
    model = meta_model(base)
    return hasattr(model.base_model, "get_image_features") and hasattr(model.config, "image_token_id")


def checked_base(base: Base, chooses_picture_size: bool = False) -> Base:
    """With its revision pinned. A model that cannot work is refused before its weights are downloaded."""
    family = model_type(base.name, base.revision)
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    if family not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        raise InputError(
            f"{base.name}: is a {family} model; give --base an image-text-to-text model of transformers, "
            f"such as {DEFAULT_BASE}."
        )
    if not is_folder(base.name):  # now, so that what the checks load is kept for the base that is returned
        base = base.model_copy(update={"revision": revision_of(base.name, base.revision)})
    if chooses_picture_size:
        base = base.model_copy(update={"picture_size": default_picture_size(base)})

    _check_quantisation(base)
    check_prompt(base)
    tokenizer_of(base)
    try:
        if "input_ids" not in model_inputs(base, [Image.new("RGB", (64, 64))], base.prompt):
            raise ValueError("it takes no prompt")
        if not isinstance(meta_model(base).get_output_embeddings(), nn.Linear):
            raise ValueError("it has no output layer for text")
    except RaycapError:
        raise
    except Exception as error:  # each family fails in its own way
        reason = first_line(error)
        raise InputError(
            f"{base.name}: cannot answer about a photo ({reason}); give another --base."
        ) from None

    # This comes last, since a folder's revision is a hash of its weights.
    return base.model_copy(update={"revision": revision_of(base.name, base.revision)})


def _check_quantisation(base: Base) -> None:
    quantisation = quantisation_config(base)
    if not quantisation:
        return
    from transformers.quantizers import AutoHfQuantizer

    fix = "or give --base the model that it was made from"
    try:
        quantiser = AutoHfQuantizer.from_config(quantisation, pre_quantized=True)
        with suppress(RuntimeError):  # for want of a GPU, which the workers may have
            quantiser.validate_environment(device_map={"": "cpu"})
    except (ImportError, ValueError) as error:
        raise InputError(
            f"{base.name}: is quantised ({first_line(error)}); install its library, {fix}."
        ) from None
    if not quantiser.is_trainable:
        raise InputError(
            f"{base.name}: is quantised by a library that cannot train; use bitsandbytes, {fix}."
        )


def quantisation_config(base: Base) -> dict[str, Any] | None:
    return getattr(hub_config(base.name, base.revision), "quantization_config", None)


@cache
def meta_model(base: Base) -> Any:
    """Its layers on the meta device, with no weights and no quantisation."""
    from transformers import AutoModelForImageTextToText

    with torch.random.fork_rng([]), torch.device("meta"), quietly():
        return AutoModelForImageTextToText.from_config(hub_config(base.name, base.revision))


def adapted_layers(base: Base) -> list[str]:
    """The names of the layers that get an adapter: the linear ones of the text model, but for its head."""
    model = meta_model(base)
    head = model.get_output_embeddings()
    layers = model.get_decoder().named_modules()
    return sorted(name for name, layer in layers if isinstance(layer, nn.Linear) and layer is not head)


def lora_config(base: Base) -> Any:
    from peft import LoraConfig

    return LoraConfig(r=base.lora.rank, lora_alpha=base.lora.alpha, target_modules=adapted_layers(base))


class TextModelInput(NamedTuple):
    """What the text model gets for a prompt with a picture in it."""

    embeddings: Tensor  # (photos, tokens, width)
    is_image_token: Tensor  # (tokens,)
    position_ids: Tensor
    """(1, tokens), or (3, 1, tokens) where image tokens have a row and a column, as in Qwen2-VL."""


class _TextModelReached(Exception):
    """Carries the text model's arguments out of the whole model's forward pass."""


class FrozenBase:
    """A base with its weights, in bfloat16 where that is fast.

    `text_layers` keeps only so many of the text model's layers. With 0 it can give image tokens alone.
    """

    def __init__(
        self, base: Base, device: torch.device, precision: Precision, text_layers: int | None = None
    ) -> None:
        self.base = base
        self.device = device
        self.model = _load(base, device, dtype_on(device.type, precision), text_layers)
        self.text_model = self.model.get_decoder()

        # `cpu_tower` has faster code for SmolVLM's vision tower on a CPU.
        sees_one_square = self.model.config.model_type in TILING_FAMILIES and not base.picture_size
        self._smolvlm_tower = None
        if sees_one_square and device.type == "cpu":
            self._smolvlm_tower = self.model.model.vision_model
        self._may_use_int8 = precision == "auto" and base.name in (DEFAULT_BASE, GPU_BASE)
        self._is_sped_up = False

    def inputs(self, pictures: Sequence[Image.Image], prompt: str) -> Any:
        return model_inputs(self.base, pictures, prompt).to(self.device, self.model.dtype)

    @property
    def decoder_start_ids(self) -> list[int]:
        """Of an encoder-decoder: the hub ids that stand before a caption's."""
        config = self.model.generation_config
        return [
            token
            for token in (config.decoder_start_token_id, config.forced_bos_token_id)
            if token is not None
        ]

    def image_tokens(self, pictures: Sequence[Image.Image]) -> Tensor:
        """(photos, tokens, width): the projector's output, which depends on neither prompt nor adapter."""
        if self._smolvlm_tower and not self._is_sped_up:  # not before, since a trainer never gets here
            cpu_tower.speed_up(self._smolvlm_tower, self._may_use_int8)
            self._is_sped_up = True

        batch_size = 1 if self.device.type == "cpu" else len(pictures)  # more would not fit a CPU's cache
        tokens = []
        for start in range(0, len(pictures), batch_size):
            text_input = self._text_model_input(pictures[start : start + batch_size])
            tokens.append(text_input.embeddings[:, text_input.is_image_token])
        return torch.cat(tokens).float()

    @cached_property
    def blank_input(self) -> TextModelInput:
        """For the base's prompt and a black picture, whose tokens any photo's can replace."""
        with cpu_tower.without_blocks(self._smolvlm_tower) if self._smolvlm_tower else nullcontext():
            return self._text_model_input([Image.new("RGB", (64, 64))])

    @torch.no_grad()
    def _text_model_input(self, pictures: Sequence[Image.Image]) -> TextModelInput:
        """Each family joins its tower to its text model in its own way.

        So the whole model's `forward` does that, and a hook stops it as it reaches the text model.
        """

        def stop(module: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
            raise _TextModelReached(kwargs)

        inputs = self.inputs(pictures, self.base.prompt)
        hook = self.text_model.register_forward_pre_hook(stop, with_kwargs=True)
        with hook, torch.autocast(self.device.type, enabled=False):
            try:
                self.model(**inputs, use_cache=False)
            except _TextModelReached as reached:
                (kwargs,) = reached.args

        ids = inputs["input_ids"][0]
        positions = kwargs.get("position_ids")
        if positions is None:
            positions = torch.arange(len(ids), device=self.device)[None]
        if positions.ndim == 3:
            positions = positions[-3:]  # time, row and column, without the text's own positions before them
        is_image_token = ids == self.model.config.image_token_id
        return TextModelInput(kwargs["inputs_embeds"], is_image_token, positions[..., :1, :])


def _load(base: Base, device: torch.device, dtype: torch.dtype, text_layers: int | None) -> Any:
    from transformers import AutoModelForImageTextToText
    from transformers.utils import logging

    logging.disable_progress_bar()
    folder = whole_folder(base.name, base.revision)
    config = hub_config(base.name, base.revision)
    if text_layers is not None:
        text_config = config.get_text_config()
        text_config.num_hidden_layers = min(text_layers, text_config.num_hidden_layers)

    with nullcontext() if text_layers is None else quietly():  # it would warn of the unused layers' weights
        model: Any = AutoModelForImageTextToText.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            device_map={"": device},
            ignore_mismatched_sizes=text_layers == 0,  # a table may have a part for each layer
            **NO_CODE,
        )
    if text_layers == 0:
        model.set_output_embeddings(nn.Identity())
    if quantisation_config(base):
        for layer in model.modules():
            layer.support_avx512bf16_for_cpu = False  # bitsandbytes' kernel for it passes no gradient
    return model.requires_grad_(False).eval()
