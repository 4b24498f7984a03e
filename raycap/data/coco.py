"""COCO 2014 and 2017 caption and instance files."""

import math
from collections import defaultdict
from collections.abc import Iterator

from raycap.data.entries import Entry
from raycap.data.record import RawData, Record, Skipped, Split
from raycap.errors import InputError
from raycap.locations import Location, stamps

_SPLITS: tuple[Split, ...] = ("train", "val")


def caption_file(root: Location, split: str, year: int) -> Location:
    return root / "annotations" / f"captions_{split}{year}.json"


def captions_by_image(document: Entry) -> dict[str, list[str]]:
    captions = defaultdict(list)
    for annotation in document.entries("annotations"):
        captions[annotation.id("image_id")].append(annotation.text("caption"))
    return dict(captions)


def instance_file(root: Location, split: str, year: int) -> Location:
    return root / "annotations" / f"instances_{split}{year}.json"


def read_coco(root: Location, year: int, min_object_size: float = 0.0) -> RawData:
    """Read `annotations/{captions,instances}_{train,val}YEAR.json`, with photos in `{train,val}YEAR/`."""
    records, absent = [], []
    for split in _SPLITS:
        files = caption_file(root, split, year), instance_file(root, split, year)
        if split == "val" and not caption_file(root, "train", year).exists() and not files[1].exists():
            continue  # labels alone need no validation part
        document = Entry.read(files[0]) if caption_file(root, "train", year).exists() else None
        folder = _photo_folder(root, f"{split}{year}")
        objects = read_instances(files[1], min_object_size) if files[1].exists() else {}
        for image_id, name, captions in _captioned(document) if document else ():
            records.append(
                Record(image_id, folder / name, split, captions, objects.pop(image_id, ("", ()))[1])
            )
        present = stamps(folder / name for name, _ in objects.values())
        for image_id, (name, labels) in objects.items():
            if folder / name in present:
                records.append(Record(image_id, folder / name, split, labels=labels))
            else:
                absent.append(Skipped(image_id, str(folder / name), "no such file, and no caption"))
    return RawData(f"COCO {year}", str(root), records, absent)


def read_instances(path: Location, min_object_size: float) -> dict[str, tuple[str, tuple[str, ...]]]:
    """By image id: its file name, and the classes of its objects that are large enough."""
    document = Entry.read(path, without=("segmentation", "keypoints"))
    names = {category.id("id"): category.text("name") for category in document.entries("categories")}
    areas: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for annotation in document.entries("annotations"):
        if (category := annotation.id("category_id")) not in names:
            raise annotation.error(f'category_id {category} is not in "categories"; add it there.')
        areas[annotation.id("image_id")][names[category]] += _box_area(annotation)
    objects = {}
    for image in document.entries("images"):
        pixels = image.number("width") * image.number("height") if image.has("width") else 0
        labels = [name for name, area in areas[image.id("id")].items() if area >= min_object_size * pixels]
        objects[image.id("id")] = (image.text("file_name"), tuple(sorted(labels)))
    return objects


def _box_area(annotation: Entry) -> float:
    match annotation.value.get("bbox"):
        case [_, _, int(width) | float(width), int(height) | float(height)]:
            return width * height
        case None | []:
            return math.inf
    raise annotation.error('expected "bbox" as [x, y, width, height]; correct the entry.')


def _captioned(document: Entry) -> Iterator[tuple[str, str, tuple[str, ...]]]:
    captions = captions_by_image(document)
    for image in document.entries("images"):
        yield image.id("id"), image.text("file_name"), tuple(captions.pop(image.id("id"), ()))
    if captions:
        raise InputError(
            f'{document.path}, annotations: image_id {next(iter(captions))} is not in "images"; '
            "add the image or remove its captions."
        )


def _photo_folder(root: Location, name: str) -> Location:
    for folder in (root / name, root / "images" / name):
        if folder.is_dir():
            return folder
    raise InputError(f"{root / name}: no such folder; unpack COCO's {name}.zip in {root}.")
