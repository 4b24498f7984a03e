"""Mixed precision on any device."""

from functools import cache

import torch

from raycap.settings import Precision


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    """Leave the block before an optimiser step: it keeps casts of the weights until it ends."""
    enabled = _has_fast_bfloat16(device.type) if precision == "auto" else precision == "bfloat16"
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


@cache
def _has_fast_bfloat16(device_type: str) -> bool:
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device_type == "cpu" and bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())
