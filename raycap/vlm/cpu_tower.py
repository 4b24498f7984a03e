"""Faster code for SmolVLM's vision tower on a CPU, where it is most of a caption's cost."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

_IMPLEMENTATION = "raycap_tower"
_LARGEST_INPUT = 126
"""A scale that bfloat16 has rounded down could take 127 to 128."""
_ZERO_POINT = 128
"""Of the inputs, which oneDNN wants unsigned."""


def speed_up(tower: Any, may_use_int8: bool) -> None:
    """For a tower that sees whole squares, and so needs no attention mask."""
    from transformers import AttentionInterface

    # The patches' convolution leaves its output channel by channel, and every sum would keep that layout.
    tower.embeddings.register_forward_hook(lambda module, inputs, output: output.contiguous())
    if tower.dtype == torch.bfloat16:
        AttentionInterface.register(_IMPLEMENTATION, _attention_head_by_head)
        tower.config._attn_implementation = _IMPLEMENTATION
    if may_use_int8 and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        for name, layer in list(tower.encoder.named_modules()):
            if isinstance(layer, nn.Linear):
                tower.encoder.set_submodule(name, Int8Linear(layer))
        for block in tower.encoder.layers:
            block.mlp.activation_fn = nn.GELU()  # its tanh form is slower, and differs by under 0.001


@contextmanager
def without_blocks(tower: Any) -> Iterator[None]:
    """Skips the transformer blocks, for a picture whose tokens only hold a place."""
    blocks = tower.encoder.layers
    tower.encoder.layers = nn.ModuleList()
    try:
        yield
    finally:
        tower.encoder.layers = blocks


class Int8Linear(nn.Module):
    """Dynamic quantisation with a scale for each output channel, and one for each token.

    So a token with large values spoils no other, and no result depends on its batch.
    """

    def __init__(self, layer: nn.Linear, largest_weight: int | None = None) -> None:
        super().__init__()
        self.bias = layer.bias
        largest_weight = largest_weight or _largest_safe_weight()
        self.weight_scales = _largest_magnitudes(layer.weight)[:, 0].float() / largest_weight
        self.weight_zero_points = torch.zeros_like(self.weight_scales, dtype=torch.long)
        quantised = (layer.weight / self.weight_scales[:, None]).round_().to(torch.int8)
        self.packed_weight = torch.ops.onednn.qlinear_prepack(quantised, None)

    def forward(self, inputs: Tensor) -> Tensor:
        tokens = inputs.flatten(0, -2)
        token_scales = _largest_magnitudes(tokens) / _LARGEST_INPUT
        signed = (tokens / token_scales).round_().to(torch.int8)
        unsigned = signed.view(torch.uint8).bitwise_xor_(_ZERO_POINT)  # flipping the top bit adds 128

        outputs = torch.ops.onednn.qlinear_pointwise(
            unsigned,
            x_scale=1.0,
            x_zero_point=_ZERO_POINT,
            qw=self.packed_weight,
            w_scale=self.weight_scales,
            w_zero_point=self.weight_zero_points,
            bias=None,
            output_scale=1.0,
            output_zero_point=0,
            output_dtype=inputs.dtype,
            post_op_name="none",
            post_op_args=[],
            post_op_algorithm="",
        )
        return torch.addcmul(self.bias, outputs, token_scales, out=outputs).unflatten(0, inputs.shape[:-1])


def _largest_magnitudes(rows: Tensor) -> Tensor:
    """(rows, 1), and above 0."""
    # Without its sign bit, a float sorts as its bits do. Integers need no conversion and no test for NaN.
    integer = torch.int16 if rows.dtype == torch.bfloat16 else torch.int32
    magnitudes = rows.view(integer) & torch.iinfo(integer).max
    return magnitudes.amax(dim=1, keepdim=True).view(rows.dtype).clamp(min=1e-12)


@cache
@torch.no_grad()
def _largest_safe_weight() -> int:
    """Without VNNI two products are added in 16 bits, which weights of 8 bits could overflow.

    The largest sums are tried, since ONEDNN_MAX_CPU_ISA can keep oneDNN from a processor's VNNI.
    """
    width = 256
    ones = torch.ones(width, width)
    with torch.random.fork_rng(devices=[]):  # the seed's numbers are left for the adapter
        layer = nn.Linear(width, width)
    layer.weight, layer.bias = nn.Parameter(ones), nn.Parameter(torch.zeros(width))
    sums = Int8Linear(layer, largest_weight=127)(ones)
    return 127 if torch.allclose(sums, width * ones, rtol=0.01) else 63


def _attention_head_by_head(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: object, **kwargs: Any
) -> tuple[Tensor, None]:
    """One head's scores fit into the processor's cache. Fused attention is slower in bfloat16."""
    queries = queries * kwargs["scaling"]
    heads = zip(queries.flatten(0, 1), keys.flatten(0, 1), values.flatten(0, 1), strict=True)
    output = torch.stack([(query @ key.T).softmax(dim=1) @ value for query, key, value in heads])
    return output.view(queries.shape).transpose(1, 2), None
