"""Plans the CPUs and GPUs of every process that a job starts. One process's share is its slot.

Trainers that take all CPUs leave Ray Data none, and then wait for a batch for ever. So a plan always
keeps some for readers, or fails at once.
"""

import ctypes
import gc
import math
import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, ValidationError

from raycap.errors import InputError
from raycap.settings import Precision, Settings, Share
from raycap.text.phrases import counted

READER_CPUS = 0.25
"""What each Ray Data task that reads training rows reserves."""
# Parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_COLLECTIONS_BEFORE_A_FULL_ONE = 1000
"""A full garbage collection walks all of torch's objects. Importing transformers would cause several."""
_MOST_USEFUL_THREADS = 16
_BATCHES_SUBMITTED_AT_ONCE = 4  # by each trainer: half of the default staleness
_RAY_UNITS_PER_GPU = 10_000  # Ray counts resources in ten-thousandths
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
    """Return the defaults that RAYCAP_WORKERS, RAYCAP_DEVICE and RAYCAP_WAIT_MINUTES set."""
    defaults = {}
    for name in ("workers", "device", "wait_minutes"):
        value = os.environ.get(f"RAYCAP_{name.upper()}")
        if value:
            defaults[name] = value
    return defaults


def cluster_settings(**options: object) -> ClusterSettings:
    """Return the settings of a command that is not a training job. An option that is None was not given."""
    given = {name: value for name, value in options.items() if value is not None}
    try:
        return ClusterSettings.model_validate(from_environment() | given)
    except ValidationError as error:
        first_error = error.errors()[0]
        name = str(first_error["loc"][0])
        raise InputError(f"RAYCAP_{name.upper()}: {first_error['msg']}.") from None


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
    """The resources of a group of equal processes."""

    count: int
    cpus: float
    """What each process reserves from Ray."""
    gpus: float
    threads: int
    """Each process's torch threads. They may exceed `cpus`, and use what the readers leave idle."""

    @property
    def device(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def resources(self) -> dict[str, float]:
        """One process's bundle for a placement group."""
        if self.gpus:
            return {"CPU": self.cpus, "GPU": self.gpus}
        return {"CPU": self.cpus}

    @property
    def placement(self) -> str:
        """The placement strategy. GPUs communicate fastest within a node; CPU workers each want a node."""
        return "PACK" if self.gpus else "SPREAD"


NO_SLOTS = Slots(count=0, cpus=0, gpus=0, threads=1)


@dataclass(frozen=True)
class Plan:
    trainers: Slots
    readers: int
    """The number of Ray Data tasks that read training rows at once."""
    extractors: Slots
    """The actors that compute the photos' features. They finish before the trainers start."""
    actors: Slots = NO_SLOTS
    """The completion actors, which work while the trainers do."""
    threads_beside_actors: int = 1
    """A trainer's threads while the actors work."""
    hardware: str = ""
    """The GPUs' name, or why the job takes none of those that Ray counts."""
    gpu_memory: int = 0
    """The memory of the smallest GPU, in bytes."""

    def describe(self) -> str:
        trainers = self.trainers
        resources = f"{trainers.gpus:g} GPU" if trainers.gpus else counted(trainers.threads, "CPU thread")
        text = f"{counted(trainers.count, 'worker')} with {resources}"
        if trainers.count > 1:
            text += " each"
        if self.hardware:
            text += f" ({self.hardware})"
        if self.actors.count:
            text += f", and {counted(self.actors.count, 'completion actor')}"
        return text


def demands(settings: ClusterSettings, jobs: int = 1) -> list[dict[str, float]]:
    """Return the resource bundles to ask an autoscaler for, so that `jobs` such jobs fit at once."""
    workers = settings.workers or 1
    cpu_actors = 0
    if isinstance(settings, PoolSettings) and not settings.actor_gpus:
        cpu_actors = workers if settings.actors is None else settings.actors
    worker_bundle: dict[str, float] = {"CPU": 2}  # the second CPU is for the worker's readers
    if settings.device == "cuda":
        worker_bundle["GPU"] = 1
    actor_bundle: dict[str, float] = {"CPU": 1}
    return [worker_bundle] * (jobs * workers) + [actor_bundle] * (jobs * cpu_actors)


def plan_slots(nodes: Sequence[Node], settings: ClusterSettings, jobs: int = 1) -> Plan:
    """Plan one of `jobs` equal jobs that run at once. Raise an InputError if they do not fit the nodes."""
    if jobs > 1:
        return _plan_one_of_several(nodes, settings, jobs)
    cpus = sum(node.cpus for node in nodes)
    gpus = sum(node.gpus for node in nodes)
    if settings.device == "cuda" and not gpus:
        raise InputError("--device is cuda, but the cluster has no GPU; add one, or give --device cpu.")
    if settings.device == "cpu":
        gpus = 0
    plan = _plan_on_gpus(nodes, settings) if gpus else _plan_on_cpus(nodes, settings)
    if isinstance(settings, PoolSettings):
        return _with_actors(plan, cpus, gpus, settings)
    return plan


def _plan_one_of_several(nodes: Sequence[Node], settings: ClusterSettings, jobs: int) -> Plan:
    """Plan all jobs as if they were one, and take an equal share of that plan."""
    totals = {"workers": jobs * (settings.workers or 1)}
    actors = getattr(settings, "actors", None)
    if actors:
        totals["actors"] = jobs * actors
    joint = plan_slots(nodes, settings.model_copy(update=totals))
    return replace(
        joint,
        trainers=replace(joint.trainers, count=joint.trainers.count // jobs),
        actors=replace(joint.actors, count=joint.actors.count // jobs),
        readers=max(joint.readers // jobs, 1),
    )


def _plan_on_gpus(nodes: Sequence[Node], settings: ClusterSettings) -> Plan:
    workers = settings.workers or sum(node.gpus for node in nodes)
    most_workers = sum(min(node.cpus, node.gpus) for node in nodes)
    _check_room(workers, most_workers, "a GPU and a CPU")

    cpus_per_gpu = min(node.cpus // node.gpus for node in nodes if node.gpus)
    threads = max(cpus_per_gpu, 1)
    if settings.threads:
        threads = min(threads, settings.threads)
    reserved_cpus = 1 - READER_CPUS if threads == 1 else 1
    trainers = Slots(count=workers, cpus=reserved_cpus, gpus=1, threads=threads)

    readers = min(_room_for_readers(sum(node.cpus for node in nodes), trainers), 2 * workers)
    extractors = Slots(count=most_workers, cpus=1, gpus=1, threads=threads)
    return Plan(trainers, readers, extractors)


def _plan_on_cpus(nodes: Sequence[Node], settings: ClusterSettings) -> Plan:
    cpus = sum(node.cpus for node in nodes)
    workers = settings.workers or 1
    _check_room(workers, cpus, "a CPU")

    thread_counts = range(1, _MOST_USEFUL_THREADS + 1)
    threads = max(count for count in thread_counts if _processes_that_fit(nodes, count) >= workers)
    if settings.threads:
        threads = min(threads, settings.threads)
    # Each trainer leaves some CPU for a reader. Ray takes fractions only below 1.
    reserved_cpus = 1 - READER_CPUS if threads == 1 else threads - 1
    trainers = Slots(count=workers, cpus=reserved_cpus, gpus=0, threads=threads)

    readers = min(_room_for_readers(cpus, trainers), workers)
    return Plan(trainers, readers, _cpu_extractors(nodes, trainers, settings))


def _cpu_extractors(nodes: Sequence[Node], trainers: Slots, settings: ClusterSettings) -> Slots:
    # Each extractor holds a backbone, so a large machine gets more threads in each and not more of them.
    smallest_node_cpus = min(node.cpus for node in nodes if node.cpus)
    threads = max(smallest_node_cpus // 4, 1)
    count = _processes_that_fit(nodes, threads)
    if settings.threads:  # the user's limit on the trainers' threads holds for the extractors too
        threads = min(threads, trainers.threads)
        count = min(count, trainers.count * trainers.threads // threads)
    return Slots(count=count, cpus=threads, gpus=0, threads=threads)


def _check_room(workers: int, most_workers: int, need: str) -> None:
    if workers > most_workers:
        raise InputError(
            f"Each of {workers} workers needs {need}, and the cluster has room for {most_workers}; "
            "lower --workers, or add nodes."
        )


def _processes_that_fit(nodes: Sequence[Node], cpus_each: int) -> int:
    return sum(node.cpus // cpus_each for node in nodes)


def _room_for_readers(cpus: int, trainers: Slots) -> int:
    """Return how many readers fit into the CPUs that the trainers do not reserve."""
    return int((cpus - trainers.count * trainers.cpus) / READER_CPUS)


def _with_actors(plan: Plan, cpus: int, gpus: int, settings: PoolSettings) -> Plan:
    """Add completion actors to a plan.

    An actor reserves as little CPU as a reader does. It runs on cores that the trainers give up for it.
    """
    trainers = plan.trainers
    actor_gpus = settings.actor_gpus
    if actor_gpus and not gpus:
        raise InputError("--actor-gpus is above 0, but the job has no GPU; give --actor-gpus 0.")
    count = settings.actors
    if count is None:
        count = _default_actor_count(trainers, cpus, actor_gpus)
    if not count:
        return plan

    room = _room_for_readers(cpus, trainers)
    most_actors = room - 1  # one reader must remain
    if count > most_actors:
        raise InputError(f"The cluster's CPUs have room for {most_actors} completion actors; lower --actors.")

    if actor_gpus:
        actors_on_spare_gpus = (gpus - trainers.count) * int(1 / actor_gpus)
        if count > actors_on_spare_gpus:
            trainer_gpus, actor_gpus = _shared_gpu_fractions(trainers.count, count, actor_gpus)
            trainers = replace(trainers, gpus=trainer_gpus)

    # Actors on CPUs share half of the trainers' threads.
    actor_threads = 1 if actor_gpus else max(trainers.threads * trainers.count // (2 * count), 1)
    cpus_left_per_trainer = (cpus - count * actor_threads) // trainers.count
    return replace(
        plan,
        trainers=trainers,
        readers=min(plan.readers, room - count),
        actors=Slots(count=count, cpus=READER_CPUS, gpus=actor_gpus, threads=actor_threads),
        threads_beside_actors=max(min(trainers.threads, cpus_left_per_trainer), 1),
    )


def _default_actor_count(trainers: Slots, cpus: int, actor_gpus: float) -> int:
    """Choose the number of completion actors, as far as CPUs are spare.

    Completing a batch is about as much arithmetic as an update, so on equal hardware one actor keeps up
    with one trainer. A CPU cannot keep up with a GPU, so there each batch submitted at once gets an actor.
    """
    spare_cpus = cpus - trainers.count
    one_per_trainer = min(trainers.count, spare_cpus)
    if trainers.gpus and not actor_gpus:
        one_per_batch = min(_BATCHES_SUBMITTED_AT_ONCE * trainers.count, cpus // 2, spare_cpus)
        return max(one_per_trainer, one_per_batch)
    return one_per_trainer


def _shared_gpu_fractions(trainers: int, actors: int, actor_gpus: float) -> tuple[float, float]:
    """Return the fractions of a GPU that a trainer and an actor reserve when they must share GPUs."""
    actors_per_gpu = math.ceil(actors / trainers)
    trainer_gpus = round(1 - actors_per_gpu * actor_gpus, 4)
    if trainer_gpus <= 0:
        raise InputError(f"{actors} actors leave the workers no GPU; lower --actors or --actor-gpus.")
    if trainers > 1 and trainer_gpus < _LEAST_SHARE_OF_A_TRAINER:
        # A fraction only places a process and does not limit its use, so the actors lose nothing.
        trainer_gpus = _LEAST_SHARE_OF_A_TRAINER
        actor_units = math.floor((1 - trainer_gpus) / actors_per_gpu * _RAY_UNITS_PER_GPU)
        actor_gpus = actor_units / _RAY_UNITS_PER_GPU
    return trainer_gpus, actor_gpus


def most_on_this_node(slots: Slots) -> int:
    """Return how many of these processes Ray may have put on this node."""
    return min(slots.count, max(int((os.cpu_count() or 1) // slots.cpus), 1)) if slots.cpus else slots.count


def share_memory(local_workers: int) -> None:
    """Have the calling process plan its batches for one of so many shares of its node's memory."""
    os.environ["LOCAL_WORLD_SIZE"] = str(local_workers)


def take_slot(slots: Slots) -> None:
    """Set the calling process's threads to those of its slot, and tune its memory allocator."""
    import torch

    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _COLLECTIONS_BEFORE_A_FULL_ONE)
    torch.set_num_threads(slots.threads)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large tensors; read at the first one
    if platform.libc_ver()[0] == "glibc":
        # By default glibc hands large blocks back to the kernel, and every step faults them in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


@contextmanager
def borrowed_slot(slots: Slots) -> Iterator[None]:
    """Work as one of these processes for a while, and then give the freed memory back to the machine."""
    import torch

    threads = torch.get_num_threads()
    take_slot(slots)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        gc.collect()  # a network's layers may refer to themselves
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
