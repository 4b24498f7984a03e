"""The one training loop: sum the terms, update, log, review and save. It needs no Ray."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torch import Tensor, nn

from raycap.cluster.peers import average_in_place, averaging, gather
from raycap.engine.settings import DecayedSchedule, PartialSchedule, Schedule
from raycap.errors import TrainingError
from raycap.models.captioner import Captioner
from raycap.runs.events import REVIEWS_PER_STAGE

_MAX_GRADIENT_NORM = 5.0
Logged = dict[str, Tensor]
Step = Callable[..., Logged]
"""Makes a stage's updates for one batch from each of its sources."""
Autocast = Callable[[], torch.autocast]

_STEPS_BETWEEN_LOOKS = 10
_SECONDS_ONCE_WARNED = 20.0


class Learner:
    """`descend` averages its gradients over the workers.

    DistributedDataParallel expects one forward pass for each backward pass and a gradient for every
    parameter. A turbo step gives it neither.
    """

    def __init__(
        self, network: nn.Module, optimiser: torch.optim.Optimizer, pace: Callable[[int], float], clip: bool
    ) -> None:
        self.network, self.optimiser, self.clip = network, optimiser, clip
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, pace)

    @classmethod
    def of(cls, network: nn.Module, schedule: Schedule) -> "Learner":
        if isinstance(schedule, PartialSchedule) and isinstance(network, Captioner) and network.tied:
            return cls.with_embeddings(network, schedule)
        assert isinstance(schedule, DecayedSchedule)
        return cls.cosine(network, schedule)

    @classmethod
    def cosine(cls, network: nn.Module, schedule: DecayedSchedule, updates_per_step: int = 1) -> "Learner":
        """AdamW with clipping, a warm-up over a twentieth of the stage, and a cosine decay."""
        rate, decay = schedule.learning_rate, schedule.weight_decay
        optimiser = torch.optim.AdamW(network.parameters(), rate, weight_decay=decay, fused=True)
        return cls(network, optimiser, _cosine(schedule.steps * updates_per_step), clip=True)

    @classmethod
    def with_embeddings(cls, captioner: Captioner, schedule: PartialSchedule) -> "Learner":
        """PS3 lets tied embeddings learn too, more slowly and without decay."""
        embeddings, rate = captioner.embedding.weight, schedule.learning_rate
        embeddings.requires_grad_(schedule.embedding_speed > 0)
        groups: list[dict[str, Any]] = [
            {"params": [parameter for parameter in captioner.parameters() if parameter is not embeddings]},
            {"params": [embeddings], "lr": rate * schedule.embedding_speed, "weight_decay": 0.0},
        ]
        if schedule.optimiser == "sgd":
            sgd = torch.optim.SGD(groups, rate, momentum=0.9, weight_decay=schedule.weight_decay)
            return cls(captioner, sgd, lambda update: 1 - update / schedule.steps, clip=True)
        adamw = torch.optim.AdamW(groups, rate, weight_decay=schedule.weight_decay, fused=True)
        return cls(captioner, adamw, _cosine(schedule.steps), clip=True)

    def state_dict(self) -> dict[str, Any]:
        return {"optimiser": self.optimiser.state_dict(), "schedule": self.schedule.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Also after a trip through JSON, whose keys are text."""
        moments = {int(number): part for number, part in state["optimiser"]["state"].items()}
        self.optimiser.load_state_dict(state["optimiser"] | {"state": moments})
        for parameter, own in self.optimiser.state.items():
            # Files are contiguous, and a fused update pairs channels-last weights and moments by offset.
            for name in [name for name, part in own.items() if part.ndim == 4]:
                own[name] = torch.empty_like(parameter).copy_(own[name])
        self.schedule.load_state_dict(state["schedule"])

    def apply_gradients(self) -> None:
        if statistics := [buffer for buffer in self.network.buffers() if buffer.is_floating_point()]:
            average_in_place(statistics)
        if self.clip:
            nn.utils.clip_grad_norm_(self.parameters, _MAX_GRADIENT_NORM)
        self.optimiser.step()
        self.schedule.step()
        self.optimiser.zero_grad()


def _cosine(updates: int) -> Callable[[int], float]:
    warm_up = max(updates // 20, 1)
    return lambda update: min((update + 1) / warm_up, (1 + math.cos(math.pi * update / updates)) / 2)


def descend(loss: Tensor, *learners: Learner) -> None:
    """Update these learners on one loss. No other weight gets a gradient."""
    parameters = [parameter for learner in learners for parameter in learner.parameters]
    with averaging(parameters):
        loss.backward(inputs=parameters)
    for learner in learners:
        learner.apply_gradients()


def learners_in(step: object, prefix: str = "") -> Iterator[tuple[str, Learner]]:
    """A step's learners, and those of the steps inside it. Beside the networks they are all its state."""
    for name, part in vars(step).items():
        if isinstance(part, Learner):
            yield prefix + name, part
        elif isinstance(part, Learning):
            yield from learners_in(part, f"{prefix}{name}.")


class Learning:
    """A step that another step may hold."""


class Loss(NamedTuple):
    value: Tensor
    """A mean over photos."""
    logged: Logged
    covered: float = 1.0
    """The share of the batch's photos that it could use."""


class Summand(NamedTuple):
    loss: Callable[..., Loss]
    reads: Sequence[int]
    """The places of its batches among the step's."""
    photos: int
    """In a batch as the settings ask for it, however it is rounded for the workers."""


@dataclass
class SummedStep:
    """One update on the mean loss over all photos of all terms, whose gradients add up part by part."""

    summands: Sequence[Summand]
    learner: Learner
    autocast: Autocast
    at_once: int
    """Photos in a part. A term's first batch is cut into parts, and it gets any other whole."""

    def __call__(self, *batches: Any) -> Logged:
        read = [(term, [batches[place] for place in term.reads]) for term in self.summands]
        parts = [
            (term, part.photos / first.photos, (part, *others))
            for term, (first, *others) in read
            for part in first.parts(self.at_once)
        ]
        parameters, everything, total = self.learner.parameters, 0.0, []
        logged: dict[int, Logged] = defaultdict(dict)
        for left, (term, share, given) in zip(range(len(parts), 0, -1), parts, strict=True):
            with self.autocast():
                loss = term.loss(*given)
            everything += (photos := term.photos * share * loss.covered)
            total.append(loss.value.detach() * photos)
            own = logged[id(term)]
            own |= {name: own.get(name, 0) + share * value.detach() for name, value in loss.logged.items()}
            if left > 1:
                (loss.value * photos).backward(inputs=parameters)
        everything = everything or 1.0
        for gradient in (one.grad for one in parameters if one.grad is not None):
            gradient /= everything
        descend(loss.value * (photos / everything), self.learner)
        terms = {name: value for own in logged.values() for name, value in own.items()}
        return terms | {"loss": torch.stack(total).sum() / everything} if len(logged) > 1 else terms


class Alarm:
    """Says when a checkpoint is due: by the clock, and at once when a node gets notice that it will go."""

    def __init__(self, seconds: float, has_notice: Callable[[], bool]) -> None:
        self.seconds, self.has_notice, self.warned = seconds, has_notice, False
        self.set()

    def set(self) -> None:
        self.due = time.monotonic() + min(self.seconds, _SECONDS_ONCE_WARNED if self.warned else math.inf)

    def rings(self) -> bool:
        """All workers ask together, and get one answer."""
        if not self.warned and self.has_notice():
            self.warned = True
            return True
        return gather([time.monotonic() >= self.due])[0]


@dataclass(frozen=True)
class TrainingLoop:
    name: str
    steps: int
    batch_size: int
    step: Callable[[pa.Table], Logged]
    log: Callable[[int, dict[str, float]], None]
    review: Callable[[int], None]
    save: Callable[[int], None]
    alarm: Alarm

    def run(self, batches: Iterable[pa.Table], start: int = 0) -> None:
        """`batches` are this worker's part of each batch after the first `start`."""
        self.log(start, {})
        log_every, reviews = min(max(self.steps // 50, 1), 100), review_steps(self.steps)
        meter, done = _Meter(), start
        for done, rows in enumerate(batches, start=start + 1):
            meter.add(self.step, rows)
            if done % log_every == 0 or done == self.steps:
                means = meter.means()
                _check_finite(self.name, done, means)
                self.log(done, means | meter.speeds(self.batch_size))
                meter = _Meter()
            if done in reviews:
                self.review(done)
            looks = done % _STEPS_BETWEEN_LOOKS == 0
            if done < self.steps and (done in reviews or (looks and self.alarm.rings())):
                self.save(done)
                self.alarm.set()
            meter.resume()
        if done != self.steps:
            raise TrainingError(
                f"The {self.name} stream ended after {done} of {self.steps} batches; "
                "delete the feature cache."
            )


def review_steps(steps: int) -> list[int]:
    """The end of each quarter of a stage."""
    quarter = math.ceil(steps / REVIEWS_PER_STAGE)
    return [*range(quarter, steps, quarter), steps]


class _Meter:
    """Terms and times since the last log line. Terms stay on the device until they are asked for."""

    def __init__(self) -> None:
        self.terms: dict[str, list[torch.Tensor]] = defaultdict(list)
        self.steps, self.waiting, self.working = 0, 0.0, 0.0
        self.resume()

    def resume(self) -> None:
        self.clock = time.perf_counter()

    def add(self, step: Callable[[pa.Table], Logged], rows: pa.Table) -> None:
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
        photos = self.steps * batch_size
        return {"images_per_second": photos / seconds, "data_wait_share": self.waiting / seconds}


def _check_finite(stage: str, step: int, terms: Mapping[str, float]) -> None:
    for name, value in terms.items():
        if not math.isfinite(value):
            raise diverged(stage, step, f"{name} is {value}")


def diverged(stage: str, step: int, sign: str) -> TrainingError:
    return TrainingError(
        f"Stage {stage} diverged by step {step}: {sign}. Earlier stages and the last good checkpoint are "
        "kept; lower this stage's learning rate."
    )
