"""What a Ray Train worker gives the training loop: its device, its batches and its link to the driver."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
import ray.train
import torch

from raycap.cluster.plan import NO_SLOTS, Slots
from raycap.runs.events import Event
from raycap.training.loop import REVIEWS_PER_STAGE as REVIEWS_PER_STAGE
from raycap.training.peers import worker_count


@dataclass(frozen=True)
class Worker:
    device: torch.device
    rank: int
    emit: Callable[[Event], None]
    """Tells the driver. It does nothing on any worker but the first."""
    actors: Slots = NO_SLOTS
    threads_beside_actors: int = 1

    @contextmanager
    def beside_actors(self) -> Iterator[None]:
        """Leave them their cores: threads that wait for one another crawl on a shared core."""
        threads = torch.get_num_threads()
        torch.set_num_threads(self.threads_beside_actors)
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def batches(self, name: str, batch_size: int) -> Iterator[pa.Table]:
        """This worker's part of each batch of the named stream."""
        shard = ray.train.get_dataset_shard(name)
        return iter(shard.iter_batches(batch_size=batch_size // worker_count(), batch_format="pyarrow"))

    def has_notice(self) -> bool:
        """Whether a node of the job has been told that it will go."""
        return bool(ray.train.get_preemption_info())
