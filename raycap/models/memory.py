"""The memory that a base needs, counted from its description, and how many photos then fit at once."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image

from raycap.errors import InputError
from raycap.models.base import Pictures, config_of, inputs_of, linear_layers, quantisation_of, skeleton_of
from raycap.models.settings import Base

GB = 1e9
RAY = 2.6 * GB
"""Ray's own processes and the driver, beside a worker on CPUs."""
_PROCESS = {"cpu": 2.0 * GB, "cuda": 0.7 * GB}
"""Python with its libraries and the blocks that malloc keeps, or CUDA's context."""
_USABLE = 0.9
_ROWS = 12
"""Hypotheses or samples of one photo."""
_OFFERED = 16
"""Pieces that names and facts add to a prompt."""
_TOWER = 32
"""Values alive in an image tower for each value of its input."""
_KEPT = 1.4
"""Values that a backward pass needs for each input and output of a linear layer."""
_COPIES_OF_AN_ADAPTER, _COPIES_OF_LOGITS = 5, 4


class Pace(NamedTuple):
    photos: int
    """At once."""
    recomputes: bool = False
    """Whether a layer's activations are made again in the backward pass."""


@dataclass(frozen=True)
class Needs:
    """In bytes, for one process on one device."""

    name: str
    process: float
    weights: float
    adapter: float
    layers: int
    heads: int
    prompt: int
    """Its tokens, with those of the largest picture."""
    is_shared: bool
    tower: float
    """For a photo on the plain path. The rest is for a token."""
    layer: float
    between_layers: float
    keys_and_values: float
    logits: float

    def learning(self, captions: int, pieces: int, recomputes: bool) -> float:
        """For a photo."""
        rows, length = (1, captions * pieces) if self.is_shared else (captions, pieces)
        tokens = self.prompt + length
        layer = tokens * (self.layer + 4 * self.heads * tokens * self.is_shared)
        kept = self.layers * (tokens * self.between_layers if recomputes else layer)
        return rows * kept + 2 * layer + captions * pieces * self.logits + self.tower

    def writing(self, pieces: int) -> float:
        """For a photo. A cache doubles as it grows."""
        tokens = self.prompt * (1 if self.is_shared else _ROWS) + _ROWS * pieces
        return 2 * tokens * self.keys_and_values + self.prompt * self.layer + _ROWS * self.logits + self.tower

    def pace_of_learning(self, room: float, captions: int, pieces: int) -> Pace:
        spare = _USABLE * room - self.in_training
        if (photos := int(spare // self.learning(captions, pieces, False))) > 0:
            return Pace(photos)
        return Pace(max(int(spare // self.learning(captions, pieces, True)), 1), recomputes=True)

    def pace_of_writing(self, room: float, pieces: int) -> int:
        return max(int((_USABLE * room - self.in_training) // self.writing(pieces)), 1)

    def check(self, need: float, room: float) -> None:
        if need > room:
            raise InputError(
                f"{self.name}: needs at least {need / GB:.1f} GB of memory, and the device has "
                f"{room / GB:.1f} GB; give a smaller or quantised --base or a smaller --picture-size, or use "
                "a larger GPU."
            )

    @property
    def in_training(self) -> float:
        return self.process + self.weights + _COPIES_OF_AN_ADAPTER * self.adapter


@cache
def needs_of(base: Base, device: str, dtype: torch.dtype, is_shared: bool) -> Needs:
    model, text = skeleton_of(base), config_of(base).get_text_config()
    decoder, width, side = model.get_decoder(), dtype.itemsize, Pictures(base).side
    linear = [decoder.get_submodule(name).weight for name in linear_layers(base)]
    experts = [weight for weight in decoder.parameters() if weight.ndim == 3]
    sides = sum(sum(weight.shape) for weight in linear)
    active = getattr(text, "num_experts_per_tok", 1) * sum(sum(weight.shape[1:]) for weight in experts)
    shapes = ((side, side), (side, side * 3 // 4))
    inputs = max((inputs_of(base, [Image.new("RGB", own)]) for own in shapes), key=_tokens)
    layers, heads = text.num_hidden_layers, text.num_attention_heads
    head = getattr(text, "head_dim", None) or text.hidden_size // heads
    pixels = sum(own.numel() for name, own in inputs.items() if "pixel_values" in name)
    saved = sum(weight.numel() for weight in linear) * (width - _bits(base, 8 * width) / 8)
    return Needs(
        name=base.name,
        process=_PROCESS.get(device, 0),
        weights=width * sum(weight.numel() for weight in model.parameters()) - saved,
        adapter=4 * base.lora.rank * sides,
        layers=layers,
        heads=heads,
        prompt=_tokens(inputs) + _OFFERED,
        is_shared=is_shared,
        tower=0 if is_shared else _TOWER * width * pixels,
        layer=_KEPT * width * (sides + active) / layers,
        between_layers=width * text.hidden_size,
        keys_and_values=2 * width * layers * head * (getattr(text, "num_key_value_heads", None) or heads),
        logits=4 * _COPIES_OF_LOGITS * text.vocab_size,
    )


def _tokens(inputs: dict[str, torch.Tensor]) -> int:
    return inputs["input_ids"].shape[1]


def _bits(base: Base, usual: int) -> float:
    """Of a weight in the text model's linear layers, with its share of the scales."""
    if not (quantised := quantisation_of(base)):
        return usual
    return 0.5 + (quantised.get("bits") or (4 if quantised.get("load_in_4bit") else 8))


def room_on(device: torch.device, workers: int | None = None) -> float:
    """A GPU's memory less what other processes hold, or this process's share of the machine's."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) + _PROCESS["cuda"]
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # a container's limit, if it has one
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    workers = workers or int(os.environ.get("LOCAL_WORLD_SIZE", 0))  # Ray Train sets it
    return (total - RAY) / workers if workers else total
