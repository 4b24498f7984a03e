"""Photos that a table names by their whole paths, and that lie outside its folder."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from raycap.data.names import PhotoNames, is_file_name
from raycap.locations import Location


def photos_elsewhere(
    written: Collection[str], near: Mapping[str, Location | bytes], names: PhotoNames
) -> dict[str, tuple[str, Path]]:
    """By written name, an id and the file. Nothing where the photos `near` the table are those or copies."""
    if not all(text.startswith("/") and is_file_name(text) for text in written):
        return {}
    files = {text: Path(os.path.normpath(text)) for text in written if os.path.isfile(text)}  # noqa: PTH113

    def is_near(text: str) -> bool:
        fitting = (near[name] for name in names.candidates(text)[0][:4])
        return any(
            isinstance(own, Path) and own.stat().st_size == files[text].stat().st_size for own in fitting
        )

    if all(map(is_near, files)):
        return {}
    root = os.path.commonpath([file.parent for file in files.values()])
    return {text: (file.relative_to(root).as_posix(), file) for text, file in files.items()}
