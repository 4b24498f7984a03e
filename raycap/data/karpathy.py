"""Karpathy and Fei-Fei's `dataset_*.json` splits of COCO and Flickr."""

from functools import cache

from raycap.data.entries import Entry
from raycap.data.flickr import PHOTO_FOLDERS
from raycap.data.record import RawData, Record, Split
from raycap.locations import Location, stamps

_SPLITS: dict[str, Split] = {"train": "train", "restval": "train", "val": "val", "test": "test"}


def read_karpathy(path: Location) -> RawData:
    """Read the file, and look for the photos beside it and one folder up."""
    bases = [base / name for base in (path.parent, path.parent.parent) for name in ("", *PHOTO_FOLDERS)]
    folders = cache(lambda inner: [base / inner for base in bases if (base / inner).is_dir()] or bases[:1])
    records = []
    for image in Entry.read(path).entries("images"):
        name, split = image.text("filename"), image.text("split")
        if split not in _SPLITS:
            raise image.error(f"unknown split {split!r}; use one of {', '.join(_SPLITS)}.")
        try:
            files = [own / name for own in folders(image.text("filepath") if image.has("filepath") else "")]
        except OSError as error:
            raise image.error(f'"filepath": {error.strerror}; correct the entry.') from None
        file = next((file for file in files if len(files) == 1 or stamps([file])), files[0])
        records.append(Record(karpathy_id(image), file, _SPLITS[split], karpathy_captions(image)))
    return RawData("Karpathy JSON", str(path), records)


def karpathy_id(image: Entry) -> str:
    """The COCO id or else the file name; `imgid` is only a running number."""
    return image.id("cocoid" if image.has("cocoid") else "filename")


def karpathy_captions(image: Entry) -> tuple[str, ...]:
    return tuple(sentence.text("raw") for sentence in image.entries("sentences"))
