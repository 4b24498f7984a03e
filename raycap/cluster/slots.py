"""Every slot that a job takes, planned in one place.

Trainers that take all CPUs leave Ray Data none, and then wait for a batch for ever. So a plan always
keeps some for readers, or fails at once.
"""

import ctypes
import math
import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, ValidationError

from raycap.errors import InputError
from raycap.settings import Precision, Settings, Share

READER_CPUS = 0.25
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_USEFUL_THREADS = 16
_BATCHES_IN_AN_ORDER = 4  # half of the default staleness
# Ray puts two shares of a half or less on one GPU, and NCCL refuses two workers on one device.
_LEAST_SHARE_OF_A_TRAINER = 9 / 16


class ClusterSettings(Settings):
    workers: PositiveInt | None = None
    """Training workers. By default one for each GPU, or one on CPUs. RAYCAP_WORKERS sets the default."""
    threads: PositiveInt | None = None
    """The most CPU threads of each worker. By default the workers share all cores."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes GPUs where the cluster has some that torch can use. RAYCAP_DEVICE sets the default."""
    precision: Precision = "auto"
    """`auto` mixes in bfloat16 where the hardware is fast at it."""
    retries: NonNegativeInt = 3
    """How often in a row to resume after a lost worker, with no checkpoint gained."""
    wait_minutes: NonNegativeFloat = 0.0
    """How long to wait for the autoscaler where nodes are lacking. RAYCAP_WAIT_MINUTES sets the default."""


def from_environment() -> dict[str, str]:
    """The defaults that a cluster's set-up gives all its commands."""
    values = {
        name: os.environ.get(f"RAYCAP_{name.upper()}") for name in ("workers", "device", "wait_minutes")
    }
    return {name: value for name, value in values.items() if value}


def cluster_settings(**given: object) -> ClusterSettings:
    """For a command that is no job. An option that was left out is None."""
    values = from_environment() | {name: value for name, value in given.items() if value is not None}
    try:
        return ClusterSettings.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"RAYCAP_{str(first['loc'][0]).upper()}: {first['msg']}.") from None


class PoolSettings(ClusterSettings):
    actors: NonNegativeInt | None = None
    """Completion actors, which all workers share. As far as CPUs are spare, by default one for each worker,
    or four on CPUs for each GPU worker. With 0, workers complete in their own process."""
    actor_gpus: Share = 0.0
    """The part of a GPU that each actor takes. With 0 they run on CPUs."""


class Node(NamedTuple):
    cpus: int
    gpus: int


@dataclass(frozen=True)
class Slots:
    """Equal processes. `cpus` is what each reserves; its threads may also use what readers leave idle."""

    count: int
    cpus: float
    gpus: float
    threads: int

    @property
    def placement(self) -> str:
        """GPUs exchange fastest within a node. On CPUs each worker wants a node's cores."""
        return "PACK" if self.gpus else "SPREAD"


NO_SLOTS = Slots(0, 0, 0, 1)


@dataclass(frozen=True)
class Plan:
    trainers: Slots
    readers: int
    extractors: Slots
    """They finish before the trainers start."""
    actors: Slots = NO_SLOTS
    threads_beside_actors: int = 1
    """A trainer's threads while the actors work."""
    hardware: str = ""
    """The GPUs' name, or why the job takes none of those that Ray counts."""
    gpu_memory: int = 0
    """Of the smallest of them, in bytes."""

    def describe(self) -> str:
        slots = self.trainers
        threads = f"{slots.threads} CPU thread{'s' * (slots.threads > 1)}"
        each = f"{slots.gpus:g} GPU" if slots.gpus else threads
        text = f"{slots.count} workers with {each} each" if slots.count > 1 else f"1 worker with {each}"
        text = f"{text} ({self.hardware})" if self.hardware else text
        actors = self.actors.count
        return f"{text}, and {actors} completion actor{'s' * (actors > 1)}" if actors else text


def demands(settings: ClusterSettings, jobs: int = 1) -> list[dict[str, float]]:
    """What to ask an autoscaler for, so that `jobs` plans fit. A worker's second CPU serves its readers."""
    workers, actors = settings.workers or 1, 0
    if isinstance(settings, PoolSettings) and not settings.actor_gpus:
        actors = workers if settings.actors is None else settings.actors
    worker: dict[str, float] = {"CPU": 2, "GPU": 1} if settings.device == "cuda" else {"CPU": 2}
    return [worker] * (jobs * workers) + [{"CPU": 1}] * (jobs * actors)


