"""Adds what describes many photos: tables, saved corrections and split lists."""

from collections import defaultdict

from raycap.data.images import suffix_of
from raycap.data.readers.attributes import note_on_attributes
from raycap.data.readers.columns import choose_columns, named_columns
from raycap.data.readers.corrections import corrections_in, has_verdicts, is_saved_table
from raycap.data.readers.descriptions import Description, NotUnderstoodError, merged_facts
from raycap.data.readers.filled_cells import FilledCells
from raycap.data.readers.findings import Findings
from raycap.data.readers.names import (
    PhotoNames,
    base_name,
    folders_of,
    is_file_name,
    is_storage_word,
    parent_of,
    photos_elsewhere,
    split_of_file,
    split_of_folders,
    words_of,
)
from raycap.data.readers.output import is_output
from raycap.data.readers.packed import Packed
from raycap.data.readers.rows import check_options, describe
from raycap.data.readers.tabular import TABLES, WORKBOOKS, Table, read_annotations
from raycap.data.readers.unused import is_paperwork
from raycap.data.record import Record
from raycap.data.settings import AUTO, DataSettings
from raycap.errors import InputError
from raycap.files import read_lines
from raycap.locations import Location, is_out_of_reach, location
from raycap.text.phrases import counted

_CORRECTION_WORDS = {"correction", "corrections", "corrected"}
_COLUMN_SETTINGS = ("photo_column", "caption_column", "label_column", "split_column")
_SAMPLE_ROWS = 100
_MAX_TEXT_TABLE_BYTES = 100 << 20
"""A larger `.txt` in a folder holds word vectors or the like."""


class NoSuchColumnError(InputError):
    """A column option fits no table of this data set. It may be meant for another of the job's."""

    def __init__(self, message: str, setting: str = "") -> None:
        super().__init__(message)
        self.setting = setting


def add_tables(found: Findings) -> frozenset[str]:
    """Return the column settings that name a column of one of the tables."""
    names = PhotoNames(found.photos)
    samples: list[Table] = []  # the first rows of each table, to check the column options against
    saved: dict[str, Table] = {}
    for name, file in _table_files(found):
        with found.reading(name):
            if reason := _reason_to_pass_over(found, name, file):
                found.unused[name] = reason
            elif not _add_split_list(found, name, file, names):
                _add_table(found, name, file, names, samples, saved)
    # Of two rows for one photo the later counts, so the newest table comes last.
    for name, table in sorted(saved.items(), key=lambda entry: entry[1].path.stat().st_mtime_ns):
        _add_saved_table(found, name, table, names)
    if not found.is_one_file:
        _check_column_options(found, samples, names)
    return frozenset(setting for table in samples for setting in _fitting_settings(table, found.settings))


def _fitting_settings(table: Table, settings: DataSettings) -> list[str]:
    return [name for name in _COLUMN_SETTINGS if named_columns(table, getattr(settings, name)) is not None]


def _check_column_options(found: Findings, samples: list[Table], names: PhotoNames) -> None:
    """Check one option at a time, so that an error can say which it is about."""
    for setting in _COLUMN_SETTINGS:
        others = {name: AUTO for name in _COLUMN_SETTINGS if name != setting}
        fits = any(setting in _fitting_settings(table, found.settings) for table in samples)
        if fits or getattr(found.settings, setting) == AUTO:
            continue
        for table in samples:  # the options that fit help to tell what the tables are for
            for name in _fitting_settings(table, found.settings):
                others.pop(name, None)
        try:
            found.notes += check_options(samples, names, found.settings.model_copy(update=others))
        except InputError as error:
            raise NoSuchColumnError(str(error), setting) from None


def _table_files(found: Findings) -> list[tuple[str, Location]]:
    """Return the files that may be tables. Those that are named as corrections come last, the newest last."""
    tables = []
    corrections = []
    for name, file in found.unread.items():
        if isinstance(file, bytes) or is_out_of_reach(file):
            continue
        may_be_table = suffix_of(name) in (*TABLES, *WORKBOOKS) and not is_paperwork(name)
        if not (may_be_table or found.is_one_file):
            continue
        if is_corrections(name):
            corrections.append((name, file))
        else:
            tables.append((name, file))
    corrections.sort(key=lambda entry: entry[1].stat().st_mtime_ns)
    return tables + corrections


