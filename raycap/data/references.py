"""Reference captions, from anything that a job reads, matched to the ids of a results file."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import get_args

from raycap.data.coco import captions_by_image
from raycap.data.descriptions import Description
from raycap.data.discovery import read_data
from raycap.data.entries import Entry
from raycap.data.karpathy import is_karpathy, karpathy_captions, karpathy_id
from raycap.data.names import PhotoNames, is_file_name
from raycap.data.prepared import is_prepared, open_prepared
from raycap.data.record import Split
from raycap.data.rows import check_options, describe
from raycap.data.settings import DataSettings
from raycap.data.tabular import Table, read_annotations
from raycap.data.webdataset import is_shard
from raycap.errors import InputError
from raycap.locations import Location


@dataclass
class References:
    captions: dict[str, list[str]]
    """By id."""
    files: dict[str, str] = field(default_factory=dict)
    """Ids by file name, where the two differ."""
    running: dict[str, str] = field(default_factory=dict)
    """Ids by Karpathy's running number, where there is no COCO id to mistake it for."""
    domains: dict[str, set[str]] = field(default_factory=dict)
    """The ids of nocaps' in-, near- and out-domain images."""
    notes: list[str] = field(default_factory=list)

    def ids_of(self, results: list[Description], path: Location) -> list[str | None]:
        """A result may name its image by id or by file."""
        others = [row for row in results if row.photo not in self.captions]
        photos = PhotoNames({*self.files} or self.captions).resolve(others, path)
        if self.files and len(others) < len(results):  # among known ids, an unknown 5 is not 5.jpg
            photos = [
                photo if is_file_name(row.photo) else None for row, photo in zip(others, photos, strict=True)
            ]
        files = iter(photos)
        names = [row.photo if row.photo in self.captions else next(files) for row in results]
        ids = [name if name in self.captions else self.files.get(name or "") for name in names]
        if not others or not all(row.photo in self.running for row in results):
            return ids
        counted: list[str | None] = [self.running[row.photo] for row in results]
        if all(ids) and ids != counted:
            raise InputError(
                f"{path}: its ids fit both the references' file names and their imgid; "
                "write each image's file name with its suffix."
            )
        return counted


def read_references(path: Location, wanted: Collection[str], settings: DataSettings) -> References:
    """The photos need not be there. `wanted` are the results' ids, which show a table's photo column."""
    if path.is_dir() or is_shard(path.name):
        return _from_data_set(path, settings)
    names = PhotoNames(wanted)
    source = read_annotations(path, names)
    if isinstance(source, Entry) and (source.has("images") or source.has("annotations")):
        return _from_document(source)
    notes = check_options([source], names, settings) if isinstance(source, Table) else []
    reading = describe(source, names, settings.model_copy(update={"label_column": "none"}), "caption")
    captions: dict[str, list[str]] = defaultdict(list)
    for photo, row in zip(names.resolve(reading.descriptions, path), reading.descriptions, strict=True):
        captions[photo or row.photo] += row.captions
    return References(dict(captions), notes=[f"{path}: {note}" for note in (*reading.notes, *notes)])


def _from_document(document: Entry) -> References:
    images = list(document.entries("images")) if document.has("images") else []
    if is_karpathy(document):
        found = References({karpathy_id(image): list(karpathy_captions(image)) for image in images})
        for image in images:
            found.files[image.text("filename")] = karpathy_id(image)
            if image.has("imgid") and not image.has("cocoid"):
                found.running[image.id("imgid")] = karpathy_id(image)
    elif images and not document.has("annotations"):
        raise InputError(
            f"{document.path}: lists images without captions; give the file that has the annotations."
        )
    else:
        found = References(captions_by_image(document))
        for image in images:
            if image.has("file_name"):
                found.files[image.text("file_name")] = image.id("id")
            if image.has("domain"):
                found.domains.setdefault(image.text("domain"), set()).add(image.id("id"))
    found.notes += [f"{document.path}: {document.doubt}"] if document.doubt else []
    return found


def _from_data_set(path: Location, settings: DataSettings) -> References:
    if is_prepared(path):
        data = open_prepared(path)
        every = (texts for split in get_args(Split) for texts in data.texts(split))
        return References({texts.id: list(texts.captions) for texts in every if texts.captions})
    raw = read_data(settings.model_copy(update={"data": str(path), "max_skipped": 1}), captioned=False)
    return References(
        {record.id: list(record.captions) for record in raw.records if record.captions},
        {record.file: record.id for record in raw.records},
        notes=raw.notes,
    )
