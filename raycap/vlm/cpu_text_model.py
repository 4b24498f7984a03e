"""Faster code with which a small Llama, such as SmolVLM's text model, writes captions on a CPU.

A step of a search multiplies few rows by each matrix. PyTorch then spends more time on bringing the matrix
into oneDNN's layout than on the product, so here each is kept in that layout. Layers that read the same
input are joined into one. It has no gradients, so training runs transformers' own code.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raycap.vlm.attention import Attend
from raycap.vlm.lora import LoraLinear

_MOST_BYTES = 1e9
"""Of a text model, since its weights are in memory twice."""
_USUAL_ROWS = 64
"""oneDNN chooses its layout for so many. It serves any other number too."""


def can_run(text_model: Any) -> bool:
    """Whether it is a small, plain Llama, on a processor for which oneDNN has kernels."""
    config, weights = text_model.config, list(text_model.parameters())
    if (
        config.model_type != "llama"
        or config.hidden_act != "silu"
        or config.attention_bias
        or config.mlp_bias
    ):
        return False
    if not (weights[0].is_cpu and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")):
        return False
    if weights[0].dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return False
    return sum(weight.nbytes for weight in weights) <= _MOST_BYTES


class CpuTextModel:
    def __init__(self, text_model: Any, lm_head: nn.Linear) -> None:
        self.rotary_embedding = text_model.rotary_emb
        self.blocks = [_Block(layer) for layer in text_model.layers]
        self.norm = text_model.norm
        self.lm_head = _packed(lm_head.weight, lm_head.bias)

    def read_adapter(self) -> None:
        """Call it before the first use, and whenever the adapter may have changed."""
        for block in self.blocks:
            for linear in (block.query_key_value, block.attention_output, block.gate_up, block.down):
                linear.read_adapter()

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def last_hidden(self, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """(batch, width): the state of each sequence's last token."""
        cos, sin = (values[:, :, None] for values in self.rotary_embedding(embeddings, positions))
        half = sin.shape[-1] // 2
        signed_sin = torch.cat([-sin[..., :half], sin[..., half:]], dim=-1)

        def rotate(heads: Tensor) -> Tensor:
            return torch.addcmul(heads * cos, heads.roll(half, dims=-1), signed_sin)

        hidden = embeddings
        for block in self.blocks:
            hidden = block.attention(hidden, rotate, attend).add_(hidden)
            if block is self.blocks[-1]:  # nothing reads the other tokens any more
                hidden = hidden[:, -1]
            hidden = block.mlp(hidden).add_(hidden)
        return self.norm(hidden)


class _Block:
    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.index, self.scale, self.head_width = attention.layer_idx, attention.scaling, attention.head_dim
        self.heads = attention.config.num_attention_heads
        self.key_heads = attention.config.num_key_value_heads

        self.attention_norm = layer.input_layernorm
        self.query_key_value = _JoinedLinear(attention.q_proj, attention.k_proj, attention.v_proj)
        self.attention_output = _JoinedLinear(attention.o_proj)
        self.mlp_norm = layer.post_attention_layernorm
        self.gate_up = _JoinedLinear(mlp.gate_proj, mlp.up_proj)
        self.down = _JoinedLinear(mlp.down_proj)

    def attention(self, hidden: Tensor, rotate: Callable[[Tensor], Tensor], attend: Attend) -> Tensor:
        # (batch, tokens, heads of all three kinds, head width)
        heads = self.query_key_value(_rms_norm(hidden, self.attention_norm)).unflatten(
            2, (-1, self.head_width)
        )
        rotated, values = rotate(heads[:, :, : -self.key_heads]), heads[:, :, -self.key_heads :]
        queries, keys = rotated.transpose(1, 2).split([self.heads, self.key_heads], dim=1)
        output = attend(self.index, queries, keys, values.transpose(1, 2), self.scale)
        return self.attention_output(output.transpose(1, 2).flatten(2))

    def mlp(self, hidden: Tensor) -> Tensor:
        gate, up = self.gate_up(_rms_norm(hidden, self.mlp_norm)).chunk(2, dim=-1)
        return self.down(F.silu(gate).mul_(up))


class _JoinedLinear:
    """Gives the outputs of several layers side by side.

    Their adapters stay apart from the weights, where bfloat16 would round much of them away.
    """

    def __init__(self, *layers: LoraLinear) -> None:
        self.layers = layers
        self.base = _packed(torch.cat([layer.weight for layer in layers]))
        self.adapter: tuple[Tensor, Tensor] | None = None

    @torch.no_grad()
    def read_adapter(self) -> None:
        dtype = self.layers[0].weight.dtype
        down = torch.cat([layer.down for layer in self.layers]).T
        up = torch.block_diag(*(layer.scale * layer.up.T for layer in self.layers))
        self.adapter = (down.to(dtype).contiguous(), up.to(dtype)) if up.any() else None

    def __call__(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2)
        outputs = self.base(rows)
        if self.adapter:
            down, up = self.adapter
            outputs.addmm_(rows @ down, up)
        return outputs.view(*inputs.shape[:-1], -1)


def _packed(weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """`F.linear` with this weight."""
    packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda rows: linear(rows, packed_weight, bias, "none", [], "")


def _rms_norm(hidden: Tensor, norm: Any) -> Tensor:
    return F.rms_norm(hidden, norm.weight.shape, norm.weight, norm.variance_epsilon)
