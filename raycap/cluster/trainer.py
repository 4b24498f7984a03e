"""Run a program on the workers of one TorchTrainer, and bring its events to the driver."""

import signal
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import ray
import ray.train
import ray.train.torch
from ray.util.queue import Queue

from raycap.cluster.failures import is_full_disk, own_words
from raycap.cluster.loop import Worker
from raycap.cluster.nodes import on_node
from raycap.cluster.plan import Plan
from raycap.cluster.process import take_slot
from raycap.cluster.rendezvous import torch_config
from raycap.cluster.streams import stream_dataset
from raycap.data.stream import Stream
from raycap.errors import RaycapError, TrainingError, WorkerLostError
from raycap.locations import Uri, remove
from raycap.runs.events import Event, Failed
from raycap.runs.home import cache, home

_PREFETCH_BYTES = {"cpu": 128 << 20, "gpu": 2 << 30}


def fit(
    program: Callable[[Worker], None],
    streams: Mapping[str, Stream],
    plan: Plan,
    on_event: Callable[[Event], None],
) -> None:
    """All stages share one `fit()`, since each costs half a minute of process starts and imports.

    Events take a queue: `ray.train.report` would make every worker wait for the controller's next poll.
    If `on_event` raises, the workers stop at their next event and the error is passed on.
    """
    events = Queue(actor_options=on_node())
    slots = plan.trainers

    def work() -> None:
        take_slot(slots)
        rank = ray.train.get_context().get_world_rank()
        try:
            emit = events.put if rank == 0 else lambda event: None
            program(Worker(ray.train.torch.get_device(), rank, emit, plan.actors, plan.threads_beside_actors))
        except RaycapError as error:
            events.put(Failed(own_words(error)))
            raise

    options = ray.train.DataConfig.default_ingest_options()
    options.preserve_order = True
    prefetch = _PREFETCH_BYTES["gpu" if slots.gpus else "cpu"] * slots.count
    options.resource_limits = ray.data.ExecutionResources.for_limits(object_store_memory=prefetch)
    is_split = slots.count > 1 or bool(slots.gpus)  # a split costs a process for each stream
    failures: list[str] = []
    stopped = threading.Event()

    def relay() -> None:
        last_round = False
        try:
            while not last_round:
                last_round = stopped.wait(0.5)
                for event in events.get_nowait_batch(events.size()):
                    if isinstance(event, Failed):
                        failures.append(event.message)
                    else:
                        on_event(event)
        except BaseException:
            ray.kill(events.actor)  # a worker that fails lets Train free all its slots
            raise

    with _run_config() as run_config, tempfile.TemporaryDirectory() as local, ThreadPoolExecutor(1) as thread:
        trainer = ray.train.torch.TorchTrainer(
            work,
            scaling_config=ray.train.ScalingConfig(
                num_workers=slots.count,
                use_gpu=bool(slots.gpus),
                resources_per_worker={"CPU": slots.cpus} | ({"GPU": slots.gpus} if slots.gpus else {}),
                placement_strategy=slots.placement,
            ),
            torch_config=torch_config(Path(local), on_gpus=bool(slots.gpus)),
            datasets={name: stream_dataset(stream, plan.readers) for name, stream in streams.items()},
            dataset_config=ray.train.DataConfig("all" if is_split else [], execution_options=options),
            run_config=run_config,
        )
        on_interrupt = signal.getsignal(signal.SIGINT)
        relaying = thread.submit(relay)
        try:
            trainer.fit()
        except ray.train.TrainingFailedError as error:
            stopped.set()
            relaying.result()
            with suppress(OSError):  # the log may lie on the disk that is full
                print(error)  # the workers' tracebacks belong in the log
            last_line = str(error).strip().rpartition("\n")[2]
            if failures:
                raise TrainingError(failures[0]) from error
            if is_full_disk(str(error)):  # another try would fail alike
                raise TrainingError(
                    f"The disk is full: that of {home()}, or of the run. Free some space, and run the "
                    "command again."
                ) from error
            raise WorkerLostError(
                f"A worker failed: {last_line.partition('. ')[0].rstrip('.')[:200]}"
            ) from error
        except SystemExit:  # Train answers Ctrl-C by exiting with status 0
            raise KeyboardInterrupt from None
        finally:
            stopped.set()
            if signal.getsignal(signal.SIGINT) is not on_interrupt:  # Train leaves its own handler behind
                signal.signal(signal.SIGINT, on_interrupt)
    relaying.result()
    events.shutdown()


@contextmanager
def _run_config() -> Iterator["ray.train.RunConfig"]:
    """Train keeps and retries nothing: only the driver can plan for fewer nodes and move the streams on."""
    folder = cache("train", uuid.uuid4().hex)  # Train would silently resume a run whose name it has seen
    system, path = folder.on_file_system() if isinstance(folder, Uri) else (None, str(folder))
    failures = ray.train.FailureConfig(max_failures=0, controller_failure_limit=1, max_preemption_failures=0)
    try:
        yield ray.train.RunConfig(
            name="raycap", storage_path=path, storage_filesystem=system, failure_config=failures
        )
    finally:
        with suppress(OSError):
            remove(folder)