def plan_slots(nodes: Sequence[Node], settings: ClusterSettings, jobs: int = 1) -> Plan:
    """For one of `jobs` equal jobs that run at once."""
    if jobs > 1:
        actors = getattr(settings, "actors", None)
        together = {"workers": jobs * (settings.workers or 1)} | ({"actors": jobs * actors} if actors else {})
        plan = plan_slots(nodes, settings.model_copy(update=together))
        trainers, pool = (replace(slots, count=slots.count // jobs) for slots in (plan.trainers, plan.actors))
        return replace(plan, trainers=trainers, actors=pool, readers=max(plan.readers // jobs, 1))
    cpus, gpus = sum(node.cpus for node in nodes), sum(node.gpus for node in nodes)
    if settings.device == "cuda" and not gpus:
        raise InputError("--device is cuda, but the cluster has no GPU; add one, or give --device cpu.")
    on_gpus = gpus > 0 and settings.device != "cpu"
    workers = settings.workers or (gpus if on_gpus else 1)
    room = sum(min(node) for node in nodes) if on_gpus else cpus
    if workers > room:
        need = "a GPU and a CPU" if on_gpus else "a CPU"
        raise InputError(
            f"Each of {workers} workers needs {need}, and the cluster has room for {room}; "
            "lower --workers, or add nodes."
        )
    if on_gpus:
        threads = max(min(node.cpus // node.gpus for node in nodes if node.gpus), 1)
        threads = min(threads, settings.threads or threads)
        extractors = Slots(room, 1, 1, threads)
    else:
        widths = range(1, _MOST_USEFUL_THREADS + 1)
        fitting = [width for width in widths if sum(node.cpus // width for node in nodes) >= workers]
        threads = min(max(fitting), settings.threads or _MOST_USEFUL_THREADS)
        # Each extractor holds a backbone, so a large machine gets wider ones and not more of them.
        width = max(min(node.cpus for node in nodes if node.cpus) // 4, 1)
        extractors = Slots(sum(node.cpus // width for node in nodes), width, 0, width)
        if settings.threads:
            width = min(width, threads)
            extractors = Slots(min(workers * threads // width, extractors.count), width, 0, width)
    # Ray takes fractions only below 1.
    reserved = 1 - READER_CPUS if threads == 1 else 1 if on_gpus else threads - 1
    readers = min(int((cpus - workers * reserved) / READER_CPUS), 2 * workers if on_gpus else workers)
    plan = Plan(Slots(workers, reserved, int(on_gpus), threads), readers, extractors)
    if not isinstance(settings, PoolSettings):
        return plan
    return _with_actors(plan, cpus, gpus if on_gpus else 0, settings)


def _default_actors(trainers: Slots, cpus: int, share: float) -> int:
    """Completing a batch is about as much arithmetic as an update, so on equal hardware one actor keeps up.

    CPUs cannot keep up with a GPU. They get as many batches as a trainer orders at once.
    """
    count = min(trainers.count, cpus - trainers.count)
    if trainers.gpus and not share:
        return max(count, min(_BATCHES_IN_AN_ORDER * trainers.count, cpus // 2, cpus - trainers.count))
    return count


def _with_actors(plan: Plan, cpus: int, gpus: int, settings: PoolSettings) -> Plan:
    """An actor reserves as little as a reader. Its cores are those that the trainers give up for it."""
    trainers, share = plan.trainers, settings.actor_gpus
    if share and not gpus:
        raise InputError("--actor-gpus is above 0, but the job has no GPU; give --actor-gpus 0.")
    count = _default_actors(trainers, cpus, share) if settings.actors is None else settings.actors
    if not count:
        return plan
    room = int((cpus - trainers.count * trainers.cpus) / READER_CPUS) - 1
    if count > room:
        raise InputError(f"The cluster's CPUs have room for {room} completion actors; lower --actors.")
    if share and count > (gpus - trainers.count) * int(1 / share):  # too many for the spare GPUs
        beside_each = math.ceil(count / trainers.count)
        left = round(1 - beside_each * share, 4)
        if left <= 0:
            raise InputError(f"{count} actors leave the workers no GPU; lower --actors or --actor-gpus.")
        if trainers.count > 1 and left < _LEAST_SHARE_OF_A_TRAINER:
            left = _LEAST_SHARE_OF_A_TRAINER  # shares only place processes; they limit nobody's use
            share = math.floor((1 - left) / beside_each * 10_000) / 10_000  # Ray counts in these units
        trainers = replace(trainers, gpus=left)
    threads = 1 if share else max(trainers.threads * trainers.count // (2 * count), 1)
    beside = max(min(trainers.threads, (cpus - count * threads) // trainers.count), 1)
    actors = Slots(count, READER_CPUS, share, threads)
    return Plan(trainers, min(plan.readers, room + 1 - count), plan.extractors, actors, beside)


def take_slot(slots: Slots) -> None:
    """Fit a worker process to its slot."""
    import torch

    torch.set_num_threads(slots.threads)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large tensors; read at the first one
    if platform.libc_ver()[0] == "glibc":
        # By default glibc hands large blocks back to the kernel, and every step faults them in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
