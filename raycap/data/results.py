"""COCO results files, and the reference files that they are scored against."""

import csv
from collections.abc import Mapping

from raycap.data.coco import captions_by_image
from raycap.data.entries import Entry
from raycap.data.karpathy import karpathy_captions, karpathy_id
from raycap.errors import InputError
from raycap.files import spreadsheet_cell, write_json, writing
from raycap.locations import Location

OUTPUT_SUFFIXES = frozenset({".json", ".csv", ".parquet"})


def write_results(path: Location, captions: Mapping[str, str]) -> None:
    """Ids that are plain whole numbers are written as numbers, as pycocotools needs for COCO."""

    def typed(image_id: str) -> str | int:
        return int(image_id) if image_id.isdecimal() and str(int(image_id)) == image_id else image_id

    write_json(path, [{"image_id": typed(key), "caption": caption} for key, caption in captions.items()])


def write_captions(path: Location, captions: Mapping[str, str]) -> None:
    """In the format of the file's suffix, one of `OUTPUT_SUFFIXES`."""
    if path.suffix.lower() == ".json":
        write_results(path, captions)
    elif path.suffix.lower() == ".parquet":
        import pyarrow as pa

        from raycap.data.shards import write_table

        write_table(path, pa.table({"image_id": list(captions), "caption": list(captions.values())}))
    else:
        # Excel needs the mark to read UTF-8.
        with writing(path) as scratch, scratch.open("w", encoding="utf-8-sig", newline="") as file:
            rows = [("image_id", "caption"), *captions.items()]
            csv.writer(file).writerows(map(spreadsheet_cell, row) for row in rows)


def read_results(path: Location) -> dict[str, str]:
    captions: dict[str, str] = {}
    for entry in Entry.read(path).entries():
        image_id = entry.id("image_id")
        if image_id in captions:
            raise entry.error(f"a second caption for image {image_id}; keep one for each image.")
        captions[image_id] = entry.text("caption")
    if not captions:
        raise InputError(f'{path}: no captions; give a list of {{"image_id": ..., "caption": ...}}.')
    return captions


def read_scored_pairs(results: Location, references: Location) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Captions and references under the same ids. A result may name its image by file, as `caption` does."""
    captions = read_results(results)
    known, files = _read_references(references)
    matched: dict[str, str] = {}
    for index, (given, caption) in enumerate(captions.items()):
        image_id = given if given in known else files.get(given, given)
        if not known.get(image_id):
            raise InputError(
                f"{results}, [{index}]: image {given} has no caption in {references}; "
                "give the references of the same split."
            )
        if image_id in matched:
            raise InputError(
                f"{results}, [{index}]: a second caption for image {image_id}; keep one for each image."
            )
        matched[image_id] = caption
    return matched, known


def read_domains(references: Location) -> dict[str, set[str]]:
    """The ids of nocaps' in-, near- and out-domain images. Other references have none."""
    document, domains = Entry.read(references), dict[str, set[str]]()
    for image in document.entries("images") if document.has("images") else ():
        if image.has("domain"):
            domains.setdefault(image.text("domain"), set()).add(image.id("id"))
    return domains


def _read_references(path: Location) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Captions by id and ids by file name, from a COCO caption file or a Karpathy file."""
    document = Entry.read(path)
    images = list(document.entries("images")) if document.has("images") else []
    if images and images[0].has("sentences"):
        captions = {karpathy_id(image): list(karpathy_captions(image)) for image in images}
        return captions, {image.text("filename"): karpathy_id(image) for image in images}
    if images and not document.has("annotations"):
        raise InputError(f"{path}: lists images without captions; give the file that has the annotations.")
    files = {image.text("file_name"): image.id("id") for image in images if image.has("file_name")}
    return captions_by_image(document), files