def _reason_to_pass_over(found: Findings, name: str, file: Location) -> str | None:
    if file == found.path:
        return None
    if suffix_of(name) == ".txt" and file.stat().st_size > _MAX_TEXT_TABLE_BYTES:
        return "too large to be taken for a table; if it is one, give its path"
    if is_output(file):
        return "raycap wrote it; to use its captions as yours, give its path"
    return None


def _add_split_list(found: Findings, name: str, file: Location, names: PhotoNames) -> bool:
    """Read a file such as `val.txt`, with a photo on each line. Return False if it is no such list."""
    split = split_of_file(name)
    if not split or suffix_of(name) != ".txt" or not is_storage_word(words_of(file.stem)[-1]):
        return False
    beside = parent_of(name)
    lines = [line.strip() for _, line in read_lines(file)]
    photo_lines = [line for line in lines if names.find(line, beside)]
    if 2 * len(photo_lines) <= len(lines):
        return False
    if "ImageSets/" in name and "ImageSets/Main/" not in name:  # Pascal VOC's lists for its other tasks
        found.unused[name] = "only the splits of ImageSets/Main count"
        return True
    for line in photo_lines:
        if match := names.match(line, str(file), beside, split):
            found.set_split(match.photo, split, str(file), line)
    found.notes.append(f"{name}: {len(photo_lines):,} photos of the {split} split")
    return True


def _add_table(
    found: Findings,
    name: str,
    file: Location,
    names: PhotoNames,
    samples: list[Table],
    saved: dict[str, Table],
) -> None:
    source = read_annotations(file, names)
    # A person who ticks a draft on the review page makes it theirs, even if raycap filled a cell with it.
    filled_note = ""
    if isinstance(source, Table) and not has_verdicts(source):
        filled_note = _empty_filled_cells(found, name, source, names)
    if isinstance(source, Table) and is_saved_table(source):
        saved[name] = source
        return

    settings = found.settings
    if isinstance(source, Table):
        samples.append(Table(file, source.columns, source.rows[:_SAMPLE_ROWS], source.has_header))
        if found.is_one_file:  # now, since a mistyped option explains any error below
            _check_column_options(found, samples, names)
        elif is_corrections(name):  # an option that does not fit it is for the table that it corrects
            unfitting = set(_COLUMN_SETTINGS) - set(_fitting_settings(source, settings))
            settings = settings.model_copy(update=dict.fromkeys(unfitting, AUTO))
    try:
        reading = describe(source, names, settings, facts=found.facts)
    except NotUnderstoodError as error:
        if not filled_note:
            raise
        raise NotUnderstoodError(file, f"{filled_note}, so {error.reason}") from None
    _add_rows(found, name, file, reading.descriptions, names)
    for note in (reading.summary, *reading.notes, *note_on_attributes(reading.likely_attributes)):
        found.notes.append(f"{name}: {note}")


def _empty_filled_cells(found: Findings, name: str, table: Table, names: PhotoNames) -> str:
    """Do this before the columns are chosen, so that raycap's never displaces a person's. Return its note."""

    def photo_column() -> int:
        return choose_columns(table, names, found.settings).photo

    def file_of(written: str) -> Location | None:
        photos = names.find(written, parent_of(name))
        return found.folder.photos.get(photos[0]) if photos else None

    count = FilledCells(table.path.parent).empty_in(table, photo_column, file_of)
    if not count:
        return ""
    note = f"raycap filled {count:,} cells, which count as empty until you edit them"
    found.notes.append(f"{name}: {note}")
    return note


def _add_saved_table(found: Findings, name: str, table: Table, names: PhotoNames) -> None:
    """Add the rows from a review page. They find their photos by key, once all data sets are read."""
    rows = [
        row
        for row in corrections_in(table, found.facts)
        if row.caption or row.labels or row.has_no_name or any(row.facts)
    ]
    if not rows and found.is_one_file:
        raise InputError(f"{table.path}: has no caption and no name; tick some on its page, and save again.")
    for row in rows:
        file = location(row.photo) if row.photo.startswith("/") else table.path.parent / row.photo
        if not row.key:  # added by hand, so its name is all there is to go by
            match = names.match(row.photo, f"{table.path}, {row.place}", parent_of(name), None)
            file = found.folder.photos.get(match.photo, file) if match else file
        correction = Record(
            id=row.photo or row.key,
            image=file,
            split="train",
            captions=(row.caption,) if row.caption else (),
            labels=row.labels,
            corrected=bool(row.caption),
            key=row.key,
            facts=row.facts,
            relabelled=bool(row.labels) or row.has_no_name,
            has_no_name=row.has_no_name,
            corrects_facts=any(row.facts),
        )
        found.corrections.append(correction)

    captions = sum(bool(row.caption) for row in rows)
    named = sum(bool(row.labels) or row.has_no_name for row in rows)
    note = (
        f"{name}: saved from a review page, with {counted(captions, 'caption')} and {counted(named, 'name')}"
    )
    if values := sum(bool(value) for row in rows for value in row.facts):
        note += f", and {counted(values, 'value')} of {', '.join(found.facts)}"
    found.notes.append(note)


