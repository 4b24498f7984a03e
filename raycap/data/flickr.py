"""Flickr8k in its published layout."""

import re
from collections import defaultdict

from raycap.data.record import RawData, Record, Skipped, Split
from raycap.errors import InputError
from raycap.files import read_lines
from raycap.locations import Location

TOKEN_FILE = "Flickr8k.token.txt"
PHOTO_FOLDERS = ("Flicker8k_Dataset", "Flickr8k_Dataset", "flickr30k-images", "Images", "images")
_LISTS: dict[Split, str] = {
    "train": "Flickr_8k.trainImages.txt",
    "val": "Flickr_8k.devImages.txt",
    "test": "Flickr_8k.testImages.txt",
}
_LINE = re.compile(r"\s*([^\t]+?)#\d+(?:\s(.*))?", re.DOTALL)


def read_flickr8k(root: Location, token_file: Location) -> RawData:
    """Read the captions and the split lists beside them. The test list may be absent."""
    folder = next((root / name for name in PHOTO_FOLDERS if (root / name).is_dir()), None)
    if folder is None:
        raise InputError(f"{root}: no {PHOTO_FOLDERS[0]} folder; unpack Flickr8k_Dataset.zip there.")
    captions = defaultdict(list)
    for number, line in read_lines(token_file):
        if not (match := _LINE.fullmatch(line)):
            raise InputError(
                f"{token_file}, line {number}: expected 'name.jpg#0', a tab and a caption; correct the line."
            )
        captions[match[1]].append(match[2] or "")
    records = []
    for split, list_name in _LISTS.items():
        list_file = token_file.with_name(list_name)
        if split != "test" or list_file.exists():
            for name in (line.strip() for _, line in read_lines(list_file)):
                records.append(Record(name, folder / name, split, tuple(captions.pop(name, ()))))
    unlisted = [Skipped(name, str(folder / name), "in no split list") for name in captions]
    return RawData("Flickr8k", str(root), records, unlisted)
