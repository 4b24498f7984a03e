"""Turn a table or a JSON document into a description of each photo."""

import difflib
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from raycap.data.readers.attributes import likely_attributes, note_on_attributes
from raycap.data.readers.cells import (
    Role,
    captions_in,
    fact_in,
    flag_of,
    is_header,
    note_on_missing_marks,
    role_of,
    text_of,
)
from raycap.data.readers.coco import coco_descriptions, is_coco
from raycap.data.readers.columns import (
    Columns,
    choose_columns,
    content_of,
    holds_conversations,
    list_columns,
    named_columns,
    photo_of,
    photos_of,
)
from raycap.data.readers.descriptions import Description, NotUnderstoodError
from raycap.data.readers.entries import Entry
from raycap.data.readers.flickr import is_karpathy, karpathy_descriptions
from raycap.data.readers.labels import column_labels
from raycap.data.readers.names import PhotoNames, is_file_name, split_named
from raycap.data.readers.tabular import Row, Table, json_table
from raycap.data.record import SplitName
from raycap.data.settings import AUTO, DataSettings
from raycap.errors import InputError
from raycap.text.facts import as_fact
from raycap.text.phrases import counted

_REVIEW_PAGE_COLUMNS = ["image", "caption", "key"]
"""The first columns of the corrections that the review page exports."""
_PHOTO_KEY = re.compile("[0-9a-f]{32}")
_TYPO_SIMILARITY = 0.75


class Reading(NamedTuple):
    """What one annotation file says, and what to tell the user about it."""

    descriptions: list[Description]
    summary: str
    notes: Sequence[str] = ()
    likely_attributes: Sequence[str] = ()
    """The columns that are not used, and whose values repeat."""


def describe(
    source: Table | Entry,
    names: PhotoNames,
    settings: DataSettings,
    expected: Role | None = None,
    facts: Sequence[str] = (),
) -> Reading:
    """Describe each row's photo.

    `expected` is what the file was given for, if that is known. `facts` are further columns to read.
    """
    if isinstance(source, Table):
        return _describe_table(source, names, settings, expected, facts)
    if is_karpathy(source):
        descriptions = karpathy_descriptions(source)
        return Reading(descriptions, f"Karpathy JSON of {len(descriptions):,} images", source.notes)
    if is_coco(source):
        descriptions = coco_descriptions(source, settings.min_object_size)
        return Reading(descriptions, f"COCO JSON of {len(descriptions):,} images", source.notes)
    return _describe_table(json_table(source), names, settings, expected, facts)


def check_options(tables: Sequence[Table], names: PhotoNames, settings: DataSettings) -> list[str]:
    """Refuse a column option that fits no table. If it may be for a job's other data set, return a note."""
    if not tables:
        return []
    options: dict[Role, str] = {
        "photo": settings.photo_column,
        "caption": settings.caption_column,
        "label": settings.label_column,
        "split": settings.split_column,
    }
    notes = []
    for role, option in options.items():
        if option == AUTO or any(named_columns(table, option) is not None for table in tables):
            continue
        problem = f"has no column {option!r} (the columns are {list_columns(tables[0])})"
        is_typo = any(_is_close_to_a_column(option, table) for table in tables)
        is_for_other_data = not is_typo and all(
            _serves_another_role(table, names, settings, role) for table in tables
        )
        if role == "photo" or not is_for_other_data:
            raise InputError(f"{tables[0].path}: {problem}; correct --{role}-column.")
        notes.append(f"{tables[0].path.name}: {problem}, so --{role}-column does nothing here")
    return notes


def _is_close_to_a_column(option: str, table: Table) -> bool:
    return bool(difflib.get_close_matches(option, table.columns, cutoff=_TYPO_SIMILARITY))


def _serves_another_role(table: Table, names: PhotoNames, settings: DataSettings, role: Role) -> bool:
    """Whether the table is of use without this role, as one of labels is without captions."""
    try:
        columns = choose_columns(table, names, settings)
    except NotUnderstoodError:
        return True
    gives_text = columns.gives("caption") or columns.gives("label")
    return gives_text and not columns.gives(role)


