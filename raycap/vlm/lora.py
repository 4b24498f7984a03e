"""A LoRA adapter (Hu et al. 2021) on the linear layers of a text model.

Its weights have peft's names and peft's random start, so peft can merge them for an export. peft itself
would add a second to the start of every command, most of it for importing quantisation libraries.
"""

import math
from collections.abc import Collection

import torch.nn.functional as F
from torch import Tensor, nn

from raycap.vlm.settings import LoraSettings


class LoraLinear(nn.Module):
    """base_layer(x) + scale * up(down(x)). The base layer may be a quantised one."""

    def __init__(self, base_layer: nn.Linear, settings: LoraSettings) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.scale = settings.alpha / settings.rank

        # In float32 whatever the base's precision, since bfloat16 would round small updates away.
        down = nn.Linear(base_layer.in_features, settings.rank, bias=False)
        up = nn.Linear(settings.rank, base_layer.out_features, bias=False)
        nn.init.kaiming_uniform_(down.weight, a=math.sqrt(5))
        nn.init.zeros_(up.weight)
        self.lora_A = nn.ModuleDict({"default": down}).to(base_layer.weight.device)
        self.lora_B = nn.ModuleDict({"default": up}).to(base_layer.weight.device)

    @property
    def weight(self) -> Tensor:
        """Some families ask a layer's weight for its type or its device."""
        return self.base_layer.weight

    @property
    def down(self) -> Tensor:
        """(rank, inputs)"""
        return self.lora_A.get_parameter("default.weight")

    @property
    def up(self) -> Tensor:
        """(outputs, rank)"""
        return self.lora_B.get_parameter("default.weight")

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2)
        outputs = self.base_layer(rows)
        if type(self.base_layer) is not nn.Linear:  # a quantised layer's output may not be changed in place
            outputs = outputs.clone()
        low_rank = F.linear(rows, self.down).to(outputs.dtype)
        outputs.addmm_(low_rank, self.up.T.to(outputs.dtype), alpha=self.scale)
        return outputs.view(*inputs.shape[:-1], -1)


def add_adapter(text_model: nn.Module, layer_names: Collection[str], settings: LoraSettings) -> None:
    """It changes no output until it has learnt."""
    for name, layer in list(text_model.named_modules()):
        if name in layer_names:
            text_model.set_submodule(name, LoraLinear(layer, settings))
