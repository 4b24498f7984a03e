"""Caption many photos on a Ray Data actor pool."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import ray

from raycap.cluster.nodes import check_shared, plan_now
from raycap.cluster.plan import Slots
from raycap.cluster.process import take_slot
from raycap.cluster.settings import ClusterSettings
from raycap.cluster.streams import attempt, numbered, outcome
from raycap.decoding.automata import Automaton
from raycap.decoding.settings import SearchSettings
from raycap.inference import Captioned, Tags, answers, in_batches, load_model, with_confidence
from raycap.locations import Location

_PHOTOS_IN_A_TASK = 32  # what a stop can lose for each worker
_MOST_TASKS = 10_000  # since Ray Data makes a block for each before it starts


class _PartCaptioner:
    def __init__(
        self,
        model: tuple[str | Location, str | None],
        parts: list[Any],
        search: SearchSettings,
        automaton: Automaton | None,
        confidence: bool,
        slots: Slots,
    ) -> None:
        take_slot(slots)
        source, prompt = model
        self.model = load_model(source, "cuda" if slots.gpus else "cpu", prompt)
        self.parts, self.search, self.automaton, self.confidence = parts, search, automaton, confidence

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return batch | {"answer": [attempt(self._caption, number) for number in batch["id"]]}

    def _caption(self, number: int) -> list[Captioned]:
        found, (files, tags) = [], ray.get(self.parts[number])
        for photos, unreadable in in_batches(files):
            found += unreadable
            if photos:
                features = self.model.features(list(photos.values()))
                own = answers(self.model, list(photos), features, self.search, self.automaton, tags)
                found += with_confidence(self.model, features, own) if self.confidence else own
        return found


def caption_files(
    model: Location,
    files: Mapping[str, Location],
    search: SearchSettings,
    automaton: Automaton | None,
    settings: ClusterSettings,
) -> list[Captioned]:
    """In the order of `files`."""
    return list(caption_as_they_come(model, files, search, automaton, settings))


def caption_as_they_come(
    model: str | Location,
    files: Mapping[str, Location],
    search: SearchSettings,
    automaton: Automaton | None,
    settings: ClusterSettings,
    tags: Tags | None = None,
    prompt: str | None = None,
    confidence: bool = False,
) -> Iterator[Captioned]:
    """The same, but each task's answers as soon as it ends. A `model` that is text is on the hub."""
    slots, named = plan_now(settings).trainers, list(files.items())
    check_shared([], [*([] if isinstance(model, str) else [model]), named[0][1], named[-1][1]])
    size = min(_PHOTOS_IN_A_TASK, math.ceil(len(named) / slots.count))
    size = max(size, math.ceil(len(named) / _MOST_TASKS))
    groups, tags = (dict(named[start : start + size]) for start in range(0, len(named), size)), tags or {}
    parts = [ray.put((group, {name: tags[name] for name in group if name in tags})) for group in groups]
    finished = numbered(len(parts)).map_batches(
        _PartCaptioner,
        fn_constructor_args=((model, prompt), parts, search, automaton, confidence, slots),
        compute=ray.data.ActorPoolStrategy(
            size=min(slots.count, len(parts)), max_tasks_in_flight_per_actor=1
        ),
        batch_size=1,
        num_cpus=slots.cpus,
        num_gpus=slots.gpus,
    )
    place = {name: number for number, name in enumerate(files)}
    for batch in finished.iter_batches(batch_size=1, prefetch_batches=0):
        found = [Captioned(*answer) for answer in outcome(batch["answer"][0])]
        yield from sorted(found, key=lambda answer: place[answer.name])
