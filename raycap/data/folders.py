"""The photos below a folder, and the names by which a table may mean them."""

import re
import unicodedata
from collections import defaultdict
from functools import cached_property

from raycap.data.images import SUFFIXES
from raycap.errors import InputError
from raycap.locations import Location, files_below


class Folder:
    def __init__(self, root: Location) -> None:
        self.root, self.files = root, files_below(root)
        self.photos = {name: file for name, file in self.files.items() if file.suffix.lower() in SUFFIXES}

    def photo(self, written: str, beside: str, place: str) -> str | None:
        """The photo that a table in the folder `beside` means, if it is there.

        A name may differ in case, in its slashes and in how accents are stored. It may lack its suffix
        or its first folders, or have those of the machine that the table was made on.
        """
        if (exact := f"{beside}/{written}".lstrip("/")) in self.photos:
            return exact
        parts = _parts(written)
        for found in (self._by_path.get((*_parts(beside), *parts)), self._by_path.get(parts)):
            if found:
                return self._only(found, written, place)
        fitting = [
            name
            for name in self._by_name.get(parts[-1] if parts else "", ())
            # One path must end with the other's folders: dogs/1.jpg is not cats/1.jpg.
            if all(ours == theirs for ours, theirs in zip(_parts(name)[-2::-1], parts[-2::-1], strict=False))
        ]
        return self._only(fitting, written, place) if fitting else None

    def _only(self, found: list[str], written: str, place: str) -> str:
        if len(found) > 1:
            raise InputError(f"{place}: {written} may be {found[0]} or {found[1]}; write its whole path.")
        return found[0]

    @cached_property
    def _by_path(self) -> dict[tuple[str, ...], list[str]]:
        index = defaultdict(list)
        for name in self.photos:
            for spelling in (name, name.rpartition(".")[0]):
                index[_parts(spelling)].append(name)
        return index

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = defaultdict(list)
        for parts, names in self._by_path.items():
            index[parts[-1]] += names
        return index


def _parts(name: str) -> tuple[str, ...]:
    parts = re.split(r"[/\\]", unicodedata.normalize("NFC", name).casefold())
    return tuple(part for part in parts if part not in ("", ".", ".."))
