"""Where a file is: on this machine, or behind a URI on any of pyarrow's file systems."""

import errno
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePosixPath
from stat import S_ISREG
from typing import IO, Any, Literal, NamedTuple, Self, TypeVar
from urllib.parse import unquote

import tenacity

from raycap.errors import InputError, RaycapError

T = TypeVar("T")

_URI = re.compile(r"(?P<root>[a-zA-Z][a-zA-Z0-9+]+://[^/?]*)(?P<path>[^?]*)(?P<query>\?.*)?", re.DOTALL)
_SECRET = re.compile(
    # The password of user:password@host. A port number is none.
    r"(?P<user>://[^/:@\s\[]*:)(?!\d{1,5}(?:[/?\s]|$))\S+(?=@)"
    # The value of a query parameter whose name suggests a secret.
    r"|(?P<parameter>[?&;](?:sig|pwd|[\w-]*(?:passw|secret|signature|token|credential|key)[\w-]*)=)[^&\s]+",
    re.IGNORECASE,
)
# pyarrow raises a plain OSError for every failure of a store, so only the text tells them apart.
_TRANSIENT_FAULT = re.compile(
    r"NETWORK_CONNECTION|REQUEST_TIMEOUT|SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE"
    r"|curlCode|HTTP status (?:429|5\d\d)|UNAVAILABLE|DEADLINE_EXCEEDED|[Tt]imed out|Connection reset"
)
_TRIES = 4
_TRIES_IN_AN_OUTAGE = 24
"""They take over five minutes. A store that has never answered gets few, since its address may be wrong."""
_WAIT = tenacity.wait_exponential(exp_base=4, max=15)  # 1, 4 and 15 seconds
_stores_that_answered: set[str] = set()
_SYSTEM_FILE = re.compile(
    r"\..*|__MACOSX|@eaDir|lost\+found|\$RECYCLE\.BIN|System Volume Information", re.DOTALL
)


class StorageError(RaycapError):
    """The store does not answer. Nothing is known to be wrong with what it holds."""


def retried(request: Callable[[], T], place: object) -> T:
    """Send a request to a store, and repeat it after a timeout or a fault of the server."""
    store = place.root if isinstance(place, Uri) else None
    tries = _TRIES_IN_AN_OUTAGE if store in _stores_that_answered else _TRIES
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient), stop=tenacity.stop_after_attempt(tries), wait=_WAIT
    )
    try:
        answer = retrying(request)
    except tenacity.RetryError as error:
        raise StorageError(
            f"{place}: the storage did not answer in {tries} tries ({error.last_attempt.exception()}); "
            "check the network, and run the command again."
        ) from None
    if store:
        _stores_that_answered.add(store)
    return answer


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, TimeoutError | ConnectionError):
        return True
    return isinstance(error, OSError) and bool(_TRANSIENT_FAULT.search(str(error)))


class Stamp(NamedTuple):
    """A file's size and time of change, under the names that `os.stat` gives them."""

    st_size: int
    st_mtime_ns: int


@dataclass(frozen=True, order=True)
class Uri:
    """A remote path, with those methods of `pathlib.Path` that read. `raycap.files.writing` writes to one.

    It uses pyarrow's file systems, which Ray Train stores checkpoints with, so that one URI and one set
    of credentials serve both.
    """

    root: str
    """The scheme, and the bucket or host."""
    path: PurePosixPath
    query: str = ""
    """The file system's options, such as `?region=eu-west-1`."""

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
        """Return the pyarrow file system, and this path within it."""
        file_system, base = _file_system(self.root, self.query)
        path = f"{base.rstrip('/')}{self.path}"
        return file_system, path.rstrip("/")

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
        """List the folder in one request. Each file comes with its stamp, and each folder with None."""
        from pyarrow.fs import FileSelector

        file_system, path = self.on_file_system()
        selector = FileSelector(path, allow_not_found=True, recursive=recursive)
        children: dict[Self, Stamp | None] = {}
        for info in retried(lambda: file_system.get_file_info(selector), self):
            relative_path = info.path[len(path) + 1 :]
            children[self / relative_path] = Stamp(info.size, info.mtime_ns) if info.is_file else None
        return children

    def iterdir(self) -> Iterator[Self]:
        return iter(self.listing())

    def glob(self, pattern: str) -> Iterator[Self]:
        """Yield the children whose names match. Unlike pathlib's, the pattern cannot name folders."""
        return (child for child in self.listing() if fnmatchcase(child.name, pattern))

    def rglob(self, pattern: str) -> Iterator[Self]:
        return (child for child in self.listing(recursive=True) if fnmatchcase(child.name, pattern))

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        file_system, path = self.on_file_system()
        try:
            return retried(lambda: file_system.open_input_file(path), self)
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None

    def read_bytes(self) -> bytes:
        def read() -> bytes:
            with self.open("rb") as file:
                return file.read()

        return retried(read, self)

    def unlink(self, missing_ok: Literal[True]) -> None:
        if self.is_file():
            file_system, path = self.on_file_system()
            retried(lambda: file_system.delete_file(path), self)

    def _info(self) -> Any:
        file_system, path = self.on_file_system()
        try:
            return retried(lambda: file_system.get_file_info(path), self)
        except OSError as error:
            raise InputError(f"{self}: {error}; check the URI and your credentials.") from None


