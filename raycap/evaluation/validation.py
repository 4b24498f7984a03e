"""A job's validation photos: captioned exactly once whatever the number of workers, and scored."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import torch

from raycap.data.shards import Shard, column
from raycap.decoding.ids import encode_captions, word_mask
from raycap.evaluation.captions import score_validation
from raycap.evaluation.labelled import FEW_PHOTOS, Truth
from raycap.evaluation.novel import NovelObjects, mean_f1
from raycap.metrics.captions import Scores
from raycap.models.trained import TrainedModel
from raycap.objectives.captioning import log_probabilities
from raycap.text.vocabulary import UNKNOWN
from raycap.training.features import Collator
from raycap.training.peers import gather, worker_count, worker_rank

LABELLED = "-labelled"
"""Ends the name of a file with captions of photos that have labels alone."""
MERIT = "merit"
"""The quick score by which a stage's best weights are chosen."""
REWARD_MERIT = "F1_plus_CIDEr"
"""The same for self-critical training, which raises the cross-entropy as it betters the captions."""
_BATCH = 32
Captions = Mapping[str, str]
ByLabel = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Validation:
    captioned: tuple[Shard, ...]
    labelled: tuple[Shard, ...] = ()
    """Photos that are scored by their labels alone."""
    photos: tuple[Shard, ...] = ()
    """The `reported` rows with their pictures."""
    is_scenes: bool = False

    @property
    def shards(self) -> tuple[Shard, ...]:
        return self.captioned + self.labelled

    @property
    def reported(self) -> tuple[Shard, ...]:
        return self.captioned

    def quick(self, model: TrainedModel, collate: Collator) -> dict[str, float]:
        """During a stage, on one shard for each worker. All of them call this."""
        shards = self.captioned[: worker_count()]
        return score_validation(
            caption_shards(model, shards, collate), shards, self.is_scenes, java=False
        ).values

    def final(self, captioned: Captions, labelled: Captions, java: bool) -> tuple[Scores, ByLabel]:
        return score_validation(captioned, self.captioned, self.is_scenes, java), {}


@dataclass(frozen=True)
class NovelValidation(Validation):
    """As the PS3 paper scores: a photo shows an object if a reference mentions it."""

    novel: NovelObjects = field(kw_only=True)

    def quick(self, model: TrainedModel, collate: Collator) -> dict[str, float]:
        shards = self.captioned[: worker_count()]
        captions, references = caption_shards(model, shards, collate), by_id(shards, "captions")
        f1 = mean_f1(self.novel.by_references(captions, references).values())
        return f1.values | self.novel.scores(captions, references, java=False).values

    def final(self, captioned: Captions, labelled: Captions, java: bool) -> tuple[Scores, ByLabel]:
        scores = score_validation(captioned, self.captioned, self.is_scenes, java, self.novel)
        counts = self.novel.by_references(captioned, by_id(self.captioned, "captions"))
        details = {label: {"captioned": own._asdict()} for label, own in counts.items()}
        if labelled:
            for label, own in self.novel.by_labels(labelled, by_id(self.labelled, "labels")).items():
                counts[label], details[label]["labelled"] = counts[label].plus(own), own._asdict()
        f1 = mean_f1(counts.values())
        by_label = {label: {"F1": own.f1, **details[label]} for label, own in counts.items()}
        return Scores(f1.values | scores.values, f1.notes + scores.notes), by_label


@dataclass(frozen=True)
class LabelledValidation(Validation):
    """A photo shows what its labels say."""

    forms: Mapping[str, Sequence[str]] = field(kw_only=True)
    quick_photos: int = field(kw_only=True)
    """How many of each kind a quick score takes."""

    @property
    def reported(self) -> tuple[Shard, ...]:
        return self.shards

    def truth(self) -> Truth:
        labels = {name: own for name, own in by_id(self.shards, "labels").items() if own}
        return Truth(by_id(self.captioned, "captions"), labels, self.forms)

    def quick(self, model: TrainedModel, collate: Collator) -> dict[str, float]:
        """Merit is F1 plus CIDEr. On few photos CIDEr is mostly noise, and the loss takes its place."""
        part = replace(self, captioned=self._some(self.captioned), labelled=self._some(self.labelled))
        truth = part.truth()
        values = truth.scores(caption_shards(model, part.shards, collate)).values
        quality = values.get("CIDEr", 0.0)
        values[REWARD_MERIT] = quality + values.get("F1", 0.0)
        if 0 < len(truth.references) < FEW_PHOTOS:
            values["cross_entropy"] = _loss_per_token(model, part.captioned, collate)
            quality = -values["cross_entropy"]
        return values | {MERIT: quality + values.get("F1", 0.0)}

    def final(self, captioned: Captions, labelled: Captions, java: bool) -> tuple[Scores, ByLabel]:
        truth, captions = self.truth(), {**captioned, **labelled}
        return truth.scores(captions, java), truth.by_label(captions)

    def _some(self, shards: tuple[Shard, ...]) -> tuple[Shard, ...]:
        """A like share of each shard, since they may come from several data sets."""
        share = min(self.quick_photos / max(sum(shard.rows for shard in shards), 1), 1)
        return tuple(replace(shard, rows=max(round(shard.rows * share), 1)) for shard in shards)


def by_id(shards: Sequence[Shard], name: str) -> dict[str, Any]:
    return dict(zip(column(shards, "id"), column(shards, name), strict=True))


def own_batches(shards: Sequence[Shard], columns: Sequence[str]) -> Iterator[pa.Table]:
    """This worker's share of the batches, which may be none. Ray Train's equal split would drop rows."""
    for shard in shards[worker_rank() :: worker_count()]:
        rows = shard.read(columns)
        for start in range(0, len(rows), _BATCH):
            yield rows.slice(start, _BATCH)


def caption_shards(model: TrainedModel, shards: Sequence[Shard], collate: Collator) -> dict[str, str]:
    """Captions by image id, on every worker."""
    captions: list[tuple[str, str]] = []
    for rows in own_batches(shards, ["id", "features"]):
        texts = model.caption_features(collate.regions(rows, "features"))
        captions += zip(rows["id"].to_pylist(), texts, strict=True)
    return dict(sorted(gather(captions)))


@torch.no_grad()
def _loss_per_token(model: TrainedModel, shards: Sequence[Shard], collate: Collator) -> float:
    sums, codec = [], model.vocabulary
    for rows in own_batches(shards, ["captions", "features"]):
        for features, group in zip(
            collate.regions(rows, "features"), rows["captions"].to_pylist(), strict=True
        ):
            ids = encode_captions(list(map(codec.split, group)), codec, collate.max_words).to(model.device)
            if spoken := model.captioner.spoken:
                ids = ids.masked_fill(ids >= spoken, UNKNOWN)
            loss = -log_probabilities(model.captioner, features[None], ids[None]).sum()
            sums.append((loss.item(), int(word_mask(ids).sum())))
    losses, tokens = zip(*gather(sums), strict=True)
    return float(sum(losses) / sum(tokens))
