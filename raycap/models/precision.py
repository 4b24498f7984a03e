"""Mixed precision on any device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from raycap.settings import Precision


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    """Leave the block before an optimiser step: it keeps casts of the weights until it ends."""
    enabled = has_fast_bfloat16(device.type) if precision == "auto" else precision == "bfloat16"
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


@contextmanager
def lstm_precision(inputs: torch.Tensor) -> Iterator[torch.Tensor]:
    """Gives the inputs for `nn.LSTM`, which stays in float32 but on a CPU that is fast at bfloat16.

    Under any autocast cuDNN's takes float16, where unscaled gradients underflow. Other CPUs may have none.
    """
    if inputs.is_cpu and has_fast_bfloat16("cpu"):
        yield inputs
    else:
        with torch.autocast(inputs.device.type, enabled=False):
            yield inputs.float()


@cache
def has_fast_bfloat16(device_type: str) -> bool:
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device_type == "cpu" and bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())
