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
from raycap.training.peers import average_in_place, gather, worker_count
from raycap.training.steps import Terms

REVIEWS_PER_STAGE = 4
_STEPS_BETWEEN_LOOKS = 10
_SECONDS_ONCE_WARNED = 20.0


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
        start: int = 0,
        save: Callable[[int], None] | None = None,
        save_seconds: float = math.inf,
    ) -> None:
        """Call `step` on this worker's part of each batch of the named stream; the others now and then."""
        self.emit(Progress(name, start, steps))
        log_every, reviews = min(max(steps // 50, 1), 100), review_steps(steps)
        meter, alarm, done = _Meter(), _Alarm(save_seconds), start
        for done, rows in enumerate(self.batches(name, batch_size), start=start + 1):
            meter.add(step, rows)
            if done % log_every == 0 or done == steps:
                terms = meter.means()
                _check_finite(name, done, terms)
                self.emit(Progress(name, done, steps, terms | meter.speeds(batch_size)))
                meter = _Meter()
            if review := done in reviews:
                picture(done)
            if save and done < steps and (review or (done % _STEPS_BETWEEN_LOOKS == 0 and alarm.rings())):
                save(done)
                alarm.set()
            meter.resume()
        if done != steps:
            raise TrainingError(
                f"The {name} stream ended after {done} of {steps} batches; delete the feature cache."
            )


def review_steps(steps: int) -> list[int]:
    """The end of each quarter of a stage."""
    quarter = math.ceil(steps / REVIEWS_PER_STAGE)
    return [*range(quarter, steps, quarter), steps]


class _Alarm:
    """Says when a checkpoint is due: by the clock, and at once when a node gets notice that it will go."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.warned = seconds, False
        self.set()

    def set(self) -> None:
        self.due = time.monotonic() + min(self.seconds, _SECONDS_ONCE_WARNED if self.warned else math.inf)

    def rings(self) -> bool:
        """All workers ask together, and get one answer."""
        if not self.warned and ray.train.get_preemption_info():
            self.warned = True
            return True
        return gather([time.monotonic() >= self.due])[0]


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
        values = means.tolist()
        self.working += time.perf_counter() - self.clock  # a GPU has finished the last step only now
        return dict(zip(self.terms, values, strict=True))

    def speeds(self, batch_size: int) -> dict[str, float]:
        seconds = self.waiting + self.working
        return {
            "images_per_second": self.steps * batch_size / seconds,
            "data_wait_share": self.waiting / seconds,
        }


def _check_finite(stage: str, step: int, terms: dict[str, float]) -> None:
    for name, value in terms.items():
        if not math.isfinite(value):
            raise diverged(stage, step, f"{name} is {value}")


def diverged(stage: str, step: int, sign: str) -> TrainingError:
    return TrainingError(
        f"Stage {stage} diverged by step {step}: {sign}. Earlier stages and the last good checkpoint are "
        "kept; lower this stage's learning rate."
    )
