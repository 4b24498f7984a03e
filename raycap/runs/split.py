"""`split.json`: which photos a `raycap train` run learnt from and which it was scored on."""

from collections.abc import Sequence
from typing import NamedTuple

from raycap.errors import InputError
from raycap.files import check_format, read_json, write_json
from raycap.locations import Location

FORMAT = 1
_FILE = "split.json"


class RunSplit(NamedTuple):
    trained_on: list[str]
    """By their ids in their own data sets, with those of the runs that this one went on from."""
    set_aside: list[str]
    references: dict[str, Sequence[str]]
    """Of the captioned validation photos, by their ids in this run."""


def write_split(run: Location, split: RunSplit) -> None:
    write_json(run / _FILE, {"format": FORMAT, **split._asdict()})


def read_split(run: Location) -> RunSplit | None:
    if not (path := run / _FILE).is_file():
        return None
    document = read_json(path)
    try:
        check_format(path, document["format"], FORMAT)
        return RunSplit(
            list(document["trained_on"]), list(document["set_aside"]), dict(document["references"])
        )
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{path}: does not list a run's photos; restore it, or delete it.") from None
