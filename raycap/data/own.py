"""A user's own photos: with tables, with a `photo.txt` each, or in a folder for each label."""

import re
import unicodedata
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace

from raycap.data.folders import Folder
from raycap.data.record import RawData, Record, Skipped, Split
from raycap.data.tabular import JSON_LINES, NoHeaderError, Row, read_rows
from raycap.errors import InputError
from raycap.files import fingerprint, read_lines
from raycap.locations import Location

FORMAT = "Own photos"
TABLES = (".csv", ".tsv", ".txt", *JSON_LINES)
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_ROLES = {
    "image": r"(image|img|photo|picture|file)(file)?(name|path)?|path",
    "id": r"(image|img|photo)?id|name",
    "caption": r"(caption|text|comment|description|sentence)s?\d*",
    "label": r"((label|tag|keyword|object)s?|class(es)?|categor(y|ies)|species)(name)?\d*",
    "split": r"split|set|subset",
}
_NEEDED = (("image", "id"), ("caption", "label"))
_SPLITS: dict[str, Split] = {"train": "train", "training": "train", "restval": "train", "test": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
_NOT_LABELS = {*_SPLITS, "images", "photos", "pictures", "img", "data"}
_MOST_FOR_VALIDATION = 5000


@dataclass
class _Said:
    """What the files say of one photo."""

    captions: list[str] = field(default_factory=list)
    labels: set[str] = field(default_factory=set)
    split: Split | None = None


def read_own(path: Location) -> RawData | None:
    """From a folder, or from one table and the photos below it. None if there is no photo."""
    is_table = path.is_file()
    if is_table and path.suffix.lower() in _WORKBOOKS:
        raise InputError(f"{path}: is a workbook; save its sheet as CSV.")
    folder = Folder(path.parent if is_table else path)
    if not folder.photos:
        return None
    said, notes = {name: _Said() for name in folder.photos}, list[str]()
    stems = {name.rpartition(".")[0].casefold(): name for name in folder.photos}
    files, refusals, beside = {path.name: path} if is_table else folder.files, [], 0
    for name, file in files.items():
        if file.suffix.lower() == ".txt" and (photo := _photo_beside(name, stems, folder)):
            said[photo].captions += [line.strip() for _, line in read_lines(file)]
            beside += 1
        elif file.suffix.lower() in TABLES and (is_table or file.suffix.lower() != ".txt" or _is_list(name)):
            try:
                notes.append(f"{name}: {_add_table(file, name, folder, said):,} rows")
            except NoHeaderError as error:
                refusals.append(error)
                notes.append(
                    f"{name}: passed over, since it has no columns for photos and captions or labels"
                )
        elif file.suffix.lower() in _WORKBOOKS:
            refusals.append(NoHeaderError(f"{file}: is a workbook; save its sheet as CSV."))
            notes.append(f"{name}: passed over, since it is a workbook")
    notes += [f"{beside:,} caption files beside their photos"] * bool(beside)
    if not any(own.captions or own.labels for own in said.values()):
        if refusals:
            raise refusals[0]
        for name, own in said.items():
            own.labels.update(
                [part for part in name.split("/")[:-1] if part.casefold() not in _NOT_LABELS][-1:]
            )
        notes += ["Labels are the names of the sub-folders"] * any(own.labels for own in said.values())
    records = [
        Record(
            name,
            folder.photos.get(name, folder.root / name),
            own.split or _split_in(name.split("/")[:-1]) or "train",
            tuple(own.captions),
            tuple(sorted(own.labels)),
        )
        for name, own in said.items()
    ]
    if not any(record.split == "val" for record in records):
        records = list(_with_validation(records, folder.photos))
        notes += ["A tenth is set aside for validation, by a hash of each name"] * any(
            r.split == "val" for r in records
        )
    unusable = [
        Skipped(name, str(file), "HEIC is not read; convert it to JPEG")
        for name, file in folder.files.items()
        if file.suffix.lower() in (".heic", ".heif") and name not in said
    ]
    return RawData(FORMAT, str(path), records, unusable, notes=notes)


def _photo_beside(name: str, stems: dict[str, str], folder: Folder) -> str | None:
    stem = name.rpartition(".")[0]
    return stem if stem in folder.photos else stems.get(stem.casefold())


def _is_list(name: str) -> bool:
    """A folder's other text files are licences and notes."""
    return bool(re.search(r"caption|label", name.rpartition("/")[2], re.IGNORECASE))


def _add_table(file: Location, name: str, folder: Folder, said: dict[str, _Said]) -> int:
    beside, _, own_name = name.rpartition("/")
    count, from_name = 0, _split_in(re.split(r"[\W_]", own_name))
    for row in read_rows(file, _ROLES, _NEEDED, free_text="caption"):
        place = f"{file}, line {row.line}"
        if not (written := row.cells.get("image") or row.cells.get("id")):
            raise InputError(f"{place}: names no photo; fill it in, or remove the row.")
        photo = next(filter(None, (folder.photo(text, beside, place) for text in written)), None)
        own = said.setdefault(photo or f"{beside}/{written[0]}".lstrip("/"), _Said())
        own.captions += row.cells.get("caption", ())
        for cell in row.cells.get("label", ()):
            own.labels.update(filter(None, (text.strip(" []'\"") for text in re.split(r"[,;|\n]", cell))))
        if split := _split_of(row, place) or from_name:
            if own.split not in (None, split):
                raise InputError(
                    f"{place}: puts {written[0]} in {split}, but it is in {own.split}; keep one."
                )
            own.split = split
        count += 1
    return count


def _split_of(row: Row, place: str) -> Split | None:
    for text in row.cells.get("split", ()):
        if text.casefold() not in _SPLITS:
            raise InputError(f"{place}: unknown split {text!r}; use train, val or test.")
        return _SPLITS[text.casefold()]
    return None


def _split_in(names: list[str]) -> Split | None:
    return next((_SPLITS[name.casefold()] for name in names if name.casefold() in _SPLITS), None)


def _with_validation(records: list[Record], present: Container[str]) -> Iterator[Record]:
    """Of the captioned photos, or else of the labelled ones. A record has all the captions of its photo."""
    training = [record for record in records if record.split == "train" and record.id in present]
    pool = [record.id for record in training if record.captions]
    count = min(max(len(pool) // 10, 1), len(pool) - 1)
    if not pool:
        pool = [record.id for record in training if record.labels]
        count = len(pool) // 10
    pool.sort(key=lambda name: fingerprint(["validation", unicodedata.normalize("NFC", name)]))
    chosen = set(pool[: min(count, _MOST_FOR_VALIDATION)])
    return (replace(record, split="val") if record.id in chosen else record for record in records)
