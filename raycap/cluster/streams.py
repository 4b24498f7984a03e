"""A stage's stream as a Ray Dataset."""

import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import ray
from ray.data._internal.execution.execution_callback import ExecutionCallback

from raycap.cluster.plan import READER_CPUS
from raycap.data.stream import Stream
from raycap.errors import InputError, RaycapError


class _Pause(ExecutionCallback):
    """Ray Data's scheduler waits only while a task runs. Behind a full buffer it spins, and takes a core."""

    def on_execution_step(self, executor: object) -> None:
        time.sleep(0.05)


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
    dataset.context.custom_execution_callback_classes.append(_Pause)
    return dataset
