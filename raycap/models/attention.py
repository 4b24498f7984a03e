"""Attention in which all captions of a photo share the keys and values of its prompt.

transformers runs the layers, and hands each layer's attention to the function given under `attend`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

NAME = "raycap"
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
"""From a layer's number, its queries, keys and values (batch, heads, tokens, width), and their scale."""


def take_over(decoder: Any) -> None:
    from transformers import AttentionInterface

    AttentionInterface.register(NAME, _delegated)
    decoder.config._attn_implementation = NAME


def _delegated(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: object, **options: Any
) -> tuple[Tensor, None]:
    output = options["attend"](module.layer_idx, queries, keys, values, options["scaling"])
    return output.transpose(1, 2), None


def within(visible: Tensor) -> Attend:
    """Each token attends to those that (batch, tokens, tokens) `visible` allows."""

    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        return _attention(queries, keys, values, visible[:, None], scale)

    return attend


class KeyValueCache:
    """For each photo, the keys and values of its prompt and then of every piece that any row has read.

    Nothing is copied when beams change places: a row only remembers which entries are its ancestors.
    """

    def __init__(self) -> None:
        self.layers: dict[int, Tensor] = {}  # (2, images, heads, capacity, width)
        self.length = 0

    def reading(self, present: Tensor) -> Attend:
        """For the prompts, of which (photos, tokens) `present` marks what is no padding."""
        visible = present[:, None].expand(-1, present.shape[1], -1).tril()[:, None]

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
            self.layers[layer], self.length = torch.stack([keys.to(values.dtype), values]), keys.shape[2]
            return _attention(queries, keys, values, visible, scale)

        return attend

    def extend(self, images: Tensor, visible: Tensor) -> tuple[Attend, Tensor]:
        """For one more piece in each row: its attention, and the (rows, entries) that rows see."""
        # Rows are laid out as (photos that still have rows, the most rows of any).
        photos, photo, counts = images.unique(return_inverse=True, return_counts=True)
        order = photo.argsort(stable=True)
        slot = torch.empty_like(order)
        starts = counts.cumsum(0) - counts
        slot[order] = torch.arange(len(order), device=order.device) - starts[photo[order]]
        slots, entry = int(counts.max()), self.length + slot
        self.length = length = self.length + slots

        visible = F.pad(visible, (0, length - visible.shape[1])).scatter(1, entry[:, None], True)
        mask = visible.new_ones(len(photos), slots, length)  # a slot that sees nothing would give NaN
        mask[photo, slot] = visible

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
            stored = self._with_room(layer, length)
            stored[0, images, :, entry] = keys[:, :, 0].to(stored.dtype)
            stored[1, images, :, entry] = values[:, :, 0]
            known = stored[:, :, :, :length]
            known = known if len(photos) == known.shape[1] else known[:, photos]
            asking = queries.new_zeros(len(photos), queries.shape[1], slots, queries.shape[3])
            asking[photo, :, slot] = queries[:, :, 0]
            return _attention(asking, known[0], known[1], mask[:, None], scale)[photo, :, slot][:, :, None]

        return attend, visible

    def _with_room(self, layer: int, length: int) -> Tensor:
        if self.layers[layer].shape[3] < length:
            self.layers[layer] = F.pad(self.layers[layer], (0, 0, 0, length))
        return self.layers[layer]


def _attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    if not queries.is_cpu:
        queries, keys = queries.to(values.dtype), keys.to(values.dtype)
        return F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)
    # At these lengths a CPU does plain products in float32 several times as fast as the fused kernel.
    tokens = queries.shape[2]
    with torch.autocast("cpu", enabled=False):
        grouped = (queries.float() * scale).reshape(*keys.shape[:2], -1, keys.shape[3])  # by shared keys
        scores = (grouped @ keys.float().mT).unflatten(2, (-1, tokens))
        weights = (scores + torch.where(mask[:, :, None], 0.0, -torch.inf)).softmax(dim=-1).flatten(2, 3)
        return (weights @ values.float()).view(queries.shape).to(values.dtype)