def _describe_table(
    table: Table, names: PhotoNames, settings: DataSettings, expected: Role | None, facts: Sequence[str]
) -> Reading:
    if not table.rows:
        raise NotUnderstoodError(table.path, "has no rows; add some", about_photos=is_header(table.columns))
    columns = choose_columns(table, names, settings, expected, facts)
    _check_has_text(table, columns, names, settings, expected)
    rows = [Row(row.place, fit_to_header(table, columns, row)) for row in table.rows]
    labels_by_row, label_notes = _read_labels(table, columns, rows, settings.label_separator)
    descriptions, row_notes = _describe_rows(table, columns, rows, labels_by_row)
    notes = [
        *table.notes,
        *map(str, columns.notes),
        *label_notes,
        *notes_on_missing_texts(table, [*columns.captions, *columns.facts]),
        *_note_on_short_rows(table, columns),
        *row_notes,
        *_note_on_unlabelled_rows(table, columns, descriptions),
    ]
    summary = f"{counted(len(descriptions), 'row')}; {_summary(table, columns)}"
    return Reading(descriptions, summary, notes, likely_attributes(table, columns))


def _check_has_text(
    table: Table, columns: Columns, names: PhotoNames, settings: DataSettings, expected: Role | None
) -> None:
    """Refuse a table that gives no captions, labels or facts, unless it is meant to give none."""
    roles: list[Role] = [expected] if expected else ["caption", "label"]
    gives_facts = any(index is not None for index in columns.facts)
    if gives_facts or any(columns.gives(role) for role in roles):
        return
    if not expected and _needs_no_text(table, columns, settings):
        return
    named = [index for index, name in enumerate(table.columns) if role_of(name) in roles]
    empty = [index for index in named if not any(table.column(index))]
    if empty:
        raise NotUnderstoodError(table.path, f"its column {list_columns(table, empty)} is empty; fill it in")

    wanted = " or ".join(f"{role}s" for role in roles)
    header = "the columns are" if table.has_header else "it has no header, so the columns are"
    details = [f"{header} {list_columns(table)}"]
    details += [note.decision for note in columns.notes]
    if not expected:
        details += note_on_attributes(likely_attributes(table, columns))
    options = " or ".join(f"--{role}-column" for role in roles)
    if not expected:
        options += ", which also take `none`"
    raise NotUnderstoodError(
        table.path,
        f"no column is known to hold {wanted} ({'; '.join(details)}); say which with {options}",
        about_photos=_lists_photos(table.column(columns.photo), names),
    )


def _needs_no_text(table: Table, columns: Columns, settings: DataSettings) -> bool:
    """Whether an option says `none`, or the table has nothing but the photos' splits or their bytes."""
    for option in (settings.caption_column, settings.label_column):
        if named_columns(table, option) == []:
            return True
    if columns.split is not None:
        return len(table.columns) == 2
    holds_photos = content_of(table.rows[0].cell(columns.photo)) is not None
    return holds_photos and len(table.columns) == 1


def _lists_photos(cells: list[Any], names: PhotoNames) -> bool:
    if content_of(cells[0]):
        return True
    return any(is_file_name(name) or names.has_match(name) for name in map(photo_of, cells) if name)


def fit_to_header(table: Table, columns: Columns, row: Row) -> list[Any]:
    """Return a cell for each column. Surplus cells belong to a text in the last column, left unquoted."""
    width = len(table.columns)
    if not any(text_of(cell) for cell in row.cells[width:]):
        return row.cells + [None] * (width - len(row.cells))

    last = width - 1
    separator = table.separator or ""
    holds_captions = last in columns.captions
    holds_the_only_text = last in columns.labels and not columns.captions
    if not (holds_captions or holds_the_only_text or role_of(table.columns[last]) == "caption"):
        raise InputError(
            f"{table.path}, {row.place}: has {len(row.cells)} cells and the header {width}; "
            f"put text that holds {separator!r} in double quotes."
        )
    joint = separator if holds_captions else ","
    text = joint.join(row.cells[last:]).rstrip(separator)
    return [*row.cells[:last], text]


def _read_labels(
    table: Table, columns: Columns, rows: list[Row], separator: str
) -> tuple[list[list[str]], list[str]]:
    """Return each row's labels from all label columns, and notes on how the cells were split."""
    labels_by_row: list[list[str]] = [[] for _ in rows]
    notes = []
    for index in columns.labels:
        photos = [photo_of(row.cells[columns.photo]) for row in rows]
        cells = [row.cells[index] for row in rows]
        column = column_labels(table.columns[index], cells, photos, separator)
        for labels, further_labels in zip(labels_by_row, column.by_row, strict=True):
            labels.extend(further_labels)
        notes += column.notes
    for row, labels in zip(rows, labels_by_row, strict=True):
        labels.extend(table.columns[index] for index in columns.one_hot if flag_of(row.cells[index]))
    return labels_by_row, notes


