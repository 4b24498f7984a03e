"""Where a file is: on this machine, or behind a URI on any of pyarrow's file systems."""

import errno
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePosixPath
from stat import S_ISREG
from typing import IO, Any, Literal, NamedTuple, Self, TypeVar
from urllib.parse import unquote

from raycap.errors import InputError, RaycapError

_URI = re.compile(r"([a-zA-Z][a-zA-Z0-9+]+://[^/?]*)([^?]*)(\?.*)?", re.DOTALL)
_SECRET = re.compile(
    r"(://[^/:@\s\[]*:)(?!\d{1,5}(?:[/?\s]|$))\S+(?=@)"
    r"|([?&;](?:sig|pwd|[\w-]*(?:passw|secret|signature|token|credential|key)[\w-]*)=)[^&\s]+",
    re.IGNORECASE,
)

# pyarrow raises a plain OSError for every failure of a store, so only the text tells them apart.
_PASSING_FAULT = re.compile(
    r"NETWORK_CONNECTION|REQUEST_TIMEOUT|SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE"
    r"|curlCode|HTTP status (?:429|5\d\d)|UNAVAILABLE|DEADLINE_EXCEEDED|[Tt]imed out|Connection reset"
)
_PAUSES = (1, 4, 15)
"""Seconds before each further try."""
_SYSTEM_FILE = re.compile(r"\..*|__MACOSX|@eaDir|lost\+found|\$RECYCLE\.BIN|System Volume Information", re.S)
T = TypeVar("T")


class StorageError(RaycapError):
    """The store does not answer. Nothing is known to be wrong with what it holds."""


def retried(request: Callable[[], T], place: object) -> T:
    """The answer to a request to a store, which is repeated after a timeout or a fault of the server."""
    for pause in (*_PAUSES, None):
        try:
            return request()
        except OSError as error:
            if not (isinstance(error, TimeoutError | ConnectionError) or _PASSING_FAULT.search(str(error))):
                raise
            fault = error
        if pause is not None:
            time.sleep(pause)
    raise StorageError(
        f"{place}: the storage did not answer in {len(_PAUSES) + 1} tries ({fault}); "
        "check the network, and run the command again."
    )


class Stamp(NamedTuple):
    st_size: int
    st_mtime_ns: int


@dataclass(frozen=True, order=True)
class Uri:
    """The part of `pathlib.Path` that reads. `raycap.files.writing` writes."""

    root: str
    """The scheme, and the bucket or host."""
    path: PurePosixPath
    query: str = ""

    def __str__(self) -> str:
        return f"{self.root}{self.path}{self.query}"

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=self.path / name)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def stem(self) -> str:
        return self.path.stem

    @property
    def suffix(self) -> str:
        return self.path.suffix

    @property
    def parent(self) -> Self:
        return replace(self, path=self.path.parent)

    def with_name(self, name: str) -> Self:
        return self.parent / name

    def on_file_system(self) -> tuple[Any, str]:
        """The pyarrow file system, and this path within it."""
        system, base = _file_system(self.root, self.query)
        return system, f"{base.rstrip('/')}{self.path}".rstrip("/")

    def exists(self) -> bool:
        return self._info().type.name != "NotFound"

    def is_file(self) -> bool:
        return self._info().type.name == "File"

    def is_dir(self) -> bool:
        return self._info().type.name == "Directory"

    def stat(self) -> Stamp:
        info = self._info()
        return Stamp(info.size, info.mtime_ns)

    def listing(self, recursive: bool = False) -> dict[Self, Stamp | None]:
        """What the folder holds, from one listing. Folders have no stamp."""
        from pyarrow.fs import FileSelector

        system, path = self.on_file_system()
        selector = FileSelector(path, allow_not_found=True, recursive=recursive)
        found = retried(lambda: system.get_file_info(selector), self)
        return {
            self / info.path[len(path) + 1 :]: Stamp(info.size, info.mtime_ns) if info.is_file else None
            for info in found
        }

    def iterdir(self) -> Iterator[Self]:
        return iter(self.listing())

    def glob(self, pattern: str) -> Iterator[Self]:
        """The pattern is for names in this folder."""
        return (child for child in self.listing() if fnmatchcase(child.name, pattern))

    def rglob(self, pattern: str) -> Iterator[Self]:
        return (child for child in self.listing(recursive=True) if fnmatchcase(child.name, pattern))

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        system, path = self.on_file_system()
        try:
            return retried(lambda: system.open_input_file(path), self)
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None

    def read_bytes(self) -> bytes:
        def whole() -> bytes:
            with self.open("rb") as file:
                return file.read()

        return retried(whole, self)

    def unlink(self, missing_ok: Literal[True]) -> None:
        if self.is_file():
            system, path = self.on_file_system()
            retried(lambda: system.delete_file(path), self)

    def _info(self) -> Any:
        system, path = self.on_file_system()
        try:
            return retried(lambda: system.get_file_info(path), self)
        except OSError as error:
            raise InputError(f"{self}: {error}; check the URI and your credentials.") from None


