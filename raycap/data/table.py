"""The one table of a run's photos. Files with the same bytes are one photo, whatever their names."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from raycap.data.annotations import RunAnnotations
from raycap.data.merging import merge_copies
from raycap.data.places import find_photos_by_key
from raycap.data.record import (
    DataSet,
    Record,
    Records,
    Skipped,
    SplitName,
    each_readable,
    skipped_lines,
    some_names,
)
from raycap.data.settings import SCENES
from raycap.data.split import NO_SPLIT, Split, SplitRule, split_photos
from raycap.errors import InputError
from raycap.locations import location
from raycap.text.phrases import counted_subject

_MOVED = "it has a correction, but has moved or changed"


@dataclass(frozen=True)
class PhotoTable:
    photos: list[Record]
    """One record for each key, in the order of the data sets."""
    sources: list[DataSet]
    """The data sets, with the keys of their records filled in."""
    earlier: Split
    """The split of the runs that this one builds on."""
    notes: list[str]
    merged: Records = ()
    """The photos before any was drawn for validation."""
    handed_on: RunAnnotations = field(default_factory=RunAnnotations)
    """What a run that starts from this one may take over."""

    @classmethod
    def of(cls, sources: Sequence[DataSet], rule: SplitRule, earlier: Split = NO_SPLIT) -> "PhotoTable":
        """Merge and split the data sets' photos."""
        return cls.of_keyed(with_keys(sources), rule, earlier)

    @classmethod
    def of_keyed(
        cls, sources: Sequence[DataSet], rule: SplitRule, earlier: Split, of_start: DataSet | None = None
    ) -> "PhotoTable":
        """`sources` are from `with_keys`. `of_start` comes along from the run that a job starts from."""
        all_sources = [of_start, *sources] if of_start else list(sources)
        came_along = {record.key for record in of_start.records} if of_start else set()
        copies_of_each_photo = []
        merged = []
        for records in _group_by_key(all_sources):
            earlier_record = records.pop(0) if records[0].key in came_along else None
            copies_of_each_photo.append(records)
            merged.append(merge_copies(records, earlier_record))
        photos = split_photos(merged, all_sources, rule, earlier)
        return cls(photos, all_sources, earlier, _notes(copies_of_each_photo, merged, photos), merged)

    def of_split(self, split: SplitName) -> list[Record]:
        return [photo for photo in self.photos if photo.split == split]

    def captioned(self, split: SplitName) -> list[Record]:
        return [photo for photo in self.of_split(split) if photo.captions]

    @property
    def skipped(self) -> list[Skipped]:
        return [entry for data in self.sources for entry in data.unlisted + data.missing]

    def lines(self) -> list[str]:
        """Tell the user what the readers made of the files, and which photos were skipped or merged."""
        reader_notes = [f"{data.source}: {note}" for data in self.sources for note in data.notes]
        return [*reader_notes, *skipped_lines(self.skipped), *self.notes]


def with_keys(sources: Sequence[DataSet], of_start: Records = ()) -> list[DataSet]:
    """Give each record its key, and each correction its photo. `of_start` are an earlier run's photos.

    Every file that has no key yet is read, since its size and time would not show that a photo was turned
    or swapped.
    """
    keyed = [_with_keys(data) for data in sources]
    overruled = {(photo.key, text) for photo in of_start for text in photo.overruled}
    keyed[1:] = [_as_later_data(data, overruled) for data in keyed[1:]]
    return [_with_corrections(data, keyed) for data in keyed]


def _with_keys(data: DataSet) -> DataSet:
    """Hash each record's file. A record whose file cannot be read becomes missing."""
    if all(record.key for record in data.records):
        return data
    records, unreadable = each_readable(data.records, lambda photo: photo if photo.key else photo.with_key())
    return replace(data, records=records, missing=data.missing + unreadable)


def _as_later_data(data: DataSet, overruled: set[tuple[str, str]]) -> DataSet:
    """A table that is given by itself after other data corrects the photos that it shares with that.

    It does not where it only repeats a caption that an earlier round has corrected.
    """
    if data.source == SCENES or not location(data.source).is_file():
        return data
    records = [
        replace(record, corrected=any((record.key, text) not in overruled for text in record.captions))
        for record in data.records
    ]
    return replace(data, records=records)


