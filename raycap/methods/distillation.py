"""--learn-from: a teacher captions the photos that have no caption, and a new model learns from that."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple

import pyarrow as pa
import torch

from raycap.data.record import Record, Records
from raycap.data.shards import Shards
from raycap.data.store import Store, picture_key
from raycap.engine.features import NOTHING_READABLE, FeatureCache
from raycap.engine.model import ModelSpec
from raycap.engine.stage import Source, Stage
from raycap.errors import InputError
from raycap.files import fingerprint
from raycap.methods.cross_entropy import CrossEntropy
from raycap.methods.labels import LabelSet
from raycap.methods.settings import TrainSettings
from raycap.metrics.captions import agreement
from raycap.models.features import Extract, FeatureExtractor
from raycap.models.folder import StoredModel, read_config
from raycap.models.generation import GenerationConfig
from raycap.models.trained import TrainedModel
from raycap.text.labels import Forms, Phrases

_SAMPLES = 12
"""Of each photo. Those that agree best with the others join its caption."""
_SCHEMA = pa.schema([("written", pa.list_(pa.string())), ("confidence", pa.float32())])
_MOST_LABELS = 3
"""That a caption has to name. Each doubles the beams."""
_SAMPLES_KEPT = 2
_EXAMPLES_SHOWN = 3


def checked_teacher(run: str, labels: LabelSet) -> LabelSet:
    """Refuses a teacher that cannot work, and fetches its networks. Keeps the phrases that it can say."""
    config = read_config(run)
    if not config.takes_photos:
        raise InputError(f"{run}: needs bottom-up features; give --learn-from a run that sees photos.")
    config.download()
    if not config.words:
        return labels
    return labels.within(config.words, f"{run}: has no word", "give --learn-from a run on a pretrained base")


@dataclass(frozen=True)
class TeacherCaptions(FeatureExtractor):
    """The teacher's best caption of a photo, which names its rarest labels.

    A photo without labels also gets the samples that agree most with the others.
    """

    title: ClassVar[str] = "captions"
    cache_kind: ClassVar[str] = "captions"
    teacher: StoredModel
    forms: Forms
    photos_of_label: Mapping[str, int]

    def identity(self) -> list[object]:
        return ["teacher's captions", self.teacher.version]

    def key(self, photo: Record) -> str:
        return fingerprint([picture_key(photo), self._tags(photo)])

    def load(self, device: torch.device) -> Extract:
        return partial(self._rows, TrainedModel.load(self.teacher.folder, device))

    def _tags(self, photo: Record) -> tuple[Phrases, ...]:
        labels = self.forms.keys() & photo.labels
        rarest_first = sorted(labels, key=lambda label: (self.photos_of_label[label], label))
        return tuple(self.forms[label] for label in rarest_first[:_MOST_LABELS])

    def _rows(self, model: TrainedModel, photos: Records) -> Iterator[pa.Table]:
        tags = {photo.id: self._tags(photo) for photo in photos}
        generation = GenerationConfig(model.config.search, with_confidence=True, samples=_SAMPLES)
        for caption in model.caption_each(((photo.id, photo) for photo in photos), generation, tags):
            samples = () if tags[caption.name] else caption.samples
            most_typical = sorted(
                dict.fromkeys(samples), key=partial(agreement, others=samples), reverse=True
            )
            texts = [text for text in dict.fromkeys([caption.text, *most_typical]) if text]
            yield pa.table([[texts[: 1 + _SAMPLES_KEPT]], [caption.confidence or 0.0]], schema=_SCHEMA)


class TeacherRow(NamedTuple):
    id: str
    labels: list[str]
    written: list[str]
    confidence: float


def captioned_by_teacher(
    settings: TrainSettings, photos: Records, forms: Forms, cache: FeatureCache
) -> list[Record]:
    """Those of the photos whose captions by the teacher are trusted, with these captions."""
    assert settings.learn_from
    photos_of_label = Counter(label for photo in photos for label in photo.labels)
    store = cache.extract(
        TeacherCaptions(StoredModel.of(settings.learn_from), forms, photos_of_label), photos
    )
    rows = [
        TeacherRow(**row)
        for shard in store.shards(photos)
        for row in shard.read(TeacherRow._fields).to_pylist()
    ]
    trusted = most_trusted(rows, settings.trusted_share)

    cache.terminal.say(f"Learning from {len(trusted):,} of {len(rows):,} photos that it captioned")
    evenly_spread = trusted[:: max(len(trusted) // _EXAMPLES_SHOWN, 1)]
    for row in evenly_spread[:_EXAMPLES_SHOWN]:
        cache.terminal.say(f"  {row.id} ({row.confidence:.2f}): {row.written[0]}")

    captions = {row.id: tuple(row.written) for row in trusted}
    return [replace(photo, captions=captions[photo.id]) for photo in photos if photo.id in captions]


def most_trusted(rows: Iterable[TeacherRow], share: float) -> list[TeacherRow]:
    """That share of the photos with each set of labels. Otherwise a rare label might lose all its photos."""
    by_labels = defaultdict(list)
    for row in rows:
        if row.written:
            by_labels[tuple(row.labels)].append(row)
    trusted = []
    for group in by_labels.values():
        group.sort(key=lambda row: -row.confidence)
        trusted += group[: max(round(share * len(group)), 1)]
    return trusted


def student_stage(
    settings: TrainSettings, model: ModelSpec, captioned: Records, by_teacher: Records, store: Store
) -> Stage:
    shards_by_kind = {
        "captioned": store.shards(captioned),
        "labelled": store.shards(photo for photo in by_teacher if photo.labels),
        "unlabelled": store.shards(photo for photo in by_teacher if not photo.labels),
    }
    return mixed_stage(settings, model, shards_by_kind)


def mixed_stage(
    settings: TrainSettings, model: ModelSpec, shards_by_kind: Mapping[str, Shards], weight_of_people: int = 1
) -> Stage:
    """Each kind of photo fills its share of a batch, but people's captions at least a quarter.

    A photo of the kind `captioned` counts as `weight_of_people` of the others.
    """
    weights = {kind: sum(shard.rows for shard in shards) for kind, shards in shards_by_kind.items() if shards}
    if not weights:
        raise InputError(NOTHING_READABLE)
    if "captioned" in weights:
        of_teacher = sum(weights.values()) - weights["captioned"]
        weights["captioned"] = max(weight_of_people * weights["captioned"], of_teacher // 3)

    places_for_each = settings.xe.batch_size / sum(weights.values())
    terms = []
    for kind, weight in weights.items():
        source = Source(kind, shards_by_kind[kind], max(round(places_for_each * weight), 1), model.columns)
        terms.append(CrossEntropy(source, settings.label_smoothing))
    return Stage("xe", model, settings.xe, terms)
