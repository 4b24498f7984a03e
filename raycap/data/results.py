"""Results files: a caption for each image."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from raycap.data.caption_rows import PAGE, encoded, rows_of_page
from raycap.data.descriptions import Description
from raycap.data.entries import Entry
from raycap.data.names import PhotoNames
from raycap.data.references import References, read_references
from raycap.data.rows import describe
from raycap.data.settings import DataSettings
from raycap.data.tabular import Table, read_annotations
from raycap.errors import InputError
from raycap.files import write_json, writing
from raycap.locations import Location

OUTPUT_SUFFIXES = frozenset({".json", ".csv", ".parquet"})
_FLOAT_ID = re.compile(r"^(\d+)\.0$")
"""As pandas writes a column of whole numbers that once had a gap."""


def write_results(path: Location, captions: Mapping[str, str]) -> None:
    """Ids that are plain whole numbers are written as numbers, as pycocotools needs for COCO."""

    def typed(image_id: str) -> str | int:
        return int(image_id) if image_id.isdecimal() and str(int(image_id)) == image_id else image_id

    write_json(path, [{"image_id": typed(key), "caption": caption} for key, caption in captions.items()])


def write_captions(path: Location, captions: Mapping[str, str]) -> None:
    """In the format of the file's suffix, one of `OUTPUT_SUFFIXES`."""
    rows = [{"image_id": name, "caption": caption} for name, caption in captions.items()]
    with writing(path) as scratch:
        scratch.write_bytes(encoded(rows, path.suffix.lower()))


def read_results(path: Location) -> dict[str, str]:
    """From COCO's results format, or any table with an image and a caption in each row."""
    rows, _ = _result_rows(path)
    return {row.photo: row.captions[0] for row in rows}


def _result_rows(path: Location) -> tuple[list[Description], list[str]]:
    """Rows with exactly one caption each, which may be empty, and notes on the file."""
    source = rows_of_page(path) if path.suffix.lower() == PAGE else read_annotations(path, PhotoNames(()))
    if isinstance(source, Entry) and _is_coco_results(source):
        rows = [Description(one.id("image_id"), one.place, [one.text("caption")]) for one in source.entries()]
        notes = list(filter(None, [source.doubt]))
    else:
        settings = DataSettings(label_column="none")
        if isinstance(source, Table) and "image_id" in source.columns:
            settings = DataSettings(label_column="none", photo_column="image_id")
        reading = describe(source, PhotoNames(()), settings, "caption")
        rows = [
            row._replace(photo=_FLOAT_ID.sub(r"\1", row.photo), captions=row.captions or [""])
            for row in reading.descriptions
        ]
        notes = list(reading.notes)
    seen = set()
    for row in rows:
        if row.photo in seen or len(row.captions) > 1:
            raise _second_caption(path, row.place, row.photo)
        seen.add(row.photo)
    if not rows:
        raise InputError(f'{path}: no captions; give a list of {{"image_id": ..., "caption": ...}}.')
    return rows, [f"{path}: {note}" for note in notes]


def _is_coco_results(document: Entry) -> bool:
    if not isinstance(document.value, list):
        return False
    entries = list(document.entries())
    return not entries or any(entry.has("image_id") and entry.has("caption") for entry in entries)


def _second_caption(path: Location, place: str, image_id: str) -> InputError:
    return InputError(f"{path}, {place}: a second caption for image {image_id}; keep one for each image.")


class Scored(NamedTuple):
    captions: dict[str, str]
    """Under the references' ids."""
    references: References
    notes: list[str]


def read_scored(results: Location, references: Location, settings: DataSettings | None = None) -> Scored:
    """The column options of `settings` are for the references."""
    rows, notes = _result_rows(results)
    known = read_references(references, [row.photo for row in rows], settings or DataSettings())
    matched: dict[str, str] = {}
    for row, image_id in zip(rows, known.ids_of(rows, results), strict=True):
        if image_id is None or not known.captions.get(image_id):
            such = f", whose images are such as {next(iter(known.captions))}" if known.captions else ""
            raise InputError(
                f"{results}, {row.place}: image {row.photo} has no caption in {references}{such}; "
                "give the references of the same split."
            )
        if image_id in matched:
            raise _second_caption(results, row.place, image_id)
        matched[image_id] = row.captions[0]
    return Scored(matched, known, notes + known.notes)


def read_scored_pairs(results: Location, references: Location) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Captions and references under the same ids."""
    scored = read_scored(results, references)
    return scored.captions, scored.references.captions
