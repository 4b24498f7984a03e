"""Read a user's photos with whatever describes them: tables, sidecar files, metadata or folder names."""

from collections.abc import Mapping, Sequence

from raycap.data.images import suffix_of
from raycap.data.readers.descriptions import Annotations
from raycap.data.readers.findings import CSV_SUFFIXES, UNRELATED, Findings
from raycap.data.readers.folders import DERIVED, folder_labels
from raycap.data.readers.from_sidecars import add_metadata, add_sidecars
from raycap.data.readers.from_tables import add_tables, is_corrections
from raycap.data.readers.names import (
    before_last_dot,
    folders_of,
    parent_of,
    split_of_file,
    split_of_folders,
)
from raycap.data.readers.packed import Packed, is_shard, read_shards
from raycap.data.readers.sidecars import SIDECARS
from raycap.data.readers.unused import unused_notes, why_unused
from raycap.data.record import DataSet, Record, some_names
from raycap.data.settings import NONE, DataSettings
from raycap.errors import InputError
from raycap.locations import Location
from raycap.text.phrases import counted_subject

FORMAT = "Own photos"
_Keywords = Mapping[str, Sequence[str]]
"""For each photo that has any, the keywords that a person put into its metadata."""


def read_user_data(
    path: Location, settings: DataSettings, ignored: Location | None = None, facts: Sequence[str] = ()
) -> DataSet:
    """Read a folder, or one annotation file and the photos around it.

    The file `ignored` is not read. `facts` are further columns to read from the tables.
    """
    found = Findings(path, settings, ignored, facts)
    _add_shards(found)
    texts = add_sidecars(found)
    column_options = add_tables(found)
    if found.is_one_file and found.corrections:
        return _corrections_alone(found)
    if not found.photos:
        raise _no_photo_error(found)
    keywords = add_metadata(found, texts)
    labels = _folder_labels(found, keywords)
    _add_keywords(found, keywords, has_folder_labels=bool(labels))
    _check_understood(found, has_folder_labels=bool(labels))
    # Photos that are described but absent get records too, so that they are reported as missing.
    names = dict.fromkeys([*found.photos, *found.annotations])
    records = [_record(found, name, labels.get(name)) for name in names]
    found.unused |= why_unused(found.unread, UNRELATED, DERIVED)
    notes = found.notes + unused_notes(found.unused)
    return DataSet(
        FORMAT,
        str(found.path),
        records,
        notes=notes,
        corrections=found.corrections,
        column_options=column_options,
    )


def _add_shards(found: Findings) -> None:
    shards = {name: found.folder.files.get(name, found.path) for name in found.unread if is_shard(name)}
    if not shards:
        return
    if found.is_one_file:
        found.photos.clear()
    elif len(found.photos) > len(shards):
        return  # beside loose photos, a tar file is the archive that they came from
    for name, (shard, content) in read_shards(shards, SIDECARS).items():
        if isinstance(content, Packed):
            found.photos[name] = content
            found.annotations[name].split = split_of_file(shard) or split_of_folders(folders_of(shard))
        elif suffix_of(name) in SIDECARS:
            found.unread[name] = content
        else:
            found.unused[name] = "in a shard, only photos and their text, VOC and JSON files are read"
    for shard in shards:
        del found.unread[shard]
        index_file = f"{before_last_dot(shard)}.parquet"
        if index_file in found.unread:
            del found.unread[index_file]
            found.unused[index_file] = "it lists what the shard of its name holds"
    found.notes.append(f"WebDataset shards: {some_names(shards)}")


def _folder_labels(found: Findings, keywords: _Keywords) -> dict[str, str]:
    """Return each photo's label from its folder's name, or nothing if those names are no labels."""
    if found.is_one_file and is_corrections(found.path.name):  # its photos may be from anywhere
        return {}
    labels = folder_labels(found.photos)
    passed_over = {parent_of(name) for name in found.photos if name not in labels} - {""}
    if passed_over and not (found.has_captions() or found.has_labels() or keywords):
        found.notes.append(f"No label comes from folders that only store or count: {some_names(passed_over)}")
    if not labels:
        return {}
    shown = some_names(set(labels.values()))
    if reason := _reason_against_folder_labels(found, labels, keywords):
        found.notes.append(f"The names of the sub-folders ({shown}) are not taken for labels, since {reason}")
        return {}
    found.notes.append(f"Labels are the names of the sub-folders: {shown}")
    return labels


def _reason_against_folder_labels(
    found: Findings, labels: Mapping[str, str], keywords: _Keywords
) -> str | None:
    if found.has_labels():
        return "the annotations give labels"
    if _sort_the_photos(keywords, len(labels)):
        return "most photos have keywords"
    if not found.has_captions():
        return None  # the folders are all that describes the photos
    if found.settings.label_column.casefold() == NONE:
        return "--label-column is none"
    if len(set(labels.values())) < 2 or len(labels) < len(found.photos):
        return "they do not sort all the photos into two or more kinds"
    return None


def _sort_the_photos(keywords: _Keywords, photo_count: int) -> bool:
    """Whether keywords can take the folders' place. A few stray ones cannot, nor can `favourite` alone."""
    distinct = {keyword.casefold() for photo_keywords in keywords.values() for keyword in photo_keywords}
    return 2 * len(keywords) > photo_count and len(distinct) > 1


def _add_keywords(found: Findings, keywords: _Keywords, has_folder_labels: bool) -> None:
    if not keywords:
        return
    if has_folder_labels:
        found.notes.append(f"The keywords of {some_names(keywords)} are left out, since the folders say more")
        return
    for name, labels in keywords.items():
        found.annotations[name].labels.update(labels)
    photos_have = counted_subject(len(keywords), "photo", "has", "have")
    found.notes.append(f"{photos_have} keywords; --label-column none leaves those out")


def _check_understood(found: Findings, has_folder_labels: bool) -> None:
    """Raise the error of a file that was not understood, if no other file describes a photo."""
    if found.corrections or found.has_captions() or found.has_labels():
        return
    for name, error in found.not_understood.items():
        was_needed = suffix_of(name) in CSV_SUFFIXES and not has_folder_labels
        if error.about_photos or was_needed:
            raise error


def _no_photo_error(found: Findings) -> InputError:
    if found.is_one_file:
        return InputError(f"{found.path}: no photo lies beside or below it; put it in the photos' folder.")
    reasons = found.unused | why_unused(found.unread, "it describes no photo that is here", DERIVED)
    hints = "".join(f" {note}." for note in unused_notes(reasons)[:3])
    return InputError(
        f"{found.path}: no data set here, since no photo was found in or below it; give the folder "
        f"that holds the photos.{hints}"
    )


def _corrections_alone(found: Findings) -> DataSet:
    """Make the data set of a table from the review page. It has only the photos that the table names."""
    records = [_record(found, name, None) for name in found.annotations]
    around = list(found.folder.photos.values())
    return DataSet(
        FORMAT, str(found.path), records, notes=found.notes, corrections=found.corrections, around=around
    )


def _record(found: Findings, name: str, folder_label: str | None) -> Record:
    annotations = found.annotations.get(name, Annotations())
    folders = folders_of(name)
    if folder_label and folder_label == folders[-1]:
        folders.pop()  # a label such as `train` is no split
    return Record(
        id=name,
        image=found.photos[name] if name in found.photos else found.folder.root / name,
        split=annotations.split or split_of_folders(folders) or "train",
        captions=tuple(annotations.captions),
        labels=(folder_label,) if folder_label else tuple(sorted(annotations.labels)),
        corrected=annotations.corrected,
        facts=annotations.facts,
    )
