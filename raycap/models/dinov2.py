"""DINOv2 from its authors' repositories, run by timm at any picture size."""

import re
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from raycap.models.settings import DINOV2_SIZES

ARCHITECTURES = {name: f"vit_{size}_patch14_dinov2" for name, size in DINOV2_SIZES.items()}
_RENAMED = (
    (r"embeddings\.position_embeddings", "pos_embed"),
    (r"embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"embeddings\.", ""),
    (r"encoder\.layer", "blocks"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"attention\.attention", "attn"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"layernorm", "norm"),
)


def timm_weights(file: Path) -> dict[str, Tensor]:
    """The weights of a `transformers` checkpoint, under timm's names."""
    weights = {}
    for name, value in load_file(file).items():
        for old, new in _RENAMED:
            name = re.sub(old, new, name)
        weights[name] = value
    for name in [name for name in weights if ".query." in name]:
        parts = [weights.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        weights[name.replace("query", "qkv")] = torch.cat(parts)
    del weights["mask_token"]
    return weights
