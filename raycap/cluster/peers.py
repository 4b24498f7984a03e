"""Exchanges between training workers. In a process on its own each is the identity."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
_LONGEST_WAIT = timedelta(days=7)  # Ray Train ends the wait as soon as a worker dies


BUCKET_BYTES = 25 << 20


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


@contextmanager
def averaging(parameters: Sequence[Tensor]) -> Iterator[None]:
    """After a backward pass in this block each parameter has its mean gradient, which is zero if unused.

    A bucket is sent once its gradients are there and all buckets before it have gone. So all workers send
    in one order, even where one of them leaves a parameter unused.
    """
    buckets = _buckets(parameters) if worker_count() > 1 else []
    waiting = [{id(parameter) for parameter in bucket} for bucket in buckets]
    sent: list[tuple[Tensor, Any]] = []

    def send_next() -> None:
        flat = torch.cat([_gradient(parameter).flatten() for parameter in buckets[len(sent)]])
        sent.append((flat, dist.all_reduce(flat, async_op=True)))

    def arrived(parameter: Tensor) -> None:
        for own in waiting:
            own.discard(id(parameter))
        while len(sent) < len(buckets) and not waiting[len(sent)]:
            send_next()

    with ExitStack() as hooks:
        for parameter in parameters if buckets else ():
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(arrived))
        yield
    while len(sent) < len(buckets):
        send_next()
    for bucket, (flat, work) in zip(buckets, sent, strict=True):
        work.wait()
        means = (flat / worker_count()).split([parameter.numel() for parameter in bucket])
        for parameter, mean in zip(bucket, means, strict=True):
            _gradient(parameter).copy_(mean.view(parameter.shape))
    for parameter in parameters:
        _gradient(parameter)


def _gradient(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def _buckets(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    """From the last parameter to the first, which is about the order of a backward pass."""
    buckets, room = list[list[Tensor]](), 0
    for parameter in reversed(parameters):
        if room <= 0:
            buckets.append([])
            room = BUCKET_BYTES
        buckets[-1].append(parameter)
        room -= parameter.nbytes
    return buckets
