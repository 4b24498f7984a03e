"""Attention in which all captions of a photo share the keys and values of its prefix.

transformers still runs the text model's layers. Each layer hands its attention to the function that the
caller passed as `attend`, by way of transformers' `AttentionInterface`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
"""Takes a layer's index, its queries, keys and values as (batch, heads, tokens, width), and their scale."""

_IMPLEMENTATION = "raycap"
_SPARE_ENTRIES = 64
"""Of a new cache: enough for a sentence with three beams."""


def use_attend_argument(text_model: Any) -> None:
    """From now on, every call of the text model must pass `attend`."""
    from transformers import AttentionInterface

    AttentionInterface.register(_IMPLEMENTATION, _call_attend)
    text_model.config._attn_implementation = _IMPLEMENTATION


def _call_attend(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: object, **kwargs: Any
) -> tuple[Tensor, None]:
    output = kwargs["attend"](module.layer_idx, queries, keys, values, kwargs["scaling"])
    return output.transpose(1, 2), None


def masked(mask: Tensor) -> Attend:
    """With no cache. `mask` is (batch, queries, keys), and True where a query sees a key."""

    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        return _attention(queries, keys, values, mask[:, None], scale)

    return attend


class SharedCache:
    """One key-value cache for each photo: its prefix, and then every token that any of its rows has read.

    Nothing is copied when beams change places. A row only keeps a mask of the entries that it sees.
    """

    def __init__(self) -> None:
        self.layers: dict[int, Tensor] = {}  # each (keys and values, photos, heads, capacity, width)
        self.length = 0

    def prefill(self, attention_mask: Tensor) -> Attend:
        """Causal attention over the prefixes, which fills the cache. `attention_mask` is (photos, tokens)."""
        tokens = attention_mask.shape[1]
        causal_mask = attention_mask[:, None].expand(-1, tokens, -1).tril()
        self.length = tokens

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
            photos, heads, _, width = values.shape
            cached = values.new_zeros(2, photos, heads, tokens + _SPARE_ENTRIES, width)
            cached[0, :, :, :tokens], cached[1, :, :, :tokens] = keys, values
            self.layers[layer] = cached
            return _attention(queries, keys, values, causal_mask[:, None], scale, values.dtype)

        return attend

    def crop(self, length: int) -> None:
        self.length = length

    def extend(self, photo_of_row: Tensor, cache_mask: Tensor) -> tuple[Attend, Tensor]:
        """Attention for one more token in each row.

        `cache_mask` is (rows, length), and True for the entries that a row sees. It is returned extended.
        A photo's rows become the queries of one sequence, so the batch is (live photos, most rows of any).
        """
        live_photos, sequence, rows_of_photo = photo_of_row.unique(return_inverse=True, return_counts=True)
        query = _rank_in_group(sequence, rows_of_photo)  # (rows,): a row's place in its photo's sequence
        most_rows = int(rows_of_photo.max())

        new_entry = self.length + query  # (rows,)
        self.length += most_rows
        length = self.length
        cache_mask = F.pad(cache_mask, (0, length - cache_mask.shape[1]))
        cache_mask = cache_mask.scatter(1, new_entry[:, None], True)

        # An unused query sees everything, since one that saw nothing would be NaN.
        mask = cache_mask.new_ones(len(live_photos), most_rows, length)
        mask[sequence, query] = cache_mask

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
            cached = self._with_capacity(layer, length)
            cached[0, photo_of_row, :, new_entry] = keys[:, :, 0].to(cached.dtype)
            cached[1, photo_of_row, :, new_entry] = values[:, :, 0]
            cached = cached[:, :, :, :length]
            if len(live_photos) < cached.shape[1]:
                cached = cached[:, live_photos]

            _, heads, _, width = queries.shape
            by_photo = queries.new_zeros(len(live_photos), heads, most_rows, width)
            by_photo[sequence, :, query] = queries[:, :, 0]
            output = _attention(by_photo, cached[0], cached[1], mask[:, None], scale)
            return output[sequence, :, query][:, :, None]  # (rows, heads, 1, width)

        return attend, cache_mask

    def _with_capacity(self, layer: int, length: int) -> Tensor:
        """It about doubles when it is full."""
        if self.layers[layer].shape[3] < length:
            self.layers[layer] = F.pad(self.layers[layer], (0, 0, 0, length))
        return self.layers[layer]


def _rank_in_group(group: Tensor, group_sizes: Tensor) -> Tensor:
    """For each item, how many earlier items are in its group."""
    order = group.argsort(stable=True)
    group_starts = group_sizes.cumsum(0) - group_sizes
    rank = torch.empty_like(order)
    rank[order] = torch.arange(len(order), device=order.device) - group_starts[group[order]]
    return rank


def _attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    scale: float,
    cpu_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Grouped-query attention. `mask` is (batch, 1, queries, keys)."""
    if not queries.is_cpu:
        queries, keys = queries.to(values.dtype), keys.to(values.dtype)
        return F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)

    # At these lengths a CPU does plain products faster than the fused kernel. For a prompt's many queries,
    # those in bfloat16 take half the time again.
    batch, key_heads, _, width = keys.shape
    query_count = queries.shape[2]
    with torch.autocast("cpu", enabled=False):
        grouped_queries = (queries.to(cpu_dtype) * scale).reshape(batch, key_heads, -1, width)
        # (batch, key heads, query heads of a key head, queries, keys)
        scores = (grouped_queries @ keys.to(cpu_dtype).mT).unflatten(2, (-1, query_count))
        weights = (scores + torch.where(mask[:, :, None], 0.0, -torch.inf).to(cpu_dtype)).softmax(dim=-1)
        return (weights.flatten(2, 3) @ values.to(cpu_dtype)).view(queries.shape).to(values.dtype)