def _with_corrections(data: DataSet, sources: Sequence[DataSet]) -> DataSet:
    """Turn the corrections from the review page into records of the photos that have their keys."""
    if not data.corrections:
        return data
    given = [record for source in sources for record in source.records]
    corrections = [
        correction if correction.key else _by_name(correction, given) for correction in data.corrections
    ]
    photos = find_photos_by_key([row for row in corrections if row.key], given, data.around)

    records = []
    lost = []
    for correction in corrections:
        if photo := photos.get(correction.key):
            found = replace(correction, id=photo.id, image=photo.image, key=photo.key)
            records.append(replace(found, split=photo.split, rotation=photo.rotation))
        else:
            lost.append(Skipped(correction.id, correction.id, _MOVED))
    if 2 * len(lost) > len(corrections):
        raise InputError(
            f"{data.source}: {len(lost):,} of {len(corrections):,} corrected photos have moved or changed, "
            f"or are on another machine, such as {lost[0].id}; put the table in their folder, or give that "
            "with --unlabelled too."
        )
    return replace(
        data, records=data.records + records, missing=data.missing + lost, corrections=[], around=[]
    )


def _by_name(correction: Record, given: Records) -> Record:
    """Give a row that was added by hand the key of its file, or of the one given photo with its name."""
    keyed, _ = each_readable([correction], Record.with_key)
    keys = {record.key for record in keyed} or {record.key for record in given if record.id == correction.id}
    return replace(correction, key=keys.pop()) if len(keys) == 1 else correction


def _group_by_key(sources: Sequence[DataSet]) -> list[list[Record]]:
    """Return the records of each photo. The first record of each has an id that no other photo has."""
    copies_by_key: dict[str, list[Record]] = defaultdict(list)
    taken_ids = set()
    for number, data in enumerate(sources, start=1):
        for record in data.records:
            if record.key not in copies_by_key:
                while record.id in taken_ids:  # two data sets may use one id for different photos
                    record = replace(record, id=f"{number}/{record.id}")
                taken_ids.add(record.id)
            copies_by_key[record.key].append(record)
    return list(copies_by_key.values())


def _notes(copies_of_each_photo: list[list[Record]], merged: list[Record], split: list[Record]) -> list[str]:
    """Name the photos that merging or splitting changed. The lists have the photos in the same order."""
    repeated = []
    in_train_and_held_out = []
    corrected = []
    withdrawn = []
    relabelled = []
    learnt_earlier = []
    for copies, before_split, photo in zip(copies_of_each_photo, merged, split, strict=True):
        given_splits = {copy.split for copy in copies}
        if sum(not (copy.corrected or copy.relabelled or copy.corrects_facts) for copy in copies) > 1:
            repeated.append(photo.id)
        if "train" in given_splits and len(given_splits) > 1:
            in_train_and_held_out.append(photo.id)
        if photo.corrected and photo.captions:
            corrected.append(photo.id)
        if photo.corrected and not photo.captions:
            withdrawn.append(photo.id)
        if photo.relabelled:
            relabelled.append(photo.id)
        if before_split.split == "val" and photo.split == "train":
            learnt_earlier.append(photo.id)
    cases = [
        (repeated, "is given more than once, and counts once", "are given more than once, and count once"),
        (
            in_train_and_held_out,
            "is given for training and held out too, so it is held out",
            "are given for training and held out too, so they are held out",
        ),
        (
            corrected,
            "has a corrected caption in place of its earlier ones",
            "have a corrected caption in place of their earlier ones",
        ),
        (withdrawn, "has had its captions withdrawn", "have had their captions withdrawn"),
        (
            relabelled,
            "has the name that you gave it last, or none, in place of any earlier label",
            "have the name that you gave them last, or none, in place of any earlier label",
        ),
        (
            learnt_earlier,
            "is no validation photo, since an earlier run learnt from it",
            "are no validation photos, since an earlier run learnt from them",
        ),
    ]
    return [
        f"{counted_subject(len(ids), 'photo', singular, plural)}: {some_names(ids)}"
        for ids, singular, plural in cases
        if ids
    ]
