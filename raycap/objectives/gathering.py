"""The rows of all workers, for a loss in which rows compete. In a process on its own they are its own."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def worker_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def worker_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def gather_rows(rows: Tensor) -> Tensor:
    """Every worker's rows, in the order of their ranks. All must have one shape. Gradients flow back."""
    return _GatherRows.apply(rows) if worker_count() > 1 else rows


def largest(number: int, device: torch.device) -> int:
    if worker_count() == 1:
        return number
    value = torch.tensor(number, device=device)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return int(value)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        parts = [rows.new_empty(rows.shape) for _ in range(worker_count())]
        dist.all_gather(parts, rows.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.chunk(worker_count())[worker_rank()]
