"""A stage's stream as a Ray Dataset."""

import pyarrow as pa
import ray

from raycap.cluster.plan import READER_CPUS
from raycap.data.stream import Stream


def numbered(count: int) -> "ray.data.Dataset":
    """A block for each `id` below `count`. `ray.data.range` would need a free CPU for its own tasks."""
    return ray.data.from_items([{"id": number} for number in range(count)], override_num_blocks=count)


def stream_dataset(stream: Stream, readers: int) -> "ray.data.Dataset":
    """All of a stage's passes in one execution, since each execution takes seconds to start."""
    windows = list(stream.windows())

    def read(numbers: pa.Table) -> pa.Table:
        return pa.concat_tables(stream.read(windows[number]) for number in numbers["id"].to_pylist())

    return numbered(len(windows)).map_batches(
        read,
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=READER_CPUS,
        compute=ray.data.TaskPoolStrategy(readers),
    )