def _add_rows(found: Findings, name: str, file: Location, rows: list[Description], names: PhotoNames) -> None:
    rows, photos = photos_of_rows(found, name, file, rows, names)
    _annotate_from_rows(found, name, file, rows, photos)


def photos_of_rows(
    found: Findings, name: str, file: Location, rows: list[Description], names: PhotoNames
) -> tuple[list[Description], list[str]]:
    """Return the rows with their splits, and each row's photo by its id in `found.photos`."""
    beside = parent_of(name)
    holds_photos = any(row.content is not None for row in rows)
    file_split = split_of_file(name)
    if holds_photos and not file_split:
        file_split = split_of_folders(folders_of(name))
    rows = [row._replace(split=row.split or file_split) for row in rows]

    # A table that is given by itself may bring its photos, or point to them. Then those are the data.
    if found.is_one_file and holds_photos:
        found.photos.clear()
    elif found.is_one_file:
        distant = photos_elsewhere({row.photo for row in rows}, found.photos, names)
        if distant:
            found.photos = {photo.id: photo.file for photo in distant.values()}
            ids = {written: photo.id for written, photo in distant.items()}
            rows = [row._replace(photo=ids.get(row.photo, row.photo)) for row in rows]
            names = PhotoNames(found.photos)
            beside = ""

    return rows, _matched_photos(found, name, file, rows, names, beside)


def _matched_photos(
    found: Findings, name: str, file: Location, rows: list[Description], names: PhotoNames, beside: str
) -> list[str]:
    """Return each row's photo. One that is not here gets the path at which it was expected."""
    naming_rows = [row for row in rows if row.content is None]
    matches = names.resolve(naming_rows, file, beside)
    if rows and len(naming_rows) == len(rows) and not any(matches):
        problem = f"names no photo that is here, but such as {rows[0].photo!r}"
        if not any(is_file_name(row.photo) for row in rows):
            raise NotUnderstoodError(file, f"{problem}; give --photo-column", about_photos=False)
        found.notes.append(f"{name}: {problem}")

    remaining_matches = iter(matches)
    photos = []
    for row in rows:
        if row.content is None:
            expected_path = f"{beside}/{row.photo}".lstrip("/")
            photos.append(next(remaining_matches) or expected_path)
        else:
            photos.append(_add_embedded_photo(found, row.photo, row.content))
    return photos


def _add_embedded_photo(found: Findings, name: str, content: Packed) -> str:
    """Add a photo that a table holds, and return its id. Two such photos may have had one name."""
    if name in found.photos and found.photos[name] != content:
        name = f"{content.key[:16]}/{name}"
        found.photos[name] = content
    found.photos.setdefault(name, content)
    return name


def _annotate_from_rows(
    found: Findings, name: str, file: Location, rows: list[Description], photos: list[str]
) -> None:
    captions_by_photo: dict[str, list[str]] = defaultdict(list)
    for row, photo in zip(rows, photos, strict=True):
        captions_by_photo[photo] += row.captions
        annotations = found.annotations[photo]
        annotations.labels.update(row.labels)
        annotations.facts = merged_facts([annotations.facts, row.facts])
        if row.split:
            found.set_split(photo, row.split, f"{file}, {row.place}", row.photo)
    replaces_captions = is_corrections(name)
    for photo, captions in captions_by_photo.items():
        annotations = found.annotations[photo]
        if captions and replaces_captions:
            annotations.captions = []
            annotations.corrected = True
        annotations.add_captions(captions)


def is_corrections(name: str) -> bool:
    """Whether a table's name says that its captions replace earlier ones."""
    return any(word in _CORRECTION_WORDS for word in words_of(base_name(name)))
