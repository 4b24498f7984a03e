"""COCO 2014 and 2017 caption files."""

from collections import defaultdict
from pathlib import Path

from raycap.data.entries import Entry
from raycap.data.record import RawData, Record, Split
from raycap.errors import InputError

_SPLITS: tuple[Split, ...] = ("train", "val")


def caption_file(root: Path, split: str, year: int) -> Path:
    return root / "annotations" / f"captions_{split}{year}.json"


def captions_by_image(document: Entry) -> dict[str, list[str]]:
    captions = defaultdict(list)
    for annotation in document.entries("annotations"):
        captions[annotation.id("image_id")].append(annotation.text("caption"))
    return dict(captions)


def read_coco(root: Path, year: int) -> RawData:
    """Read `annotations/captions_{train,val}YEAR.json`, with photos in `trainYEAR/` and `valYEAR/`."""
    records = []
    for split in _SPLITS:
        document = Entry.read(caption_file(root, split, year))
        folder = _photo_folder(root, f"{split}{year}")
        captions = captions_by_image(document)
        for image in document.entries("images"):
            image_id, file = image.id("id"), folder / image.text("file_name")
            records.append(Record(image_id, file, split, tuple(captions.pop(image_id, ()))))
        if captions:
            raise InputError(
                f'{document.path}, annotations: image_id {next(iter(captions))} is not in "images"; '
                "add the image or remove its captions."
            )
    return RawData(f"COCO {year}", str(root), records)


def _photo_folder(root: Path, name: str) -> Path:
    for folder in (root / name, root / "images" / name):
        if folder.is_dir():
            return folder
    raise InputError(f"{root / name}: no such folder; unpack COCO's {name}.zip in {root}.")
