"""The next round: the captions, labels and facts of the run that a job starts from come along."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from raycap.data.annotations import ANNOTATIONS, RunAnnotations, read_annotations_of
from raycap.data.merging import merge_copies
from raycap.data.places import find_photos_by_key
from raycap.data.readers.discovery import read_data
from raycap.data.record import DataSet, Record, Records, Skipped, each_readable
from raycap.data.settings import NONE, SCENES, DataSettings
from raycap.data.split import Split, SplitRule
from raycap.data.table import PhotoTable, with_keys
from raycap.errors import InputError
from raycap.locations import Location, location
from raycap.methods.settings import TrainSettings
from raycap.models.folder import read_config
from raycap.runs.folder import RunFolder, read_settings
from raycap.text.phrases import counted_subject

FORMAT = "The photos of an earlier run"
_GONE = "an earlier run learnt from it, but it has moved or changed"


def table_after_start(
    sources: Sequence[DataSet], rule: SplitRule, split: Split, settings: TrainSettings, facts: Sequence[str]
) -> PhotoTable:
    """The table of these data sets, and of what comes along from --start."""
    start = location(settings.start) if settings.start else None
    earlier = RunAnnotations()
    if start and (start / ANNOTATIONS).is_file():
        earlier = read_annotations_of(start, facts)
    sources = with_keys(sources, earlier.photos)
    given = [record for source in sources for record in source.records]

    # A tagger keeps its examples, so new names need nothing else. The small captioner would forget.
    has_names_alone = _are_names_alone(given, settings)
    of_start = None
    if start and earlier.photos and not (has_names_alone and read_config(start).base_name):
        of_start = _found_again(start, earlier, given)
        if not has_names_alone:
            _check_few_are_gone(of_start, earlier, settings.max_skipped)

    table = PhotoTable.of_keyed(sources, rule, split, of_start)
    notes = table.notes
    if start and not earlier.photos and not has_names_alone:
        notes = notes + _notes_on_what_stays_behind(start, settings, table)
    not_read = () if of_start else earlier.photos
    handed_on = RunAnnotations(
        _photos_to_hand_on(table, given, not_read), facts, _containers(sources, earlier)
    )
    return replace(table, notes=notes, handed_on=handed_on)


def start_has_a_tagger(settings: TrainSettings) -> bool:
    if not settings.start:
        return False
    config = read_config(settings.start)
    return bool(config.base_name and config.names)


def _are_names_alone(given: Records, settings: TrainSettings) -> bool:
    if settings.learn_from or settings.pick or any(photo.captions or any(photo.facts) for photo in given):
        return False
    has_a_list_of_names = bool(getattr(settings, "names", None))  # only a base's settings have one
    return has_a_list_of_names or any(photo.labels or photo.has_no_name for photo in given)


def _found_again(start: Location, earlier: RunAnnotations, given: Records) -> DataSet:
    """The earlier run's photos, wherever they are now."""
    given_keys = {photo.key for photo in given}
    if any(not photo.path and photo.key not in given_keys for photo in earlier.photos):
        given = [*given, *_photos_inside(earlier.containers)]
    found = find_photos_by_key(earlier.photos, given)
    annotated_files = {photo.path for photo in given if photo.path and photo.is_annotated}

    records: dict[str, Record] = {}
    missing = []
    for photo in earlier.photos:
        if now := found.get(photo.key):
            records[now.key] = replace(photo, image=now.image, key=now.key)
        elif (photo.captions or photo.labels or any(photo.facts)) and photo.path not in annotated_files:
            missing.append(Skipped(photo.id, str(photo.path or photo.id), _GONE))

    captioned = sum(bool(photo.captions) for photo in records.values())
    labelled = sum(bool(photo.labels) for photo in records.values())
    photos_come = counted_subject(len(records), "photo", "comes", "come")
    note = f"{photos_come} along, {captioned:,} with captions and {labelled:,} with labels"
    return DataSet(FORMAT, str(start), list(records.values()), missing=missing, notes=[note])


def _photos_inside(containers: Sequence[str]) -> list[Record]:
    photos_alone = DataSettings(caption_column=NONE, label_column=NONE, max_skipped=1)
    photos = []
    for container in containers:
        with suppress(InputError):  # its photos then count as gone
            keyed, _ = each_readable(read_data(container, photos_alone).records, Record.with_key)
            photos += [replace(photo, captions=(), labels=()) for photo in keyed]
    return photos


def _check_few_are_gone(of_start: DataSet, earlier: RunAnnotations, max_skipped: float) -> None:
    """Without its earlier captions, the model would forget them."""
    captioned = {photo.id for photo in earlier.photos if photo.captions}
    gone = [entry for entry in of_start.missing if entry.id in captioned]
    if len(gone) > max_skipped * len(captioned):
        raise InputError(
            f"{of_start.source}: {len(gone):,} of its {len(captioned):,} captioned photos have moved or "
            f"changed, such as {gone[0].file}; give the folder where they are now with --unlabelled, or "
            "their data again with --data. To go on without them, give --max-skipped 1."
        )


def _notes_on_what_stays_behind(start: Location, settings: TrainSettings, table: PhotoTable) -> list[str]:
    """For a start that keeps no annotations: a model's own folder, or a run of an earlier release."""
    keys = {photo.key for photo in table.photos if photo.is_annotated}
    trained_on = table.earlier.trained_on
    if trained_on and trained_on <= keys:
        return []
    if (start.parent / ANNOTATIONS).is_file():
        return [f"{start} is a model alone, so no caption comes along; --start {start.parent} brings them"]

    config = RunFolder(start).config
    stored = read_settings(config).values if config.is_file() else {}
    options = []
    for use in ("data", "labelled"):
        value = stored.get(use) or []
        for path in [value] if isinstance(value, str) else value:
            if path != SCENES and path not in getattr(settings, use):
                options += [f"--{use}", path]
    if stored and not options:
        return []
    what_to_give = shlex.join(options) if options else "the data that it learnt from"
    return [
        f"{start} keeps no list of its captions, so none comes along, and the model will forget what it no "
        f"longer sees; give {what_to_give} too, unless you have under another path"
    ]


def _photos_to_hand_on(table: PhotoTable, given: Records, not_read: Records) -> list[Record]:
    """`not_read` are the start's photos where this run had no need of them. A later one still may."""
    photos = {photo.key: photo for photo in table.merged}
    copies_by_key: dict[str, list[Record]] = {}
    for record in given:
        copies_by_key.setdefault(record.key, []).append(record)
    for photo in not_read:
        copies = copies_by_key.get(photo.key, [])
        photos[photo.key] = replace(merge_copies(copies, photo), image=copies[0].image) if copies else photo

    scenes = {photo.key for source in table.sources if source.source == SCENES for photo in source.records}
    return [photo for photo in photos.values() if photo.split != "test" and photo.key not in scenes]


def _containers(sources: Sequence[DataSet], earlier: RunAnnotations) -> list[str]:
    with_photos_inside = [
        source.source
        for source in sources
        if source.source != SCENES and not all(photo.path for photo in source.records)
    ]
    return list(dict.fromkeys([*earlier.containers, *with_photos_inside]))
