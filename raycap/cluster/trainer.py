"""Run a program on the workers of one TorchTrainer, and bring its events to the driver."""

import ipaddress
import signal
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.torch import TorchConfig
from ray.util.queue import Queue

from raycap.cluster.network import use_rays_interface
from raycap.cluster.nodes import on_node
from raycap.cluster.peers import worker_count
from raycap.cluster.slots import NO_SLOTS, Plan, Slots, share_memory, take_slot
from raycap.cluster.streams import is_short, stream_dataset, whole_stream
from raycap.data.shards import Stream
from raycap.errors import (
    OUT_OF_MEMORY,
    RaycapError,
    TrainingError,
    WorkerLostError,
    is_full_disk,
    is_out_of_memory,
    own_words,
)
from raycap.home import cache, home
from raycap.locations import StorageError, Uri, remove
from raycap.runs.events import Event, Failed, Listen

_PREFETCH_BYTES_PER_WORKER = {"cpu": 128 << 20, "cuda": 2 << 30}
_RELAY_SECONDS = 0.5
_LONGEST_REASON = 200


@dataclass(frozen=True)
class Worker:
    """What a training program is told of the worker that it runs on."""

    device: torch.device
    rank: int
    emit: Listen
    """Sends an event to the driver. It does nothing on any rank but 0."""
    actors: Slots = NO_SLOTS
    threads_beside_actors: int = 1
    streams: Mapping[str, Stream] = field(default_factory=dict)
    """Those that it reads itself. Ray Data brings the others."""

    @contextmanager
    def beside_actors(self) -> Iterator[None]:
        """Use fewer threads in this block, to leave cores for the completion actors.

        torch's threads wait for one another, so all of them slow down if one has to share its core.
        """
        threads = torch.get_num_threads()
        torch.set_num_threads(self.threads_beside_actors)
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def batches(self, name: str, batch_size: int) -> Iterator[pa.Table]:
        """Yield this worker's part of each batch of the named stream."""
        if name in self.streams:
            return whole_stream(self.streams[name], batch_size)
        shard = ray.train.get_dataset_shard(name)
        return iter(shard.iter_batches(batch_size=batch_size // worker_count(), batch_format="pyarrow"))

    def has_notice(self) -> bool:
        """Return whether a node of the job is about to be preempted."""
        return bool(ray.train.get_preemption_info())


def fit(
    program: Callable[[Worker], None], streams: Mapping[str, Stream], plan: Plan, on_event: Listen
) -> None:
    """Run `program` on every worker of the plan, and pass its events to `on_event` on the driver.

    All stages of a job share one call, since each call costs half a minute of process starts and imports.
    Events travel by a queue: `ray.train.report` would make every worker wait for the controller's next poll.
    If `on_event` raises, the workers stop at their next event and the error is passed on.
    """
    events = Queue(actor_options=on_node())
    relay = _EventRelay(events, on_event)
    slots = plan.trainers

    # Ray Data starts several processes, which a lone worker's short stream does not repay.
    short_streams = {
        name: stream for name, stream in streams.items() if slots.count == 1 and is_short(stream)
    }
    long_streams = {name: stream for name, stream in streams.items() if name not in short_streams}

    def train_loop() -> None:
        _run_worker(program, short_streams, plan, events)

    with (
        _run_config() as run_config,
        tempfile.TemporaryDirectory() as rendezvous_folder,
        ThreadPoolExecutor(1) as executor,
    ):
        trainer = ray.train.torch.TorchTrainer(
            train_loop,
            scaling_config=_scaling_config(slots),
            torch_config=torch_config(Path(rendezvous_folder), on_gpus=bool(slots.gpus)),
            datasets={name: stream_dataset(stream, plan.readers) for name, stream in long_streams.items()},
            dataset_config=_data_config(slots),
            run_config=run_config,
        )
        interrupt_handler = signal.getsignal(signal.SIGINT)
        relaying = executor.submit(relay.run)
        try:
            trainer.fit()
        except ray.train.TrainingFailedError as error:
            relay.stop()
            relaying.result()
            with suppress(OSError):  # the log may lie on the disk that is full
                print(error)  # the workers' tracebacks belong in the log
            raise _training_error(error, relay.failures) from error
        except SystemExit:  # Train answers Ctrl-C by exiting with status 0
            raise KeyboardInterrupt from None
        finally:
            relay.stop()
            if signal.getsignal(signal.SIGINT) is not interrupt_handler:  # Train leaves its handler behind
                signal.signal(signal.SIGINT, interrupt_handler)
    relaying.result()
    events.shutdown()


def _run_worker(
    program: Callable[[Worker], None], streams: Mapping[str, Stream], plan: Plan, events: Queue
) -> None:
    take_slot(plan.trainers)
    context = ray.train.get_context()
    share_memory(context.get_local_world_size())
    rank = context.get_world_rank()

    def emit(event: Event) -> None:
        if rank == 0:
            events.put(event)

    device = ray.train.torch.get_device()
    try:
        program(Worker(device, rank, emit, plan.actors, plan.threads_beside_actors, streams))
    except StorageError:
        raise  # its node may have been cut off, so another try may succeed
    except RaycapError as error:
        events.put(Failed(own_words(error)))
        raise


class _EventRelay:
    """Passes the workers' events from the queue to a listener, on a thread of the driver."""

    def __init__(self, events: Queue, on_event: Listen) -> None:
        self.events = events
        self.on_event = on_event
        self.failures: list[str] = []
        """The messages of the `Failed` events, which the listener does not get."""
        self._stopped = threading.Event()

    def run(self) -> None:
        """Relay events until `stop` is called, and then those that are still in the queue."""
        try:
            while not self._stopped.wait(_RELAY_SECONDS):
                self._relay_waiting_events()
            self._relay_waiting_events()
        except BaseException:
            # A worker's next event then fails, which makes Train free all its slots.
            ray.kill(self.events.actor)
            raise

    def stop(self) -> None:
        self._stopped.set()

    def _relay_waiting_events(self) -> None:
        for event in self.events.get_nowait_batch(self.events.size()):
            if isinstance(event, Failed):
                self.failures.append(event.message)
            else:
                self.on_event(event)


def _training_error(error: Exception, failures: list[str]) -> TrainingError:
    """Turn Train's error into one for the user. Only a WorkerLostError is worth another try."""
    if failures:
        return TrainingError(failures[0])
    # Train reports a worker's error as text, so these two go by the text.
    if is_full_disk(error):
        return TrainingError(
            f"The disk is full: that of the run, or of {home()}. Free some space, and run the command again."
        )
    if is_out_of_memory(error):
        return TrainingError(OUT_OF_MEMORY)
    last_line = str(error).strip().rpartition("\n")[2].strip()
    first_sentence = last_line.partition(". ")[0].rstrip(".")
    return WorkerLostError(f"A worker failed: {first_sentence[:_LONGEST_REASON]}")


def _scaling_config(slots: Slots) -> "ray.train.ScalingConfig":
    return ray.train.ScalingConfig(
        num_workers=slots.count,
        use_gpu=bool(slots.gpus),
        resources_per_worker=slots.resources,
        placement_strategy=slots.placement,
    )


def _data_config(slots: Slots) -> "ray.train.DataConfig":
    options = ray.train.DataConfig.default_ingest_options()
    options.preserve_order = True
    prefetch_bytes = _PREFETCH_BYTES_PER_WORKER[slots.device] * slots.count
    options.resource_limits = ray.data.ExecutionResources.for_limits(object_store_memory=prefetch_bytes)
    # Splitting costs a process for each stream, so a single CPU worker reads its streams directly.
    is_split = slots.count > 1 or bool(slots.gpus)
    return ray.train.DataConfig(datasets_to_split="all" if is_split else [], execution_options=options)


@contextmanager
def _run_config() -> Iterator["ray.train.RunConfig"]:
    """Yield a RunConfig with which Train retries nothing, and delete Train's files afterwards.

    Retries are left to the driver, which alone can plan for fewer nodes and move the streams on.
    """
    folder = cache("train", uuid.uuid4().hex)  # Train would silently resume a run whose name it has seen
    file_system, path = folder.on_file_system() if isinstance(folder, Uri) else (None, str(folder))
    failures = ray.train.FailureConfig(max_failures=0, controller_failure_limit=1, max_preemption_failures=0)
    try:
        yield ray.train.RunConfig(
            name="raycap", storage_path=path, storage_filesystem=file_system, failure_config=failures
        )
    finally:
        with suppress(OSError, StorageError):
            remove(folder)


def torch_config(folder: Path, on_gpus: bool) -> TorchConfig:
    """Return how the workers set up their process group.

    On a cluster that is bound to loopback they meet through a file in `folder`, because torch's TCP store
    would listen on every interface.
    """
    if ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
        return _FileConfig(backend="nccl" if on_gpus else "gloo", file=str(folder / "rendezvous"))
    return _NetworkConfig()


@dataclass
class _NetworkConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _NetworkBackend


class _NetworkBackend(TorchConfig().backend_cls):  # type: ignore[misc]
    """Train's own set-up of the process group, on the interface by which Ray reaches each node."""

    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        worker_group.execute(use_rays_interface)
        super().on_start(worker_group, backend_config)


@dataclass
class _FileConfig(TorchConfig):
    backend: str = "gloo"
    file: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileBackend


class _FileBackend(Backend):
    """Sets up torch's process group through a FileStore."""

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: _FileConfig) -> None:
        world_size = len(worker_group)
        futures = [
            worker_group.execute_single_async(rank, _join_process_group, backend_config, rank, world_size)
            for rank in range(world_size)
        ]
        ray.get(futures)


def _join_process_group(config: _FileConfig, rank: int, world_size: int) -> None:
    store = dist.FileStore(config.file, world_size)
    timeout = timedelta(seconds=config.timeout_s)
    dist.init_process_group(config.backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
