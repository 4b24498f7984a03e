"""A job's validation photos: captioned exactly once whatever the number of workers, and scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import pyarrow as pa

from raycap.cluster.peers import gather, worker_count, worker_rank
from raycap.data.shards import SHARD_ROWS, Shards, column
from raycap.engine.model import Context
from raycap.evaluation.evaluator import FEW_PHOTOS, Captions, Evaluator
from raycap.metrics.captions import Scores
from raycap.models.features import embeddings_by_id
from raycap.models.trained import ENCODED_AT_ONCE, TrainedModel
from raycap.runs.folder import TUNING, RunFolder
from raycap.text.labels import Texts

MERIT = "merit"
"""The quick score by which a stage's best weights are chosen: the sum of those that are reliable."""
_MOST_TUNING_PHOTOS = 512
"""Of each kind."""


@dataclass(frozen=True)
class Validation:
    """Whatever is chosen, such as weights, a model or a sweep's trial, is chosen by the tuning photos.

    Where there are enough photos those are the first half, and the scores come from the others alone.
    """

    captioned: Shards
    labelled: Shards = ()
    """Photos that are scored by their labels alone."""
    forms: Texts = field(default_factory=dict)
    """The labels that are scored, with the phrases that name each."""
    embeddings: Shards = ()
    """Of its photos, for a model that needs them beside its features."""
    quick_captioned: int = SHARD_ROWS
    quick_labelled: int = SHARD_ROWS
    """How many photos of each kind a score during a stage takes. With 0, that kind chooses nothing."""
    is_used_for_tuning: bool = True
    """Whether the job chooses anything by its photos."""

    def evaluator(self) -> Evaluator:
        labels = self.scored_values(self.captioned + self.labelled, "labels")
        labels = {photo: photo_labels for photo, photo_labels in labels.items() if photo_labels}
        return Evaluator(self.scored_values(self.captioned, "captions"), labels, self.forms)

    def scores(self, captions: Captions, java: bool = False) -> Scores:
        return self.evaluator().scores(captions, java)

    def scored_values(self, shards: Shards, name: str) -> dict[str, Any]:
        """A column by id, for the photos that the reported scores come from."""
        values = values_by_id(shards, name)
        return {photo: value for photo, value in values.items() if photo not in self.kept_for_tuning}

    def tuning_part(self) -> Self:
        labelled = _tuning_rows(self.labelled) if self.quick_labelled else ()
        captioned = _tuning_rows(self.captioned)
        return replace(self, captioned=captioned, labelled=labelled, is_used_for_tuning=False)

    @cached_property
    def kept_for_tuning(self) -> frozenset[str]:
        """The ids of the tuning photos that no reported score comes from."""
        if not self.is_used_for_tuning:
            return frozenset()
        tuning = self.tuning_part()
        kinds = ((tuning.captioned, self.captioned), (tuning.labelled, self.labelled))
        kept_apart = [part for part, whole in kinds if _row_count(part) < _row_count(whole)]
        return frozenset(photo for part in kept_apart for photo in column(part, "id"))

    def tuning_notes(self, chosen: str) -> list[str]:
        """What the reader of a score must know, where the tuning photos have chosen something."""
        tuning = self.tuning_part()
        kept_apart = len(self.kept_for_tuning)
        also_scored = _row_count(tuning.captioned + tuning.labelled) - kept_apart
        scored = _row_count(self.captioned + self.labelled) - kept_apart
        if also_scored:
            which = f"The {scored:,}" if also_scored == scored else f"{also_scored:,} of the {scored:,}"
            return [
                f"{which} scored photos also chose {chosen}, so the scores flatter it. "
                f"With {2 * FEW_PHOTOS} validation photos of a kind, half are kept for scoring alone."
            ]
        if kept_apart:
            return [
                f"{kept_apart:,} validation photos chose {chosen}. The scores are from {scored:,} others."
            ]
        return []

    def quick_part(self) -> Self:
        part = self.tuning_part() if self.is_used_for_tuning else self
        return replace(
            part,
            captioned=_first_rows(part.captioned, self.quick_captioned),
            labelled=_first_rows(part.labelled, self.quick_labelled),
        )

    def quick_scores(self, model: TrainedModel, context: Context) -> dict[str, float]:
        """During a stage. All workers call this."""
        part = self.quick_part()
        values = part.scores(self.caption(model, context, part.captioned + part.labelled)).values
        return values | {MERIT: sum(values[name] for name in part.evaluator().reliable_scores)}

    def caption(self, model: TrainedModel, context: Context, shards: Shards) -> dict[str, str]:
        """Some of its photos' captions by id. All workers call this, and each gets all."""
        embeddings = embeddings_by_id(self.embeddings)
        captions = []
        for rows in batches_of_this_worker(shards, context.model.columns):
            encoded = zip(
                rows["id"].to_pylist(), context.model.encoded_photos(rows, context.device), strict=True
            )
            photos = [(name, photo._replace(embedding=embeddings.get(name))) for name, photo in encoded]
            captions += [(caption.name, caption.text) for caption in model.caption_each(photos)]
        return dict(sorted(gather(captions)))

    def tuning_captions(self, run: RunFolder, model: str) -> dict[str, str]:
        """A finished model's captions of the tuning photos."""
        captions = run.read_captions(model) | run.read_captions(model + TUNING)
        tuning = self.tuning_part()
        return {photo: captions[photo] for photo in column(tuning.captioned + tuning.labelled, "id")}


def values_by_id(shards: Shards, name: str) -> dict[str, Any]:
    return dict(zip(column(shards, "id"), column(shards, name), strict=True))


def batches_of_this_worker(shards: Shards, columns: Sequence[str]) -> Iterator[pa.Table]:
    """There may be none. Ray Train's equal split would drop rows."""
    batches = [(shard, start) for shard in shards for start in range(0, shard.rows, ENCODED_AT_ONCE)]
    for shard, start in batches[worker_rank() :: worker_count()]:
        yield shard.read(columns, start, ENCODED_AT_ONCE)


def _row_count(shards: Shards) -> int:
    return sum(shard.rows for shard in shards)


def _tuning_rows(shards: Shards) -> Shards:
    """Photos come shuffled, so the first half is a random sample. Too few to halve serve both ends."""
    half = _row_count(shards) // 2
    return _first_rows(shards, min(half, _MOST_TUNING_PHOTOS)) if half >= FEW_PHOTOS else shards


def _first_rows(shards: Shards, count: int) -> Shards:
    kept = []
    for shard in shards:
        if count > 0:
            kept.append(replace(shard, rows=min(shard.rows, count)))
        count -= shard.rows
    return tuple(kept)
