"""What RAYCAP_HOME's cache holds, and making it smaller. A job makes again whatever it lacks."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from raycap.errors import InputError
from raycap.home import home, local_home
from raycap.locations import Location, Uri, matching, remove

KINDS = {
    "features": "what encoders made of each photo",
    "captions": "what --learn-from wrote",
    "unpacked": "photos from Parquet and compressed tar files",
    "shards": "the text of stages' rows",
    "stages": "finished stages' weights",
    "bases": "which path each base takes",
    "taggers": "fitted taggers",
    "train": "Ray Train's scratch files",
    "logs": "Ray's output outside runs",
}
"""The folders that raycap writes. Any other may be the user's, where RAYCAP_HOME is a folder of theirs."""


class Entry(NamedTuple):
    """What is kept or deleted as a whole: one encoder's features, or a file."""

    kind: str
    path: Location
    size: int
    used: float
    """When it was last read or written, in seconds since 1970. Object stores know only the latter."""


def entries() -> list[Entry]:
    """The longest unused comes first."""
    found = [_entry(kind, path) for kind in KINDS for path in matching(home() / "cache" / kind, "*")]
    return sorted(found, key=lambda entry: entry.used)


def surplus(oldest_first: Sequence[Entry], most_bytes: float, used_since: float) -> list[Entry]:
    """What must go so that the rest fits into `most_bytes`, and has all been used since that time."""
    left, going = sum(entry.size for entry in oldest_first), []
    for entry in oldest_first:
        if left > most_bytes or entry.used < used_since:
            going.append(entry)
            left -= entry.size
    return going


def trim(most_bytes: float, used_since: float) -> list[Entry]:
    """Delete the surplus, and return it."""
    with _cache_lock(fcntl.LOCK_EX | fcntl.LOCK_NB):
        going = surplus(entries(), most_bytes, used_since)
        for entry in going:
            _delete(entry.path)
    return going


@contextmanager
def using_cache() -> Iterator[None]:
    """Keeps `trim` from deleting what a job reads. Any number of jobs may hold it."""
    with _cache_lock(fcntl.LOCK_SH):
        yield


@contextmanager
def _cache_lock(mode: int) -> Iterator[None]:
    descriptor = None
    try:
        # A full disk must not stop the command that frees it, nor a file system without locks a job.
        with suppress(OSError):
            (folder := local_home() / "locks").mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder / "cache", os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.flock(descriptor, mode)
            except BlockingIOError:
                raise InputError(f"{home() / 'cache'}: a job is using it; trim it when that ends.") from None
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _entry(kind: str, path: Location) -> Entry:
    if isinstance(path, Uri):
        found = [path.stat()] if path.is_file() else list(filter(None, path.listing(recursive=True).values()))
        used = max((stamp.st_mtime_ns / 1e9 for stamp in found), default=0.0)
        return Entry(kind, path, sum(stamp.st_size for stamp in found), used)
    files = [path] if path.is_symlink() or path.is_file() else filter(Path.is_file, path.rglob("*"))
    statuses = []
    for file in files:
        with suppress(FileNotFoundError):  # a running job renames its scratch files
            statuses.append(file.lstat())
    used = max((max(status.st_atime, status.st_mtime) for status in statuses), default=0.0)
    return Entry(kind, path, sum(status.st_size for status in statuses), used)


def _delete(path: Location) -> None:
    if isinstance(path, Path) and path.is_symlink():
        path.unlink()
    elif isinstance(path, Path) and path.is_dir():
        # Renamed first, so that a stop leaves no half of a folder under its name.
        remove(path.rename(path.with_name(f".{path.name}.deleted")))
    else:
        remove(path)
