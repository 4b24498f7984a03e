"""Karpathy and Fei-Fei's `dataset_*.json` splits of COCO and Flickr."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from raycap.data.descriptions import Description
from raycap.data.entries import Entry
from raycap.data.flickr import PHOTO_FOLDERS
from raycap.data.folders import Folder
from raycap.data.record import RawData, Record, Split
from raycap.data.splits import split_named
from raycap.locations import Location, stamps


def is_karpathy(document: Entry) -> bool:
    images = document.value["images"] if document.has("images") else None
    return isinstance(images, list) and bool(images) and next(document.entries("images")).has("sentences")


def read_karpathy(document: Entry) -> RawData:
    """Look for the photos in the usual folders beside the file and one folder up, or else anywhere below."""
    path = document.path
    bases = [base / name for base in (path.parent, path.parent.parent) for name in ("", *PHOTO_FOLDERS)]
    folders = cache(lambda inner: [base / inner for base in bases if (base / inner).is_dir()] or bases[:1])
    images = list(document.entries("images"))
    places: list[list[Location]] = []
    for image in images:
        try:
            places.append([folder / image.text("filename") for folder in folders(_inner_folder(image))])
        except OSError as error:
            raise image.error(f'"filepath": {error.strerror}; correct the entry.') from None
    present = stamps(file for files in places for file in files)
    records = []
    for image, files in zip(images, places, strict=True):
        file = next((file for file in files if file in present), files[0])
        records.append(Record(karpathy_id(image), file, _split(image), karpathy_captions(image)))
    if not present:
        records = list(_found_by_name(records, document))
    return RawData("Karpathy JSON", str(path), records, annotations=[path])


def _found_by_name(records: list[Record], document: Entry) -> Iterator[Record]:
    folder = Folder.around(document.path)
    for record, image in zip(records, document.entries("images"), strict=True):
        place = f"{document.path}, {image.place}"
        match = folder.names.match(image.text("filename"), place, split=record.split)
        yield replace(record, image=folder.photos[match.photo]) if match else record


def karpathy_descriptions(document: Entry) -> list[Description]:
    return [
        Description(
            f"{_inner_folder(image)}/{image.text('filename')}".lstrip("/"),
            image.place,
            karpathy_captions(image),
            split=_split(image) if image.has("split") else None,
        )
        for image in document.entries("images")
    ]


def _inner_folder(image: Entry) -> str:
    return image.text("filepath") if image.has("filepath") else ""


def _split(image: Entry) -> Split:
    if not (split := split_named(image.text("split"))):
        raise image.error(f"unknown split {image.text('split')!r}; use train, restval, val or test.")
    return split


def karpathy_id(image: Entry) -> str:
    """The COCO id or else the file name; `imgid` is only a running number."""
    return image.id("cocoid" if image.has("cocoid") else "filename")


def karpathy_captions(image: Entry) -> tuple[str, ...]:
    return tuple(sentence.text("raw") for sentence in image.entries("sentences"))
