"""Exchanges between training workers. In a process on its own each is the identity."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from raycap.objectives.gathering import worker_count as worker_count
from raycap.objectives.gathering import worker_rank as worker_rank

T = TypeVar("T")
_LONGEST_WAIT = timedelta(days=7)  # Ray Train ends the wait as soon as a worker dies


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
    """However long another worker takes. A barrier alone fails after the group's timeout, half an hour."""
    if (count := worker_count()) == 1:
        return
    assert dist.group.WORLD
    store = dist.group.WORLD.get_group_store()
    meeting, earlier = divmod(store.add("raycap/arrivals", 1) - 1, count)
    if earlier == count - 1:
        store.set(f"raycap/met/{meeting}", "yes")
    store.wait([f"raycap/met/{meeting}"], _LONGEST_WAIT)
    dist.barrier()  # the first worker serves the store, and must not leave before all have read it
