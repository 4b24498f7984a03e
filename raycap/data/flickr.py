"""Flickr8k in its published layout."""

import re
from collections import defaultdict
from collections.abc import Iterator

from raycap.data.record import RawData, Record, Skipped, Split
from raycap.errors import InputError
from raycap.files import numbered_lines, read_lines, read_text
from raycap.locations import Location

TOKEN_FILE = "Flickr8k.token.txt"
PHOTO_FOLDERS = ("Flicker8k_Dataset", "Flickr8k_Dataset", "flickr30k-images", "Images", "images")
_LISTS: dict[Split, str] = {
    "train": "Flickr_8k.trainImages.txt",
    "val": "Flickr_8k.devImages.txt",
    "test": "Flickr_8k.testImages.txt",
}
TOKEN_LINE = re.compile(r"\s*([^\t]+?)#\d+(?:\s(.*))?", re.DOTALL)


def token_lines(text: str, path: Location) -> Iterator[tuple[int, str, str]]:
    """The number, the photo and the caption of each line."""
    for number, line in numbered_lines(text):
        if not (match := TOKEN_LINE.fullmatch(line)):
            raise InputError(
                f"{path}, line {number}: expected 'name.jpg#0', a tab and a caption; correct the line."
            )
        yield number, match[1], match[2] or ""


def flickr8k_token_file(root: Location) -> Location | None:
    """Where it lies in the published layout, with its split lists and its photos."""
    for file in (root / TOKEN_FILE, root / "Flickr8k_text" / TOKEN_FILE):
        if file.exists() and file.with_name(_LISTS["train"]).exists() and _photo_folder(root):
            return file
    return None


def _photo_folder(root: Location) -> Location | None:
    return next((root / name for name in PHOTO_FOLDERS if (root / name).is_dir()), None)


def read_flickr8k(root: Location, token_file: Location) -> RawData:
    """Read the captions and the split lists beside them. The test list may be absent."""
    folder = _photo_folder(root) or root
    captions = defaultdict(list)
    for _, name, caption in token_lines(read_text(token_file), token_file):
        captions[name].append(caption)
    records = []
    for split, list_name in _LISTS.items():
        list_file = token_file.with_name(list_name)
        if split != "test" or list_file.exists():
            for name in (line.strip() for _, line in read_lines(list_file)):
                records.append(Record(name, folder / name, split, tuple(captions.pop(name, ()))))
    unlisted = [Skipped(name, str(folder / name), "in no split list") for name in captions]
    used = [token_file, *(token_file.with_name(name) for name in _LISTS.values())]
    return RawData("Flickr8k", str(root), records, unlisted, annotations=used)
