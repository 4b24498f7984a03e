"""Sort the photos of several data sets by what each can teach, and set some aside for validation."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from raycap.data.record import RawData
from raycap.data.selection import Texts
from raycap.engine.datasets import DataSet, texts_of
from raycap.files import fingerprint
from raycap.runs.split import RunSplit
from raycap.text.labels import label_phrase

Kind = Literal["captioned", "labelled", "unlabelled"]
_FEWEST_TO_SET_ONE_ASIDE = 4


class Photo(NamedTuple):
    kind: Kind
    is_validation: bool
    texts: Texts
    """Under its id in the run, with each label as its `label_phrase`."""


class Given(NamedTuple):
    path: str
    data: DataSet
    used_for: Literal["data", "labelled", "unlabelled"]


@dataclass(frozen=True)
class Part:
    """A data set with the photos that the run uses, by their ids in it."""

    given: Given
    photos: dict[str, Photo]

    @property
    def data(self) -> DataSet:
        """Without the other photos, where that can spare their features."""
        data = self.given.data
        if not isinstance(data, RawData):
            return data
        return replace(data, records=[record for record in data.records if record.id in self.photos])


@dataclass(frozen=True)
class Archive:
    parts: list[Part]
    label_names: set[str]
    """As the user wrote them."""

    @classmethod
    def of(cls, given: Sequence[Given], earlier: RunSplit | None = None) -> "Archive":
        """With `earlier`, its validation photos stay so, and none that it learnt from becomes one."""
        parts, names = [], set[str]()
        for number, own in enumerate(given):
            prefix = f"{number + 1}/" if number else ""  # two data sets may use one id
            photos = {}
            for split in ("train", "val"):
                for texts in texts_of(own.data, split):
                    names.update(texts.labels)
                    photos[texts.id] = _photo(texts._replace(id=prefix + texts.id), own, split == "val")
            parts.append(Part(own, _with_validation(photos, earlier)))
        return cls(parts, names)

    def photos(self, kind: Kind, validation: bool = False) -> Iterator[Texts]:
        for part in self.parts:
            yield from (
                one.texts
                for one in part.photos.values()
                if (one.kind, one.is_validation) == (kind, validation)
            )

    def count(self, kind: Kind, validation: bool = False) -> int:
        return sum(1 for _ in self.photos(kind, validation))

    @cached_property
    def label_counts(self) -> Counter[str]:
        """Of the training photos that have labels and no caption."""
        return Counter(label for texts in self.photos("labelled") for label in texts.labels)

    def teaching(self, labels: Iterable[str], unlabelled: bool, most_validation: int) -> "Archive":
        """A photo with none of these labels is as good as unlabelled. Those are kept if `unlabelled`."""
        taught, parts = set(labels), []
        for part in self.parts:
            photos, validating = {}, Counter[Kind]()
            for name, photo in part.photos.items():
                if photo.kind == "labelled" and taught.isdisjoint(photo.texts.labels):
                    photo = Photo("unlabelled", photo.is_validation, photo.texts._replace(labels=()))
                validating[photo.kind] += photo.is_validation
                is_spare = photo.is_validation and validating[photo.kind] > most_validation
                if not is_spare and (photo.kind != "unlabelled" or (unlabelled and not photo.is_validation)):
                    photos[name] = photo
            parts.append(Part(part.given, photos))
        return replace(self, parts=parts)

    def split(self, earlier: RunSplit | None) -> RunSplit:
        trained_on, set_aside = (
            (set(earlier.trained_on), set(earlier.set_aside)) if earlier else (set(), set())
        )
        for part in self.parts:
            for name, photo in part.photos.items():
                if photo.kind != "unlabelled":
                    (set_aside if photo.is_validation else trained_on).add(name)
        references = {texts.id: texts.captions for texts in self.photos("captioned", validation=True)}
        return RunSplit(sorted(trained_on), sorted(set_aside), references)


def _photo(texts: Texts, given: Given, is_validation: bool) -> Photo:
    captions = texts.captions if given.used_for == "data" else ()
    labels = (
        sorted(set(filter(None, map(label_phrase, texts.labels)))) if given.used_for != "unlabelled" else []
    )
    kind: Kind = "captioned" if captions else "labelled" if labels else "unlabelled"
    return Photo(kind, is_validation, Texts(texts.id, captions, labels))


def _with_validation(photos: dict[str, Photo], earlier: RunSplit | None) -> dict[str, Photo]:
    """The data's own validation photos, and a tenth of the captions and of each label that have none."""
    chosen = {name for name, photo in photos.items() if photo.is_validation}
    trained_on = set(earlier.trained_on if earlier else ())
    if earlier:
        chosen = (chosen - trained_on) | (set(earlier.set_aside) & photos.keys())
    groups: dict[str | None, list[str]] = defaultdict(list)
    covered: set[str | None] = set()
    for name, photo in photos.items():
        own: list[str | None] = [None] if photo.kind == "captioned" else [*photo.texts.labels]
        if name in chosen:
            covered.update(own, photo.texts.labels)
        elif name not in trained_on:
            for group in own:
                groups[group].append(name)
    for group, names in groups.items():
        if group not in covered and len(names) >= (_FEWEST_TO_SET_ONE_ASIDE if group else 2):
            picked = sorted(names, key=lambda name: fingerprint(["validation", name]))[
                : max(len(names) // 10, 1)
            ]
            chosen.update(picked)
            covered.update(label for name in picked for label in photos[name].texts.labels)
    return {name: photo._replace(is_validation=name in chosen) for name, photo in photos.items()}
