"""The files below a folder, and the labels that its sub-folders give."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property

from raycap.data.images import is_photo
from raycap.data.names import PhotoNames
from raycap.data.splits import is_storage_word, split_named, words_of
from raycap.locations import Location, files_below

_MASKS = re.compile(r"(^|/)Segmentation(Class|Object)\w*/")
_CLASS_NUMBER = re.compile(r"(?:n\d{8}|\d+)[._-] ?(?=[^\W\d_])")
_NUMBERED_CLASS = re.compile(r"(class|label|category)[\W_]?\d+", re.IGNORECASE)
_DATE = re.compile(r"(19|20)\d\d[._-]?[01]\d")
_PHOTO_WORDS = {"images", "imgs", "photos", "pictures", "pics", "dataset", "masks", "thumbnails"}
_ANNOTATION_FOLDER = re.compile(r"annotations?|labels?|captions?|meta(data)?|.*_text", re.IGNORECASE)


class Folder:
    def __init__(self, root: Location) -> None:
        self.root, self.files = root, files_below(root)
        self.photos = {
            name: file
            for name, file in self.files.items()
            if is_photo(name, file) and not _MASKS.search(name)
        }

    @classmethod
    def around(cls, file: Location) -> "Folder":
        """The folder of an annotation file, or the one above if that is just for annotations."""
        folder = cls(file.parent)
        if not folder.photos and _ANNOTATION_FOLDER.fullmatch(file.parent.name):
            return cls(file.parent.parent)
        return folder

    @cached_property
    def names(self) -> PhotoNames:
        return PhotoNames(self.photos)


def folder_labels(photos: Iterable[str]) -> dict[str, str]:
    """By photo, the innermost of its folders that may say what it shows."""
    folders = {name: tuple(name.split("/")[:-1]) for name in photos}
    paths = set(folders.values())
    vehicles = _trains_among_labels(paths)
    meant = {path: "train" if path in vehicles else _innermost_subject(path) for path in paths}
    names = set(filter(None, meant.values()))
    is_one_store = len(names) == 1 and _PHOTO_WORDS & set(words_of(min(names)))
    if is_one_store or _differ_in_numbers_alone(names):
        return {}
    numbered = all(_CLASS_NUMBER.match(name) for name in names)
    labels = {name: _CLASS_NUMBER.sub("", name, count=1) if numbered else name for name in names}
    labelled = {path: path[-1] if path in vehicles else labels[name] for path, name in meant.items() if name}
    return {photo: labelled[path] for photo, path in folders.items() if path in labelled}


def _innermost_subject(folders: tuple[str, ...]) -> str | None:
    for folder in reversed(folders):
        if not all(map(is_storage_word, words_of(folder))) and not _DATE.match(folder):
            return folder
    return None


def _trains_among_labels(paths: Collection[tuple[str, ...]]) -> set[tuple[str, ...]]:
    """`train` is a vehicle where it stands beside other labels, and beside no other split."""
    children = defaultdict(set)
    for path in paths:
        for depth, folder in enumerate(path):
            children[path[:depth]].add(folder)
    trains = set()
    for path in paths:
        if path and path[-1].casefold() == "train" and path not in children:
            others = children[path[:-1]] - {path[-1]}
            if any(_innermost_subject((name,)) for name in others) and not any(map(split_named, others)):
                trains.add(path)
    return trains


def _differ_in_numbers_alone(names: Collection[str]) -> bool:
    """As `batch1` and `batch2` do."""
    if len(names) < 2 or all(_NUMBERED_CLASS.fullmatch(name) for name in names):
        return False
    return len({re.sub(r"\d+", "0", name) for name in names}) == 1
