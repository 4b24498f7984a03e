"""Runs frozen networks over the photos that the cache has not seen: on Ray's actors, or in the driver."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from raycap.cluster.connection import is_on_a_cluster
from raycap.cluster.slots import Plan, Slots, borrowed_slot
from raycap.data.prepared import is_known_to_decode
from raycap.data.record import Records, Skipped, check_skipped, damaged, skipped_lines
from raycap.data.shards import SHARD_ROWS
from raycap.data.store import Store
from raycap.engine.photos import damaged_photos
from raycap.errors import OUT_OF_MEMORY, InputError, is_out_of_memory
from raycap.home import cache
from raycap.models.features import FeatureExtractor
from raycap.runs.events import Progress
from raycap.runs.terminal import Terminal

NOTHING_READABLE = "No photo to train on can be read; restore those that were skipped."

_FEWEST_PHOTOS_IN_A_TASK = 16
_MOST_PHOTOS_IN_A_TASK = SHARD_ROWS
_TASKS_FOR_AN_ACTOR = 8
_PHOTOS_IN_A_LOCAL_TASK = 64

_StartActor = Callable[[str], Callable[[Any], int]]
"""Takes an actor's device, and gives the function that does a task and counts its items."""


@dataclass
class FeatureCache:
    """What the driver hands to a recipe once Ray runs."""

    slots: Plan
    terminal: Terminal
    max_skipped: float
    """The largest share of a pass's photos that may be unreadable."""
    skipped: dict[str, Skipped] = field(default_factory=dict)
    """The photos that could not be read so far, by id."""

    def extract(self, extractor: FeatureExtractor, photos: Records) -> Store:
        """The extractor's store, once it has a row for each of the photos that can be read."""
        empty_store = Store(cache(extractor.cache_kind, extractor.name), extractor.key)
        store = empty_store.holding(photos)
        new_photos = self._readable(store.lacking(photos), among=len(photos))
        if not new_photos:
            return store

        def start_actor(device: str) -> Callable[[Records], int]:
            extract = extractor.load(torch.device(device))
            return lambda task: empty_store.add(task, extract(task))

        self._run(extractor.title, start_actor, new_photos)
        return store.holding(photos)

    def run_on_an_actor(self, title: str, work: Callable[[torch.device], None]) -> None:
        """For other work with a network, for which the driver's node may be too small."""

        def start_actor(device: str) -> Callable[[Sequence[None]], int]:
            def do_task(task: Sequence[None]) -> int:
                work(torch.device(device))
                return len(task)

            return do_task

        self._run(title, start_actor, [None])

    def _readable(self, photos: Records, among: int) -> Records:
        """Tells the user of the others, or stops if they are too many."""
        unchecked = [photo for photo in photos if not is_known_to_decode(photo)]
        unreadable = {entry.id: entry for entry in self._damaged(unchecked)}
        check_skipped("The photos", list(unreadable.values()), among, self.max_skipped)
        newly_skipped = [entry for entry in unreadable.values() if entry.id not in self.skipped]
        for line in skipped_lines(newly_skipped):
            self.terminal.say(line)
        self.skipped |= unreadable
        return [photo for photo in photos if photo.id not in unreadable]

    def _damaged(self, photos: Records) -> list[Skipped]:
        return damaged_photos(photos, self.terminal)

    def _run(self, title: str, start_actor: _StartActor, items: Sequence[Any]) -> None:
        done = 0
        self.terminal.show(Progress(title, done, len(items)))
        for count in self._on_actors(start_actor, items):
            done += count
            self.terminal.show(Progress(title, done, len(items)))

    def _on_actors(self, start_actor: _StartActor, items: Sequence[Any]) -> Iterator[int]:
        from raycap.cluster.streams import on_actors

        slots = self.slots.extractors
        is_little_work = len(items) <= _MOST_PHOTOS_IN_A_TASK * slots.count
        is_for_few_actors = is_little_work and not slots.gpus and self.slots.trainers.threads >= slots.count
        if is_for_few_actors:
            slots = self.slots.trainers  # several narrow actors would each load the network for a few photos

        size = len(items) // (_TASKS_FOR_AN_ACTOR * slots.count)
        tasks = _in_tasks(items, min(max(size, _FEWEST_PHOTOS_IN_A_TASK), _MOST_PHOTOS_IN_A_TASK))
        if is_for_few_actors and slots.count == 1 and not is_on_a_cluster():
            return _in_the_driver(start_actor, tasks, slots)
        return on_actors(start_actor, tasks, slots)


class InProcessCache(FeatureCache):
    """For a command that starts no Ray."""

    def _damaged(self, photos: Records) -> list[Skipped]:
        return damaged(photos)

    def _on_actors(self, start_actor: _StartActor, items: Sequence[Any]) -> Iterator[int]:
        return map(start_actor(self.slots.extractors.device), _in_tasks(items, _PHOTOS_IN_A_LOCAL_TASK))


def _in_tasks(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _in_the_driver(start_actor: _StartActor, tasks: Sequence[Any], slots: Slots) -> Iterator[int]:
    """In the place of one actor on the same CPUs, which would first import all that the driver has."""
    try:
        with borrowed_slot(slots):
            yield from map(start_actor(slots.device), tasks)
    except Exception as error:
        if is_out_of_memory(error):
            raise InputError(OUT_OF_MEMORY) from None
        raise
