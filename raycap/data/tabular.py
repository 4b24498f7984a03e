"""The one way to read a user's table: CSV with any usual separator, or JSON Lines."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from raycap.data.images import SUFFIXES
from raycap.errors import InputError
from raycap.files import read_lines, read_text
from raycap.locations import Location

Roles = Mapping[str, str]
"""For each role, a regular expression for the names of its columns, in lower case and without separators."""
JSON_LINES = (".jsonl", ".ndjson")
SEPARATORS = ",;\t|"
_TITLE_ROWS = 20
_PHOTO = rf"[^\n]*({'|'.join(map(re.escape, sorted(SUFFIXES)))})"


class NoHeaderError(InputError):
    """The file is not a table of the kind that was asked for."""


class Row(NamedTuple):
    line: int
    cells: dict[str, list[str]]
    """By role. Empty cells are left out."""


class Layout(NamedTuple):
    separator: str
    lines_before_rows: int
    roles: list[str | None]
    """Of each column."""


def role_of(name: str, roles: Roles) -> str | None:
    plain = re.sub(r"[\W_]", "", name.casefold())
    return next((role for role, names in roles.items() if re.fullmatch(names, plain)), None)


def find_header(text: str, roles: Roles, needed: Collection[Collection[str]]) -> Layout | None:
    """The first of the top lines that has a column for one role of each `needed` group."""
    for number, line in enumerate(islice(io.StringIO(text, newline=None), _TITLE_ROWS), start=1):
        for separator in SEPARATORS:
            found = [role_of(name, roles) for name in cells_of(line, separator)]
            if all(set(group) & set(found) for group in needed):
                return Layout(separator, number, found)
    return None


def cells_of(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


def read_rows(
    path: Location, roles: Roles, needed: Collection[Collection[str]], free_text: str
) -> Iterator[Row]:
    """Rows that are not empty. If the last column has the role `free_text`, it may hold bare separators."""
    wanted = " and ".join(" or ".join(group) for group in needed)
    no_header = NoHeaderError(f"{path}: has no columns named {wanted}; name them so in the first row.")
    if path.suffix.lower() in JSON_LINES:
        rows = list(_json_rows(path, roles))
        if not all(any(row.cells.keys() & group for row in rows) for group in needed):
            raise no_header
        yield from rows
        return
    text = read_text(path)
    if not (layout := find_header(text, roles, needed)):
        raise no_header
    columns = layout.roles
    last = max(place for place, role in enumerate(columns) if role)
    for line, cells in _csv_rows(path, text, layout):
        if any(map(str.strip, cells[len(columns) :])):
            if last < len(columns) - 1 or columns[last] != free_text:
                raise InputError(
                    f"{path}, line {line}: has {len(cells)} cells and the header {len(columns)}; "
                    f"put text that holds {layout.separator!r} in double quotes."
                )
            cells[last:] = [layout.separator.join(cells[last:])]
        row = Row(line, {})
        for role, cell in zip(columns, map(str.strip, cells), strict=False):
            if role and cell:
                row.cells.setdefault(role, []).append(cell)
        if row.cells:
            yield row


def _csv_rows(path: Location, text: str, layout: Layout) -> list[tuple[int, list[str]]]:
    """A program doubles a quote or wraps a cell in it. A file with other quotes is read line by line."""
    lines, separator = list(io.StringIO(text, newline=None)), layout.separator
    body, first = lines[layout.lines_before_rows :], layout.lines_before_rows + 1
    swallowed_row = re.compile(rf"\n{_PHOTO} *{re.escape(separator)}", re.IGNORECASE)
    reader, rows, line = csv.reader(body, delimiter=separator, strict=True), [], first
    try:
        for cells in reader:
            if any(swallowed_row.search(cell) for cell in cells):
                break
            rows.append((line, _unquoted(cells, body[line - first], separator)))
            line = first + reader.line_num
        else:
            return rows
    except csv.Error:
        pass
    return [(number, _one_line(text, separator)) for number, text in enumerate(body, start=first)]


def _unquoted(cells: list[str], line: str, separator: str) -> list[str]:
    """People who type a table put a space between the separator and the quote."""
    return _one_line(line, separator) if any(cell.startswith(' "') for cell in cells) else cells


def _one_line(line: str, separator: str) -> list[str]:
    try:
        spaced = f'{separator} "' in line
        return next(csv.reader([line], delimiter=separator, strict=True, skipinitialspace=spaced), [])
    except csv.Error:
        return line.split(separator)


def _json_rows(path: Location, roles: Roles) -> Iterator[Row]:
    for number, line in read_lines(path):
        try:
            values = json.loads(line)
        except (ValueError, RecursionError):
            values = None
        if not isinstance(values, dict):
            raise InputError(f"{path}, line {number}: expected one JSON object; correct the line.")
        row = Row(number, {})
        for name, value in values.items():
            if role := role_of(name, roles):
                for item in value if isinstance(value, list) else [value]:
                    if type(item) not in (str, int, type(None)):
                        raise InputError(f"{path}, line {number}: expected text under {name!r}; correct it.")
                    if item is not None and (cell := str(item).strip()):
                        row.cells.setdefault(role, []).append(cell)
        if row.cells:
            yield row
