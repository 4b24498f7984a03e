"""The tags that a user already has for the photos to caption."""

import warnings
from collections import defaultdict
from collections.abc import Mapping

from raycap.data.folders import folder_labels
from raycap.data.names import PhotoNames
from raycap.data.rows import check_options, describe
from raycap.data.settings import DataSettings
from raycap.data.tabular import Table, read_annotations
from raycap.data.unused import some_names
from raycap.errors import InputError
from raycap.locations import Location, location

FOLDERS = "folders"


def read_tags(
    source: str, files: Mapping[str, Location], settings: DataSettings | None = None
) -> dict[str, tuple[str, ...]]:
    """By the names in `files`, the tags of each photo that has any. `source` is a table, or `folders`.

    What the user should know of the table is given as warnings.
    """
    if source == FOLDERS:
        return _from_folders(files)
    path, names, settings = location(source), PhotoNames(files), settings or DataSettings()
    table = read_annotations(path, names)
    notes = check_options([table], names, settings) if isinstance(table, Table) else []
    reading = describe(table, names, settings, "label")
    rows = [row._replace(photo=_as_given(row.photo, path, files)) for row in reading.descriptions]
    photos = names.resolve(rows, path)
    if not any(photos):
        first = f", such as {rows[0].photo}" if rows else ""
        raise InputError(
            f"{path}: names other photos{first}, and none of the {len(files):,} to caption; "
            "check the path, or choose the column with --photo-column."
        )
    tags: dict[str, dict[str, None]] = defaultdict(dict)
    for photo, row in zip(photos, rows, strict=True):
        if photo and row.labels:
            tags[photo].update(dict.fromkeys(row.labels))
    if not tags:
        raise InputError(f"{path}: has no tag for any of the photos; choose the column with --label-column.")
    if others := {row.photo for photo, row in zip(photos, rows, strict=True) if not photo}:
        notes.append(f"not among the photos to caption: {some_names(others)}")
    for note in (*reading.notes, *notes):
        warnings.warn(f"{path}: {note}", stacklevel=2)
    return {photo: tuple(found) for photo, found in tags.items()}


def _as_given(written: str, table: Location, files: Mapping[str, Location]) -> str:
    """A path from the table's folder tells cats/1.jpg from dogs/1.jpg, when only one folder is captioned."""
    parts = written.replace("\\", "/").split("/")
    for start in range(1, len(parts)):
        name = "/".join(parts[start:])
        if name in files and files[name] == table.parent / "/".join(parts):
            return name
    return written


def _from_folders(files: Mapping[str, Location]) -> dict[str, tuple[str, ...]]:
    # Where one label's folder was given, the names do not hold it.
    paths = {name: name for name in files}
    if not any("/" in name for name in files):
        paths = {name: f"{file.parent.name}/{name}" for name, file in files.items()}
    labels = folder_labels(paths.values())
    if not labels:
        raise InputError(
            "--tags folders: no folder is named after what its photos show; "
            "put them in a folder for each tag, or give a table."
        )
    return {name: (labels[path],) for name, path in paths.items() if path in labels}