@cache
def _file_system(root: str, query: str) -> tuple[Any, str]:
    import pyarrow.fs

    try:
        return retried(lambda: pyarrow.fs.FileSystem.from_uri(f"{root}/{query}"), root)
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise InputError(f"{root}: {error}; check the URI and your credentials.") from None


Location = Path | Uri
Files = dict[str, Location]
"""Files by their names, which are usually their paths inside a folder."""


def location(text: str | Location) -> Location:
    """Turn what a user typed into a URI or an absolute path."""
    typed = str(text)
    uri = _URI.fullmatch(typed)
    if not uri:
        return Path(typed).expanduser().resolve()
    if uri["root"] == "file://":
        return Path(unquote(uri["path"])).resolve()
    shown = without_secrets(typed)
    if shown != typed:
        raise InputError(f"{shown}: holds a secret, which runs would record; put it in the environment.")
    return Uri(uri["root"], PurePosixPath("/", uri["path"]), uri["query"] or "")


def without_secrets(text: str) -> str:
    """Replace the passwords, signatures and tokens in the text's URIs with the word PASSWORD."""
    return _SECRET.sub(lambda match: f"{match['user'] or match['parameter']}PASSWORD", text)


def stamps(files: Iterable[Location]) -> dict[Location, Stamp]:
    """Return the stamp of each path that is a file. A remote folder costs one request for all its files."""
    list_once = cache(Uri.listing)
    existing: dict[Location, Stamp] = {}
    for file in files:
        stamp = list_once(file.parent).get(file) if isinstance(file, Uri) else _local_stamp(file)
        if stamp:
            existing[file] = stamp
    return existing


def _local_stamp(path: Path) -> Stamp | None:
    try:
        status = path.stat()
    except (OSError, ValueError):  # ValueError is for a name that no file could have
        return None
    if not S_ISREG(status.st_mode):
        return None
    return Stamp(status.st_size, status.st_mtime_ns)


def matching(folder: Location, pattern: str, recursive: bool = False) -> list[Location]:
    """Return the paths in a folder whose names match a glob pattern, sorted."""
    paths: Iterable[Location] = folder.rglob(pattern) if recursive else folder.glob(pattern)
    return sorted(paths, key=str)


def files_below(folder: Location) -> dict[str, Location]:
    """Return the files in and below a folder, by their path inside it, sorted.

    Hidden files are left out, and so are those that operating systems keep for themselves.
    """
    files: dict[str, Location] = {}
    if isinstance(folder, Uri):
        files.update(_walk_remote(folder))
    elif folder.is_dir():
        files.update(_walk_local(folder, "", [folder.resolve()]))
    return {name: files[name] for name in sorted(files)}


def _walk_remote(folder: Uri) -> Iterator[tuple[str, Uri]]:
    for child, stamp in folder.listing(recursive=True).items():
        relative_path = child.path.relative_to(folder.path)
        is_system_file = any(_SYSTEM_FILE.fullmatch(part) for part in relative_path.parts)
        if stamp and not is_system_file:
            yield str(relative_path), child


def _walk_local(folder: Path, prefix: str, open_trees: list[Path]) -> Iterator[tuple[str, Path]]:
    """Yield each file with its name, which starts with `prefix`.

    `open_trees` are the folders that the walk is inside. A link into or above one of them is not followed,
    since it would repeat their files.
    """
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
        path = folder / entry.name
        name = prefix + entry.name
        if entry.is_symlink() and path.is_dir():
            target = path.resolve()
            if not _overlaps(target, open_trees):
                yield from _walk_local(path, f"{name}/", [*open_trees, target])
        elif entry.is_symlink():
            yield name, path  # a broken link too, so that it is reported as missing
        elif entry.is_dir():
            yield from _walk_local(path, f"{name}/", open_trees)
        elif entry.is_file():
            yield name, path


def _overlaps(folder: Path, trees: list[Path]) -> bool:
    return any(folder.is_relative_to(tree) or tree.is_relative_to(folder) for tree in trees)


def is_out_of_reach(file: object) -> bool:
    """Whether an entry of `files_below` is a broken link or a locked folder."""
    return isinstance(file, Path) and not os.path.isfile(file)  # noqa: PTH113 (pathlib would raise)


def remove(path: Location) -> None:
    """Delete a file or a folder, if it is there."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
    elif isinstance(path, Uri):
        file_system, remote_path = path.on_file_system()
        retried(lambda: file_system.delete_dir(remote_path), path)
    else:
        shutil.rmtree(path)