def _describe_rows(
    table: Table, columns: Columns, rows: list[Row], labels_by_row: list[list[str]]
) -> tuple[list[Description], list[str]]:
    """Return a description for each photo of each row, and notes on the rows that are left out."""

    @cache
    def needs_a_photo() -> bool:
        """In a typed table, a blank may mean the photo above. Data for training mixes in text-only rows."""
        return table.separator is not None and not holds_conversations(table)

    descriptions = []
    about_several_photos = []
    without_photo = []
    for row, labels in zip(rows, labels_by_row, strict=True):
        description = _describe_row(table, columns, row, labels)
        photo_cell = row.cells[columns.photo]
        further_photos = photos_of(photo_cell)[1:]
        # A shop's text fits each photo of its gallery, but a chat's answer is about all its photos at once.
        if further_photos and description.captions and not isinstance(photo_cell, str):
            about_several_photos.append(row.place)
        elif description.photo:
            descriptions.append(description)
            for photo in further_photos:
                if name := photo_of(photo):
                    descriptions.append(description._replace(photo=name, content=content_of(photo)))
        elif description.captions and needs_a_photo():
            raise InputError(f"{table.path}, {row.place}: names no photo; fill it in, or remove the row.")
        elif description.captions or description.labels:
            without_photo.append(row.place)
    notes = _note_on_rows(about_several_photos, "one text for several photos, so left out")
    notes += _note_on_rows(without_photo, "no photo, so left out")
    return descriptions, notes


def _describe_row(table: Table, columns: Columns, row: Row, labels: list[str]) -> Description:
    content = content_of(row.cells[columns.photo])
    photo = photo_of(row.cells[columns.photo])
    if content is not None and not photo:
        photo = content.key[:16]
    captions = []
    for index in columns.captions:
        captions += captions_in(row.cells[index])
    split = _read_split(table, columns, row)
    key = _review_page_key(table, row)
    return Description(photo, row.place, captions, labels, split, content, key, facts_of(table, columns, row))


def facts_of(table: Table, columns: Columns, row: Row) -> tuple[str, ...]:
    texts = ["" if column is None else fact_in(row.cells[column]) for column in columns.facts]
    return tuple(as_fact(text, f"{table.path}, {row.place}") for text in texts)


def _read_split(table: Table, columns: Columns, row: Row) -> SplitName | None:
    if columns.split is None:
        return None
    text = text_of(row.cells[columns.split])
    split = split_named(text)
    if text and not split:
        raise InputError(
            f"{table.path}, {row.place}: unknown split {text!r}; "
            "use train, val or test, or give --split-column none."
        )
    return split


def _review_page_key(table: Table, row: Row) -> str:
    if table.columns[: len(_REVIEW_PAGE_COLUMNS)] != _REVIEW_PAGE_COLUMNS:
        return ""
    key = text_of(row.cells[_REVIEW_PAGE_COLUMNS.index("key")])
    return key if _PHOTO_KEY.fullmatch(key) else ""


def _note_on_rows(places: list[str], problem: str) -> list[str]:
    """Return one note for all the rows with this problem, or no note if there are none."""
    if not places:
        return []
    if len(places) == 1:
        return [f"{places[0]}: {problem}"]
    return [f"{places[0]} and {len(places) - 1:,} more: {problem}"]


def notes_on_missing_texts(table: Table, indices: Sequence[int | None]) -> list[str]:
    """Name those of these columns in which cells such as `NA` were taken for empty."""
    notes = []
    for index in indices:
        if index is not None:
            notes += note_on_missing_marks(table.columns[index], map(text_of, table.column(index)))
    return notes


def _note_on_short_rows(table: Table, columns: Columns) -> list[str]:
    """Name the rows that end before their first caption, their first label or a one-hot column."""
    last_needed = max((*columns.captions[:1], *columns.labels[:1], *columns.one_hot), default=0)
    places = [row.place for row in table.rows if 1 < len(row.cells) <= last_needed]
    return _note_on_rows(places, f"too few cells, so a {table.separator!r} may be missing and text lost")


def _note_on_unlabelled_rows(table: Table, columns: Columns, descriptions: list[Description]) -> list[str]:
    if not columns.labels:
        return []
    labelled_photos = {row.photo for row in descriptions if row.labels}
    places = [row.place for row in descriptions if row.photo not in labelled_photos]
    problem = f"no label under {list_columns(table, columns.labels)}; fill in any that a row above implies"
    return _note_on_rows(places, problem)


def _summary(table: Table, columns: Columns) -> str:
    parts = [f"photos in column {list_columns(table, [columns.photo])}"]
    if columns.gives("caption"):
        parts.append(f"captions in {list_columns(table, columns.captions)}")
    if columns.gives("label"):
        parts.append(f"labels in {list_columns(table, columns.labels or columns.one_hot)}")
    return "; ".join(parts)