Location = Path | Uri
Files = dict[str, Location]
"""By name."""


def location(text: str | Location) -> Location:
    """Turn what a user typed into a URI or an absolute path."""
    match = _URI.fullmatch(str(text))
    if not match:
        return Path(str(text)).expanduser().resolve()
    root, path, query = match.groups("")
    if root == "file://":
        return Path(unquote(path)).resolve()
    if (shown := without_secrets(str(text))) != str(text):
        raise InputError(f"{shown}: holds a secret, which runs would record; put it in the environment.")
    return Uri(root, PurePosixPath("/", path), query)


def without_secrets(text: str) -> str:
    """With the passwords, signatures and tokens of its URIs blotted out."""
    return _SECRET.sub(lambda found: f"{found[1] or found[2]}PASSWORD", text)


def stamps(files: Iterable[Location]) -> dict[Location, Stamp]:
    """Sizes and times of those that are files. A remote folder is listed once, not asked for each file."""
    listing, found = cache(Uri.listing), dict[Location, Stamp]()
    for file in files:
        if isinstance(file, Uri):
            if stamp := listing(file.parent).get(file):
                found[file] = stamp
        else:
            with suppress(OSError, ValueError):  # also for a name that no file could have
                if S_ISREG((status := file.stat()).st_mode):
                    found[file] = Stamp(status.st_size, status.st_mtime_ns)
    return found


def matching(folder: Location, pattern: str, recursive: bool = False) -> list[Location]:
    """In the order of their names."""
    found: Iterable[Location] = folder.rglob(pattern) if recursive else folder.glob(pattern)
    return sorted(found, key=str)


def files_below(folder: Location) -> dict[str, Location]:
    """By their path inside it. Hidden ones are passed over, as are those that systems keep for themselves."""
    named: dict[str, Location] = {}
    if isinstance(folder, Uri):
        for file, stamp in folder.listing(recursive=True).items():
            inside = file.path.relative_to(folder.path)
            if stamp and not any(map(_SYSTEM_FILE.fullmatch, inside.parts)):
                named[str(inside)] = file
    elif folder.is_dir():
        named.update(_walk(folder, "", [folder.resolve()]))
    return {name: named[name] for name in sorted(named)}


def _walk(folder: Path, prefix: str, trees: list[Path]) -> Iterator[tuple[str, Path]]:
    """A link is followed unless it leads into or above one of `trees`, which would repeat their files."""
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except PermissionError:
        if not prefix:
            raise
        yield prefix.rstrip("/"), folder  # so that it is reported
        return
    for entry in entries:
        if _SYSTEM_FILE.fullmatch(entry.name):
            continue
        path, name = folder / entry.name, prefix + entry.name
        if not entry.is_symlink():
            if entry.is_dir():
                yield from _walk(path, f"{name}/", trees)
            elif entry.is_file():
                yield name, path
        elif not path.is_dir():
            yield name, path  # a broken link too, so that it is reported as missing
        elif not _overlaps(target := path.resolve(), trees):
            yield from _walk(path, f"{name}/", [*trees, target])


def is_out_of_reach(file: object) -> bool:
    """Whether an entry of `files_below` is a broken link or a locked folder."""
    return isinstance(file, Path) and not os.path.isfile(file)  # noqa: PTH113 (pathlib would raise)


def _overlaps(folder: Path, trees: list[Path]) -> bool:
    return any(folder.is_relative_to(tree) or tree.is_relative_to(folder) for tree in trees)


def remove(path: Location) -> None:
    """A file or a folder, if it is there."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
    elif isinstance(path, Uri):
        system, inner = path.on_file_system()
        retried(lambda: system.delete_dir(inner), path)
    else:
        shutil.rmtree(path)


@cache
def _file_system(root: str, query: str) -> tuple[Any, str]:
    import pyarrow.fs

    try:
        system, base = retried(lambda: pyarrow.fs.FileSystem.from_uri(f"{root}/{query}"), root)
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise InputError(f"{root}: {error}; check the URI and your credentials.") from None
    return system, base
