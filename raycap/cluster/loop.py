"""The one training loop, as a Ray Train worker runs it."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
import ray.train
import torch

from raycap.cluster.plan import NO_SLOTS, Slots
from raycap.errors import TrainingError
from raycap.runs.events import Event, Progress
from raycap.training.peers import average_in_place, worker_count
from raycap.training.steps import Terms

_PICTURES_PER_STAGE = 4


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

    def train(
        self,
        name: str,
        steps: int,
        batch_size: int,
        step: Callable[[pa.Table], Terms],
        picture: Callable[[int], None],
    ) -> None:
        """Call `step` on this worker's part of each batch of the named stream, and `picture` now and then."""
        self.emit(Progress(name, 0, steps))
        batches = self.batches(name, batch_size)
        log_every, picture_every = min(max(steps // 50, 1), 100), math.ceil(steps / _PICTURES_PER_STAGE)
        meter, done = _Meter(), 0
        for done, rows in enumerate(batches, start=1):
            meter.add(step, rows)
            if done % log_every == 0 or done == steps:
                terms = meter.means()
                _check_finite(name, done, terms)
                self.emit(Progress(name, done, steps, terms | meter.speeds(batch_size)))
                meter = _Meter()
            if done % picture_every == 0 or done == steps:
                picture(done)
                meter.resume()
        if done != steps:
            raise TrainingError(
                f"The {name} stream ended after {done} of {steps} batches; delete the feature cache."
            )


class _Meter:
    """Terms and times since the last log line. Terms stay on the device until they are asked for."""

    def __init__(self) -> None:
        self.terms: dict[str, list[torch.Tensor]] = defaultdict(list)
        self.steps, self.waiting, self.working = 0, 0.0, 0.0
        self.resume()

    def resume(self) -> None:
        self.clock = time.perf_counter()

    def add(self, step: Callable[[pa.Table], Terms], rows: pa.Table) -> None:
        arrived = time.perf_counter()
        self.waiting += arrived - self.clock
        for name, value in step(rows).items():
            self.terms[name].append(value.detach())
        self.resume()
        self.working += self.clock - arrived
        self.steps += 1

    def means(self) -> dict[str, float]:
        """Over steps and workers, so that all workers see a NaN together and none waits for another."""
        means = torch.stack([torch.stack(values).float().mean() for values in self.terms.values()])
        average_in_place([means])
        return dict(zip(self.terms, means.tolist(), strict=True))

    def speeds(self, batch_size: int) -> dict[str, float]:
        seconds = self.waiting + self.working
        return {
            "images_per_second": self.steps * batch_size / seconds,
            "data_wait_share": self.waiting / seconds,
        }


def _check_finite(stage: str, step: int, terms: dict[str, float]) -> None:
    for name, value in terms.items():
        if not math.isfinite(value):
            raise TrainingError(
                f"Stage {stage} diverged by step {step}: {name} is {value}. Earlier stages are kept; "
                "lower this stage's learning rate."
            )
