"""What the driver of a job needs for a prepared set of tiny photos, each with five captions.

    python benchmarks/large_sets.py 123000 1230000
    python benchmarks/large_sets.py 123000 --job pretrain --whole

Each job runs in a new process, which is measured alone: Ray's other processes do not count. It needs Linux.
"""

import argparse
import io
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from PIL import Image

from raycap.cli.jobs import job_kind
from raycap.data.prepared import FORMAT, MANIFEST, SKIPPED
from raycap.data.record import key_of
from raycap.data.shards import SHARD_ROWS, write_table
from raycap.engine.request import Request
from raycap.files import file_fingerprint, write_json

CAPTIONS_OF_A_PHOTO = 5
WORDS_OF_A_CAPTION = 10
VOCABULARY = 25_000
VALIDATION_SHARDS = 20
LABELS = ("dog", "cat", "zebra", "bus", "pizza", "kite")
_RANK_OF_THE_LABELS = 100
"""Among the words. So the captions name every label often, as COCO's do."""
# Small networks and few steps, since only the driver's share is measured.
SMALL = {
    "preset": "smoke",
    "max_images": None,
    "backbone.name": "test_convnext.r160_in1k",
    "backbone.pretrained": False,
    "backbone.size": 32,
    "search.beam_size": 1,
    "xe.steps": 4,
}
OPTIONS: dict[str, dict[str, Any]] = {
    "turbo": SMALL | {"judging.judge": "test_resnet.r160_in1k", "judging.size": 32},
    "ps3": SMALL | {"hold_out": "zebra"},
    "pretrain": SMALL,
    "train": {},  # the default job, with its base
}


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    files_of_photos_read: int


def write_set(folder: Path, count: int) -> None:
    """Write the files directly, since `raycap prepare` would decode every photo.

    All photos show one picture, and differ in the bytes after its end. Words follow Zipf's law.
    """
    generator = np.random.default_rng(0)
    letters = generator.integers(ord("a"), ord("z") + 1, size=(VOCABULARY, 5), dtype=np.uint8)
    made_up = [row.tobytes().decode() for row in letters]
    words = pa.array([*made_up[:_RANK_OF_THE_LABELS], *LABELS, *made_up[_RANK_OF_THE_LABELS + len(LABELS) :]])
    shares = 1 / np.arange(1, VOCABULARY + 1)
    picture = io.BytesIO()
    Image.new("RGB", (16, 16), "teal").save(picture, "JPEG")

    shards = []
    for number, start in enumerate(range(0, count, SHARD_ROWS)):
        ids = [str(photo) for photo in range(start, min(start + SHARD_ROWS, count))]
        images = [picture.getvalue() + photo.encode() for photo in ids]
        word_count = len(ids) * CAPTIONS_OF_A_PHOTO * WORDS_OF_A_CAPTION
        drawn_words = words.take(generator.choice(VOCABULARY, word_count, p=shares / shares.sum()))
        captions = pc.binary_join(_in_lists_of(WORDS_OF_A_CAPTION, drawn_words), " ")
        split = "val" if number < min(VALIDATION_SHARDS, count // (10 * SHARD_ROWS)) else "train"
        columns = {
            "id": ids,
            "split": [split] * len(ids),
            "image": images,
            "captions": _in_lists_of(CAPTIONS_OF_A_PHOTO, captions),
            "labels": [[LABELS[int(photo) % len(LABELS)]] for photo in ids],
            "key": list(map(key_of, images)),
        }
        file = folder / f"{split}-{number:05d}.parquet"
        write_table(file, pa.table(columns))
        shards.append({"path": file.name, "digest": file_fingerprint(file), "bytes": file.stat().st_size})
    write_json(folder / SKIPPED, [])
    write_json(folder / MANIFEST, {"format": FORMAT, "source_format": "COCO", "shards": shards})


def _in_lists_of(size: int, values: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(np.arange(0, len(values) + 1, size), values)


def measure(job_name: str, folder: Path, whole: bool, began: float) -> dict[str, Usage]:
    """Return what this process has used by the end of each part of the job."""
    os.environ["RAYCAP_HOME"] = str(folder / "home")
    files_of_photos_read = []
    read_row_groups = pq.ParquetFile.read_row_groups

    def counting(file: pq.ParquetFile, groups: Any, columns: list[str], **options: Any) -> pa.Table:
        if "image" in columns:
            files_of_photos_read.append(file)
        return read_row_groups(file, groups, columns, **options)

    def usage() -> Usage:
        peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return Usage(time.time() - began, time.process_time(), peak_bytes, len(files_of_photos_read))

    pq.ParquetFile.read_row_groups = counting
    options = OPTIONS[job_name] | {"data": str(folder / "data")}
    used: dict[str, Usage] = {}
    job = job_kind(job_name).plan(Request(options), lambda line: used.setdefault("printed plan", usage()))
    used["start of Ray"] = usage()
    if whole:
        from raycap.engine.driver import SweepPart, run_job
        from raycap.runs.folder import RunFolder

        part = SweepPart(listen=lambda event: used.update({"last step": usage()}))
        run_job(job, RunFolder(folder / job_name), part)
        used["report"] = usage()
    return used


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=int, nargs="+")
    parser.add_argument("--job", nargs="+", choices=OPTIONS, default=["turbo"])
    parser.add_argument("--whole", action="store_true", help="Go on after the plan, to the job's end.")
    options = parser.parse_args()
    for count in options.photos:
        with tempfile.TemporaryDirectory() as folder:
            write_set(Path(folder, "data"), count)
            for job in options.job:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    used = process.submit(measure, job, Path(folder), options.whole, time.time()).result()
                for part, usage in used.items():
                    print(
                        f"{job}, {count:,} photos, to the {part}: {usage.seconds:.0f} s, "
                        f"{usage.cpu_seconds:.0f} s of CPU, {usage.peak_bytes / 1e9:.2f} GB, "
                        f"{usage.files_of_photos_read} files of photos read",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
