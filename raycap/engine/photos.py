"""Passes that read every photo of a job. On a cluster Ray Data makes them, so no photo crosses the head.

On one machine the bytes have nowhere else to go, and the driver's threads are quicker to start.
Importing this imports neither torch nor Ray.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from raycap.cluster.connection import connected, is_on_a_cluster
from raycap.cluster.slots import ClusterSettings
from raycap.data.record import DataSet, Record, Records, Skipped, damaged, each_readable
from raycap.data.settings import SCENES
from raycap.errors import InputError
from raycap.home import local_home
from raycap.locations import location
from raycap.runs.events import Progress
from raycap.runs.terminal import Terminal, quiet_terminal

T = TypeVar("T")

PHOTOS_IN_A_TASK = 256
"""The driver reads so few photos itself, in less time than Ray Data takes to start."""


def hashed_on_the_cluster(sources: Sequence[DataSet], settings: ClusterSettings) -> list[DataSet]:
    """Give the photos their keys, where that is worth a pass on the cluster. The table hashes any others."""
    unhashed = [[photo for photo in data.records if photo.must_be_read_for_its_key] for data in sources]
    if not _is_for_the_cluster(sum(map(len, unhashed))):
        return list(sources)

    # The command has not printed its first line yet, and `raycap inspect` may be about to print JSON.
    with quiet_terminal(local_home() / "cache/logs/hash.log", on_stderr=True) as terminal, connected():
        if not _can_read(sources, settings, terminal):
            return list(sources)
        return [_with_keys(data, photos, terminal) for data, photos in zip(sources, unhashed, strict=True)]


def damaged_photos(photos: Records, terminal: Terminal) -> list[Skipped]:
    """Decode every photo, and return those that cannot be decoded. Ray must be running."""
    if not _is_for_the_cluster(len(photos)):
        return damaged(photos)
    _, skipped = _each_readable_on_the_cluster("decode", photos, _size, terminal)
    return skipped


def _is_for_the_cluster(photos: int) -> bool:
    return photos > PHOTOS_IN_A_TASK and is_on_a_cluster()


def _can_read(sources: Sequence[DataSet], settings: ClusterSettings, terminal: Terminal) -> bool:
    """Whether there are nodes with CPUs, and all of them see the data. If not, a job will say so later."""
    from raycap.cluster.nodes import check_shared, wait_for_plan

    try:
        wait_for_plan(ClusterSettings(device="cpu", wait_minutes=settings.wait_minutes), terminal.say)
        check_shared(outputs=[], inputs=[location(data.source) for data in sources if data.source != SCENES])
    except InputError:
        return False
    return True


def _with_keys(data: DataSet, unhashed: Records, terminal: Terminal) -> DataSet:
    """A record whose file cannot be read becomes missing."""
    if not unhashed:
        return data
    ids_and_keys, unreadable = _each_readable_on_the_cluster("hash", unhashed, _id_and_key, terminal)
    keys = dict(ids_and_keys)
    unreadable_ids = {entry.id for entry in unreadable}
    records = [
        replace(photo, key=keys.get(photo.id, photo.key))
        for photo in data.records
        if photo.id not in unreadable_ids
    ]
    return replace(data, records=records, missing=data.missing + unreadable)


def _id_and_key(photo: Record) -> tuple[str, str]:
    return photo.id, photo.with_key().key


def _size(photo: Record) -> tuple[int, int]:
    return photo.open().size


def _each_readable_on_the_cluster(
    title: str, photos: Records, read: Callable[[Record], T], terminal: Terminal
) -> tuple[list[T], list[Skipped]]:
    """As `each_readable`, with a Ray Data task for each few photos."""
    from raycap.cluster.streams import on_tasks

    without_texts = [Record(photo.id, photo.image, photo.split, key=photo.key) for photo in photos]
    starts = range(0, len(photos), PHOTOS_IN_A_TASK)
    tasks = [without_texts[start : start + PHOTOS_IN_A_TASK] for start in starts]

    results: list[T] = []
    skipped: list[Skipped] = []
    terminal.show(Progress(title, 0, len(photos)))
    for task_results, task_skipped in on_tasks(partial(each_readable, read=read), tasks):
        results += task_results
        skipped += [Skipped(*entry) for entry in task_skipped]
        terminal.show(Progress(title, len(results) + len(skipped), len(photos)))
    return results, skipped
