"""Ray Data pipelines: a stage's stream of training rows, and passes over photos on tasks or on actors."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa
import ray
from ray import cloudpickle

from raycap.cluster.ray_private import pause_between_steps
from raycap.cluster.slots import READER_CPUS, Slots, most_on_this_node, share_memory, take_slot
from raycap.data.shards import Stream
from raycap.errors import OUT_OF_MEMORY, InputError, RaycapError, is_out_of_memory

Work = Callable[[str], Callable[[Any], object]]
"""Takes the name of a device, and builds the function that an actor applies to each part."""
_TASK_CPUS = 1 - READER_CPUS
"""The least that a trainer reserves. So a task finds room wherever its job will, also beside other trials."""


def numbered(count: int) -> "ray.data.Dataset":
    """Return a dataset with a block of one row for each `id` below `count`.

    `ray.data.range` would need a free CPU for its own tasks.
    """
    return ray.data.from_items([{"id": number} for number in range(count)], override_num_blocks=count)


def stream_dataset(stream: Stream, readers: int) -> "ray.data.Dataset":
    """Return all of a stage's epochs as one dataset, since each execution takes seconds to start."""
    loads = list(stream.loads())

    def read(batch: pa.Table) -> pa.Table:
        return pa.concat_tables(stream.read(*loads[index]) for index in batch["id"].to_pylist())

    dataset = numbered(len(loads)).map_batches(
        read,
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=READER_CPUS,
        compute=ray.data.TaskPoolStrategy(readers),
    )
    pause_between_steps(dataset)
    return dataset


def is_short(stream: Stream) -> bool:
    """Return whether one task would read the whole stream, so that no reading could overlap a step."""
    return len(list(islice(stream.loads(), 2))) < 2


def whole_stream(stream: Stream, batch_size: int) -> Iterator[pa.Table]:
    """Yield the batches that `stream_dataset` would give one worker, from a single read in this process."""
    rows = pa.concat_tables(stream.read(*load) for load in stream.loads())
    for start in range(0, len(rows), batch_size):
        yield rows.slice(start, batch_size)


def on_actors(build: Work, parts: Sequence[object], slots: Slots) -> Iterator[Any]:
    """Process the parts on a pool of actors, and yield the results in the order of the parts.

    Each actor calls `build` once. The results travel as JSON.
    """
    pool = ray.data.ActorPoolStrategy(size=min(slots.count, len(parts)), max_tasks_in_flight_per_actor=1)
    part_refs = [ray.put(part) for part in parts]
    answers = numbered(len(parts)).map_batches(
        _Actor,
        fn_constructor_args=(build, part_refs, slots),
        compute=pool,
        batch_size=1,
        num_cpus=slots.cpus,
        num_gpus=slots.gpus,
    )
    return _values(answers)


def on_tasks(work: Callable[[Any], object], parts: Sequence[object]) -> Iterator[Any]:
    """As `on_actors`, for work that needs no network. Its tasks go wherever a CPU is free."""

    def process(batch: dict[str, Any]) -> dict[str, Any]:
        return _answer(work, cloudpickle.loads(batch["part"][0]))

    rows = [{"part": cloudpickle.dumps(part)} for part in parts]
    dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
    return _values(dataset.map_batches(process, batch_size=1, num_cpus=_TASK_CPUS))


def _answer(work: Callable[[Any], object], part: object) -> dict[str, Any]:
    """Return a batch of one row, with the result of the work or with a problem to tell the user."""
    try:
        answer = {"value": work(part)}
    except RaycapError as error:  # returned and not raised, since Ray would wrap it in a traceback
        answer = {"problem": str(error)}
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        answer = {"problem": OUT_OF_MEMORY}
    return {"answer": [json.dumps(answer)]}


def _values(answers: "ray.data.Dataset") -> Iterator[Any]:
    for batch in answers.iter_batches(batch_size=1, prefetch_batches=0):
        answer = json.loads(batch["answer"][0])
        if "problem" in answer:
            raise InputError(answer["problem"])
        yield answer["value"]


class _Actor:
    """Processes the part whose index is the `id` of a batch's only row."""

    def __init__(self, build: Work, part_refs: list[Any], slots: Slots) -> None:
        take_slot(slots)
        share_memory(most_on_this_node(slots))
        self.work = build(slots.device)
        self.part_refs = part_refs

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        part_ref = self.part_refs[batch["id"][0]]
        return _answer(self.work, ray.get(part_ref))
