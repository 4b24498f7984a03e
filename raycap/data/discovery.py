"""Recognise a data set from its folder, and check it before any long work."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress

from raycap.data.coco import OUTLINES, caption_file, has_photo_folder, instance_file, read_coco
from raycap.data.entries import Entry
from raycap.data.flickr import flickr8k_token_file, read_flickr8k
from raycap.data.folders import Folder
from raycap.data.karpathy import is_karpathy, read_karpathy
from raycap.data.openimages import is_open_images, read_open_images
from raycap.data.own import read_own
from raycap.data.prepared import split_limit
from raycap.data.record import RawData, Record, Skipped
from raycap.data.scenes import draw_scenes
from raycap.data.settings import SCENES, DataSettings
from raycap.data.unused import unused_notes, why_unused
from raycap.errors import InputError
from raycap.files import fingerprint
from raycap.locations import Location, files_below, location, stamps
from raycap.text.tokenizer import tokenize

MAX_CAPTION_WORDS = 500
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


def read_data(settings: DataSettings, captioned: bool = True, classes: Sequence[str] = ()) -> RawData:
    """Read the annotations of `settings.data`. Records come in a fixed, shuffled order.

    A data set that is not `captioned` may have labels alone. `classes` narrows Open Images down.
    """
    if settings.data == SCENES:
        raw = draw_scenes(settings.max_images or 2000)
    else:
        raw = _read_annotations(location(settings.data), settings, classes)
    for image_id, count in Counter(record.id for record in raw.records).items():
        if count > 1:
            raise InputError(f"{raw.source}: image {image_id} is listed {count} times; keep one entry.")
    records = sorted((_checked(one, raw.source) for one in raw.records), key=lambda one: fingerprint(one.id))
    if settings.max_images:
        records = _first_of_each_split(records, settings.max_images)

    present, missing = [], []
    files = stamps(record.image for record in records if not isinstance(record.image, bytes))
    for record in records:
        if isinstance(record.image, bytes) or record.image in files:
            present.append(record)
        else:
            missing.append(Skipped(record.id, str(record.image), "no such file"))
    if not present:
        such = f", such as {missing[0].file}" if missing else ""
        raise InputError(f"{raw.source}: none of its photos was found{such}; put them beside or below it.")
    check_skipped(raw.source, missing, len(records), settings.max_skipped)
    for split in ("train", "val") if captioned else ():
        if not any(record.captions and record.split == split for record in present):
            raise InputError(
                f"{raw.source}: the {split} split has no captioned image; add at least one. "
                "Labels alone go to `raycap ps3 --labelled`."
            )
    return replace(raw, records=present, missing=missing)


def read_photos(folder: Location, max_images: int | None = None) -> RawData:
    """All photos in and below a folder, as training images without captions."""
    found = Folder(folder)
    others = {name: file for name, file in found.files.items() if name not in found.photos}
    notes = unused_notes(why_unused(others, "this folder was given for its photos alone", "a mask"))
    if not found.photos:
        raise InputError(" ".join([f"{folder}: is not a folder with photos; check the path.", *notes[:3]]))
    records = [Record(name, file, "train") for name, file in found.photos.items()]
    records.sort(key=lambda record: fingerprint(record.id))
    return RawData("Photos", str(folder), records[:max_images], notes=notes)


def check_skipped(source: str, skipped: list[Skipped], total: int, limit: float) -> None:
    if len(skipped) > limit * total:
        raise InputError(
            f"{source}: {len(skipped):,} of {total:,} images cannot be read, such as {skipped[0].file} "
            f"({skipped[0].reason}); restore them, or raise --max-skipped above {limit:g}."
        )


def _read_annotations(path: Location, settings: DataSettings, classes: Sequence[str]) -> RawData:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder; give the folder that holds the data set.")
    if path.is_file():
        is_json = path.suffix.lower() == ".json"
        documents = _karpathy_documents([path]) if is_json else []
        return read_karpathy(documents[0]) if documents else read_own(path, settings)
    if raw := _read_published(path, settings, classes):
        return replace(raw, notes=[*raw.notes, *_left_over(path, raw)])
    return read_own(path, settings)


def _read_published(path: Location, settings: DataSettings, classes: Sequence[str]) -> RawData | None:
    """A data set that lies as its makers publish it keeps their ids and splits."""
    years = [year for year in (2017, 2014) if has_photo_folder(path, year)]
    if 2017 in years and caption_file(path, "train", 2017).exists():
        return read_coco(path, 2017, settings.min_object_size)
    # Before COCO 2014, because whoever keeps both reports on Karpathy's split.
    files = sorted([*path.glob("dataset_*.json"), *(path / "annotations").glob("dataset_*.json")], key=str)
    karpathy = _karpathy_documents(files)
    if len(karpathy) > 1:
        names = ", ".join(document.path.name for document in karpathy)
        raise InputError(f"{path}: holds several Karpathy files ({names}); give the path of one.")
    if karpathy:
        return read_karpathy(karpathy[0])
    if 2014 in years and caption_file(path, "train", 2014).exists():
        return read_coco(path, 2014, settings.min_object_size)
    if token_file := flickr8k_token_file(path):
        return read_flickr8k(path, token_file)
    for year in years:
        if instance_file(path, "train", year).exists():
            return read_coco(path, year, settings.min_object_size)
    return read_open_images(path, settings, classes) if is_open_images(path) else None


def _karpathy_documents(files: Sequence[Location]) -> list[Entry]:
    """Other files are left to the reader of a user's own data, which says what is wrong with them."""
    documents = []
    for file in files:
        with suppress(InputError):
            documents.append(Entry.read(file, (*OUTLINES, "tokens")))
    return list(filter(is_karpathy, documents))


def _left_over(root: Location, raw: RawData) -> list[str]:
    used = {*raw.annotations, *(record.image for record in raw.records)}
    files = {name: file for name, file in files_below(root).items() if file not in used}
    annotations = f"the folder is read as {raw.format}; give such a file itself to read that instead"
    return unused_notes(why_unused(files, annotations, "in no split of the annotations that were read"))


def _checked(record: Record, source: str) -> Record:
    """Without its empty captions, and with accents stored in one way."""
    lengths = [len(tokenize(caption)) for caption in record.captions]
    if max(lengths, default=0) > MAX_CAPTION_WORDS:
        raise InputError(
            f"{source}: a caption of image {record.id} has {max(lengths):,} words, and the limit is "
            f"{MAX_CAPTION_WORDS}; shorten it, or close the quote that swallows the rows after it."
        )
    if _HALF_CHARACTER.search("".join((record.id, *record.captions, *record.labels))):
        raise InputError(
            f"{source}: the name or text of image {record.id!a} is not valid Unicode; retype it."
        )
    captions = (unicodedata.normalize("NFC", caption) for caption in compress(record.captions, lengths))
    return replace(record, captions=tuple(captions))


def _first_of_each_split(records: list[Record], limit: int) -> list[Record]:
    seen: Counter[tuple[str, bool]] = Counter()
    kept = []
    for record in records:
        group = (record.split, bool(record.captions))
        seen[group] += 1
        if seen[group] <= split_limit(record.split, limit):
            kept.append(record)
    return kept
