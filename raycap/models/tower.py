"""SmolVLM's image tower on a CPU, where it is most of a caption's cost."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_ATTENTION = "raycap_tower"
_LARGEST_WEIGHT = 63  # AVX2 adds two products in 16 bits, which larger weights could overflow


def speed_up(tower: Any, may_round: bool) -> None:
    """For a tower that sees whole squares. `may_round` allows 8-bit products in place of float32."""
    from transformers import AttentionInterface

    if tower.dtype == torch.bfloat16:
        AttentionInterface.register(_ATTENTION, _head_by_head)
        tower.config._attn_implementation = _ATTENTION
    elif may_round and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        for name, layer in list(tower.encoder.named_modules()):
            if isinstance(layer, nn.Linear):
                tower.encoder.set_submodule(name, Int8Linear(layer))
        for block in tower.encoder.layers:
            block.mlp.activation_fn = nn.GELU()  # its tanh form is slower, and differs by under 0.001


@contextmanager
def without_blocks(tower: Any) -> Iterator[None]:
    """For a picture whose tokens only hold a place."""
    blocks, tower.encoder.layers = tower.encoder.layers, nn.ModuleList()
    try:
        yield
    finally:
        tower.encoder.layers = blocks


class Int8Linear(nn.Module):
    """Each token has its own scale. So a token of large values spoils no other, and no batch matters."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.bias = layer.bias
        self.scales = layer.weight.abs().amax(dim=1).clamp(min=1e-12) / _LARGEST_WEIGHT
        self.zeros = torch.zeros_like(self.scales, dtype=torch.long)
        whole = (layer.weight / self.scales[:, None]).round().to(torch.int8)
        self.packed = torch.ops.onednn.qlinear_prepack(whole, None)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2)
        scales = rows.amax(dim=1).maximum(-rows.amin(dim=1)).clamp(min=1e-12)[:, None] / 127
        whole = (rows / scales).round_().to(torch.int8).view(torch.uint8) ^ 128  # so 128 stands for 0
        outputs = torch.ops.onednn.qlinear_pointwise(
            whole, 1.0, 128, self.packed, self.scales, self.zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(self.bias, outputs, scales, out=outputs).unflatten(0, inputs.shape[:-1])


def _head_by_head(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: object, **options: Any
) -> tuple[Tensor, None]:
    """One head's scores fit into the processor's cache. Fused attention is slower in bfloat16."""
    queries = queries * options["scaling"]
    heads = zip(queries.flatten(0, 1), keys.flatten(0, 1), values.flatten(0, 1), strict=True)
    output = torch.stack([(query @ key.T).softmax(dim=1) @ value for query, key, value in heads])
    return output.view(queries.shape).transpose(1, 2), None
