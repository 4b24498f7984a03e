"""`--learn-from`: another model captions the photos that have no caption, and says how sure it is."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import torch

from raycap.data.shards import SCHEMA, Shard
from raycap.engine.stage import Start
from raycap.inference import answers
from raycap.locations import location
from raycap.metrics.agreement import agreement
from raycap.models.trained import TrainedModel
from raycap.training.features import read_regions

FORMAT = 1
COLUMNS = ("id", "labels", "features")
Forms = Mapping[str, tuple[str, ...]]
_SCHEMA = pa.schema([*map(SCHEMA.field, ("id", "labels", "captions")), ("confidence", pa.float32())])
_BATCH = 8
_MOST_LABELS = 3  # each doubles the beams
_SAMPLES_KEPT = 2


class PseudoCaptioner:
    """Turns rows with the model's own features into rows with captions."""

    def __init__(self, model: Start, forms: Forms, device: torch.device) -> None:
        """`forms` lists the labels that matter most first."""
        self.model, self.forms = TrainedModel.load(location(model.folder), device), forms

    def __call__(self, table: pa.Table, count: Callable[[int], None]) -> pa.Table:
        model, written = self.model, []
        assert model.backbone
        for start in range(0, len(table), _BATCH):
            rows = table.slice(start, _BATCH)
            features = read_regions(rows, "features", model.backbone.channels, model.device)
            photos = rows.select(["id", "labels"]).to_pylist()
            tags = {
                photo["id"]: tuple(own for label, own in self.forms.items() if label in photo["labels"])[
                    :_MOST_LABELS
                ]
                for photo in photos
            }
            found = answers(model, list(tags), features, model.blueprint.search, tags=tags)
            for photo, answer, others in zip(photos, found, model.alternatives(features), strict=True):
                free = (
                    []
                    if tags[photo["id"]]
                    else sorted(dict.fromkeys(others), key=lambda text: -agreement(text, others))
                )
                captions = [text for text in dict.fromkeys([answer.text, *free]) if text][: 1 + _SAMPLES_KEPT]
                written.append(photo | {"captions": captions, "confidence": agreement(answer.text, others)})
            count(len(rows))
        return pa.Table.from_pylist(written, _SCHEMA)


class PseudoCaption(NamedTuple):
    id: str
    labels: list[str]
    captions: list[str]
    """The best by search, and then the samples that agree most with the others."""
    confidence: float


def most_trusted(shards: Sequence[Shard], share: float) -> dict[str, PseudoCaption]:
    """By id, that share of the photos with each set of labels. A rare label's would otherwise all go."""
    groups = defaultdict(list)
    for shard in shards:
        for row in shard.read(PseudoCaption._fields).to_pylist():
            if row["captions"]:
                groups[tuple(row["labels"])].append(PseudoCaption(**row))
    ranked = (sorted(group, key=lambda own: -own.confidence) for group in groups.values())
    return {own.id: own for group in ranked for own in group[: max(round(share * len(group)), 1)]}
