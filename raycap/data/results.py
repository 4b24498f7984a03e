"""COCO results files, and the reference files that they are scored against."""

from collections.abc import Mapping
from pathlib import Path

from raycap.data.coco import captions_by_image
from raycap.data.entries import Entry
from raycap.data.karpathy import karpathy_captions, karpathy_id
from raycap.errors import InputError
from raycap.files import write_json


def write_results(path: Path, captions: Mapping[str, str]) -> None:
    """Ids that are plain whole numbers are written as numbers, as pycocotools needs for COCO."""

    def typed(image_id: str) -> str | int:
        return int(image_id) if image_id.isdecimal() and str(int(image_id)) == image_id else image_id

    write_json(path, [{"image_id": typed(key), "caption": caption} for key, caption in captions.items()])


def read_results(path: Path) -> dict[str, str]:
    captions: dict[str, str] = {}
    for entry in Entry.read(path).entries():
        image_id = entry.id("image_id")
        if image_id in captions:
            raise entry.error(f"a second caption for image {image_id}; keep one for each image.")
        captions[image_id] = entry.text("caption")
    if not captions:
        raise InputError(f'{path}: no captions; give a list of {{"image_id": ..., "caption": ...}}.')
    return captions


def read_references(path: Path) -> dict[str, list[str]]:
    """Captions by image id, from a COCO caption file or a Karpathy file."""
    document = Entry.read(path)
    if document.has("annotations") or not document.has("images"):
        return captions_by_image(document)
    return {karpathy_id(image): list(karpathy_captions(image)) for image in document.entries("images")}
