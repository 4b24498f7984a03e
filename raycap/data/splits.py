"""Which split a name means, and the validation photos of a data set that names none."""

import re
import unicodedata
from collections.abc import Container, Iterable
from dataclasses import replace

from raycap.data.record import Record, Split
from raycap.files import fingerprint

_SPLITS: dict[str, Split] = dict.fromkeys(("train", "training", "restval"), "train")
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
_SPLITS |= dict.fromkeys(("test", "testing"), "test")
_STORAGE_WORDS = re.compile(
    r"(image|img|photo|picture|pic|file|data|dataset|set|split|list|frame|upload|download|export|original)s?"
    r"|jpe?g|png|raw|all|default|dcim|resized|unlabell?ed|unsorted|trainval|holdout|eval"
)
_MOST_FOR_VALIDATION = 5000


def split_named(text: str) -> Split | None:
    return _SPLITS.get(text.strip().casefold())


def words_of(name: str) -> list[str]:
    """The runs of letters in a file's name, in lower case. JPEGImages is two."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return re.findall(r"[^\W\d_]+", spaced.casefold())


def is_storage_word(word: str) -> bool:
    """Whether it tells how photos are kept, and nothing of what they show."""
    return word in _SPLITS or bool(_STORAGE_WORDS.fullmatch(word))


def split_of_file(name: str) -> Split | None:
    """Of `captions_val2017.json`. A name that holds two splits means neither."""
    found = {_SPLITS[word] for word in words_of(name.rpartition("/")[2]) if word in _SPLITS}
    return found.pop() if len(found) == 1 else None


def split_of_folders(folders: Iterable[str]) -> Split | None:
    """Of `val` or `train_images`, but not of `test tube`."""
    for folder in folders:
        if all(map(is_storage_word, words_of(folder))) and (split := split_of_file(folder)):
            return split
    return None


def with_validation(records: list[Record], present: Container[str]) -> list[Record]:
    """Of the captioned photos, or else of the labelled ones. A record has all the captions of its photo."""
    training = [record for record in records if record.split == "train" and record.id in present]
    pool = [record.id for record in training if record.captions]
    count = min(max(len(pool) // 10, 1), len(pool) - 1)
    if not pool:
        pool = [record.id for record in training if record.labels]
        count = len(pool) // 10
    pool.sort(key=lambda name: fingerprint(["validation", unicodedata.normalize("NFC", name)]))
    chosen = set(pool[: min(count, _MOST_FOR_VALIDATION)])
    return [replace(record, split="val") if record.id in chosen else record for record in records]
