"""Average gradients over the workers while the backward pass is still running."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from raycap.training.peers import worker_count

BUCKET_BYTES = 25 << 20


@contextmanager
def averaging(parameters: Sequence[Tensor]) -> Iterator[None]:
    """After a backward pass in this block each parameter has its mean gradient, which is zero if unused.

    A bucket is sent once its gradients are there and all buckets before it have gone. So all workers send
    in one order, even where one of them leaves a parameter unused.
    """
    buckets = _buckets(parameters) if worker_count() > 1 else []
    waiting, sent = (
        [{id(parameter) for parameter in bucket} for bucket in buckets],
        list[tuple[Tensor, Any]](),
    )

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
