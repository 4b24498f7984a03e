"""Step 1 of PS3: complete partial captions, here or on other processes that work ahead."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
import torch
from torch import Tensor

from raycap.decoding.labels import Demand, LabelConstraints
from raycap.decoding.once import naming_once
from raycap.decoding.search import Noise, beam_search
from raycap.decoding.settings import SearchSettings
from raycap.decoding.tables import Tables
from raycap.files import fingerprint
from raycap.models.captioner import Captioner
from raycap.models.precision import autocast
from raycap.settings import Precision
from raycap.text.codec import Codec
from raycap.training.features import read_regions

Captions = list[list[str] | None]
"""The words of each completion, or None where the constraints cannot be satisfied."""
COLUMNS = ("id", "labels", "features")


@dataclass(frozen=True)
class Completer:
    """All that a completion depends on, but the weights."""

    constraints: LabelConstraints
    vocabulary: Codec
    search: SearchSettings
    channels: int
    precision: Precision
    seed: int
    noise: float = 0.0
    names_once: bool = False

    def demands(self, rows: pa.Table, draw: int) -> list[Demand]:
        """Each number `draw` gives an image other labels."""
        images = zip(rows["id"].to_pylist(), rows["labels"].to_pylist(), strict=True)
        return [self.constraints.draw(labels, f"{self.seed}/{draw}/{name}") for name, labels in images]

    def __call__(self, model: Captioner, rows: pa.Table, draw: int) -> Captions:
        features = read_regions(rows, "features", self.channels, model.embedding.weight.device)
        seed = int(fingerprint([self.seed, draw, rows["id"].to_pylist()]), 16) >> 1
        return self.complete(model, features, self.demands(rows, draw), seed)

    def complete(
        self, model: Captioner, features: Tensor, demands: Sequence[Demand], seed: int = 0
    ) -> Captions:
        automata = [self.constraints.automaton(demand) for demand in demands]
        noise = Noise(self.noise, torch.Generator(features.device).manual_seed(seed)) if self.noise else None
        with autocast(features.device, self.precision):
            tables = Tables.of(automata, self.vocabulary, features.device)
            names = [self.constraints.forms[label] for label in self.constraints.new if self.names_once]
            decoder = naming_once(model, self.vocabulary, names, features.device)
            found = beam_search(decoder, features, self.search, tables, noise)
        rows = zip(found.ids.tolist(), found.exists.tolist(), strict=True)
        return [self.vocabulary.decode(ids) if exists else None for ids, exists in rows]


class Completed(NamedTuple):
    rows: pa.Table
    captions: Captions
    draw: int
    staleness: int
    """Updates since the weights that made the captions."""
    waited: float
    """Seconds that the trainer spent on them, or waiting for them."""
    redone: bool = False
    """Whether an actor failed, so that the trainer made them itself."""


class Actors(Protocol):
    def publish(self, step: int, weights: dict[str, Tensor]) -> None:
        """Later calls of `submit` use these weights."""

    def submit(self, rows: pa.Table, draw: int) -> Callable[[], Captions | None]:
        """Start on the rows. The result waits for their captions, and gives None if its actor failed."""


class _Order(NamedTuple):
    rows: pa.Table
    made_at: int
    result: Callable[[], Captions | None]


@dataclass
class OnlineCompletions:
    """A completed batch for each step.

    Every `period` steps the actors get the weights and the batches of the period after the next, so
    they work while the trainer does. Steps alone decide which weights a batch gets; timing never does.
    """

    model: Captioner
    completer: Completer
    batches: Iterator[pa.Table]
    actors: Actors | None = None
    staleness: int = 0
    step: int = 0
    _orders: deque[_Order] = field(default_factory=deque)

    def __next__(self) -> Completed:
        began = time.perf_counter()
        self._order()
        rows, made_at, result = self._orders.popleft()
        captions = result()
        redone = captions is None and self.actors is not None
        if captions is None:
            captions, made_at = self.completer(self.model, rows, self.step), self.step
        completed = Completed(
            rows, captions, self.step, self.step - made_at, time.perf_counter() - began, redone
        )
        self.step += 1
        return completed

    def state_dict(self) -> dict[str, Any]:
        """The work that is under way, since the weights that it was begun with are gone."""
        return {"orders": [[order.made_at, order.result()] for order in self._orders]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for made_at, captions in state["orders"]:
            self._orders.append(_Order(next(self.batches), made_at, _ready(captions)))

    def _order(self) -> None:
        if self.actors is None:
            if not self._orders:
                self._orders.append(_Order(next(self.batches), self.step, _ready(None)))
            return
        period = max((self.staleness + 1) // 2, 1)
        lead = period if self.staleness else 0
        if self.step % period == 0 or not self._orders:
            self.actors.publish(self.step, self.model.state_dict())
            for rows in islice(self.batches, max(lead + period - self.step % period - len(self._orders), 0)):
                draw = self.step + len(self._orders)
                self._orders.append(_Order(rows, self.step, self.actors.submit(rows, draw)))


def _ready(captions: Captions | None) -> Callable[[], Captions | None]:
    return lambda: captions
