"""A stage's stream as a Ray Dataset."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import ray

from raycap.cluster.plan import READER_CPUS
from raycap.cluster.ray_private import pause_between_steps
from raycap.data.stream import Stream
from raycap.errors import InputError, RaycapError


def numbered(count: int) -> "ray.data.Dataset":
    """A block for each `id` below `count`. `ray.data.range` would need a free CPU for its own tasks."""
    return ray.data.from_items([{"id": number} for number in range(count)], override_num_blocks=count)


def each_in_a_task(count: int, work: Callable[[int], object]) -> Iterator[Any]:
    """What `work` returns for each number, by way of JSON. Its clear errors reach the caller as they are."""

    def answer(row: dict[str, Any]) -> dict[str, str]:
        return {"answer": attempt(work, row["id"])}

    return (outcome(row["answer"]) for row in numbered(count).map(answer).iter_rows())


def attempt(work: Callable[[int], object], number: int) -> str:
    try:
        return json.dumps({"value": work(number)})
    except RaycapError as error:
        return json.dumps({"problem": str(error)})


def outcome(answer: str) -> Any:
    if "problem" in (parsed := json.loads(answer)):
        raise InputError(parsed["problem"])
    return parsed["value"]


def stream_dataset(stream: Stream, readers: int) -> "ray.data.Dataset":
    """All of a stage's passes in one execution, since each execution takes seconds to start."""
    loads = list(stream.loads())

    def read(numbers: pa.Table) -> pa.Table:
        return pa.concat_tables(stream.read(*loads[number]) for number in numbers["id"].to_pylist())

    dataset = numbered(len(loads)).map_batches(
        read,
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=READER_CPUS,
        compute=ray.data.TaskPoolStrategy(readers),
    )
    pause_between_steps(dataset)
    return dataset
