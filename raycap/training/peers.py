"""Exchanges between training workers. In a process on its own each is the identity."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def worker_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def worker_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def average_in_place(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its mean over the workers, in one exchange."""
    if worker_count() > 1:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat)
        flat /= worker_count()
        for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))


def gather(values: list[T]) -> list[T]:
    """Every worker's values, on every worker."""
    if worker_count() == 1:
        return values
    parts: list[Any] = [None] * worker_count()
    dist.all_gather_object(parts, values)
    return [value for part in parts for value in part]


def wait_for_all() -> None:
    if worker_count() > 1:
        dist.barrier()
