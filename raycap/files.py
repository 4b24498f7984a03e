"""Read a user's text files, and write files that appear whole or not at all."""

import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import chardet
import yaml

from raycap.errors import FileError, InputError, RaycapError, is_full_disk
from raycap.locations import Location, Uri, files_below, remove, retried, without_secrets

MAX_YAML_DEPTH = 20
MAX_YAML_VALUES = 100_000
_OBJECT_STORES = ("s3", "gcs", "abfs")
_COPY_BLOCK_BYTES = 32 << 20
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Only the code pages that Windows saves in: each rarer one would be one more way to misread a Western file.
_CODE_PAGES = ("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp874")
_EAST_ASIAN = ("gb18030", "big5", "cp932", "cp949")
_ENCODINGS = (*_UNICODE, *_CODE_PAGES, *_EAST_ASIAN)
_AROUND_NON_ASCII = re.compile(r"[^\r\n]{0,10}?[^\x00-\x7f][^\r\n]{0,20}")


def local_path(text: str | Path) -> Path:
    """Turn what a user typed into an absolute path on this machine."""
    if re.match(r"[a-zA-Z][a-zA-Z0-9+]+://", str(text)):
        shown = without_secrets(str(text))
        raise InputError(f"{shown}: a URI is not supported here; give a local or mounted path.")
    return Path(text).expanduser().resolve()


class Decoded(NamedTuple):
    text: str
    encoding: str

    @property
    def is_guess(self) -> bool:
        """Whether the encoding is a code page. Unlike Unicode, the bytes cannot prove which one."""
        return not self.encoding.startswith("utf")

    def notes(self) -> list[str]:
        """Return a note that lets the user check a guessed encoding, or no note for Unicode."""
        if not self.is_guess:
            return []
        match = _AROUND_NON_ASCII.search(self.text)
        sample = match[0] if match else ""
        return [
            f"not UTF-8, so read as {self.encoding}, as in {sample!r}; if that is garbled, save it as UTF-8"
        ]


def encoding_of(content: bytes) -> str:
    """Return the name of the Python codec for these bytes, which may be just the start of a file."""
    if b"\0" not in content:  # UTF-16 and UTF-32 can pass for UTF-8 with zeros in it
        with suppress(UnicodeDecodeError):
            return "utf-8-sig" if content.decode().startswith("\ufeff") else "utf-8"
    detected = chardet.detect(
        content, max_bytes=max(len(content), 1), include_encodings=_ENCODINGS, compat_names=False
    )
    encoding = detected["encoding"]
    # A file that starts as ASCII may go on as UTF-8.
    if encoding is None or encoding == "ascii":
        return "utf-8"
    return encoding


def decode(content: bytes, path: object) -> Decoded:
    """Turn a file's bytes into text. `path` names the file in the error."""
    encoding = encoding_of(content)
    try:
        return Decoded(content.decode(encoding), encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise FileError(path, "not UTF-8 text; save the file as UTF-8", f"line {line}") from None


def read_bytes(path: Location) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}; check the path and its permissions.") from None


def read_text(path: Location) -> str:
    """Read a file that is in Unicode or in a Windows code page."""
    return decode(read_bytes(path), path).text


def read_lines(path: Location) -> Iterator[tuple[int, str]]:
    return numbered_lines(read_text(path))


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number."""
    # str.splitlines would also split at U+2028 and the like, which captions may hold.
    for number, line in enumerate(re.split(r"\r\n|\n|\r", text), start=1):
        if line.strip():
            yield number, line


def read_json(path: Location, without: Collection[str] = ()) -> Any:
    return parse_json(read_text(path), path, without)


def parse_json(text: str, path: object, without: Collection[str] = ()) -> Any:
    """Parse JSON. Keys in `without` are dropped as they are read, so their values never fill the memory."""

    def drop_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in pairs if key not in without}

    try:
        return json.loads(text, object_pairs_hook=drop_keys if without else None)
    except json.JSONDecodeError as error:
        problem = f"not valid JSON ({_json_fault(error)}); repair the file or download it again"
        raise FileError(path, problem, f"line {error.lineno}, column {error.colno}") from None
    except RecursionError:
        raise FileError(path, "nested too deeply for an annotation file; check the path") from None
    except ValueError:
        raise FileError(path, "holds a number with thousands of digits; repair the file") from None


def _json_fault(error: json.JSONDecodeError) -> str:
    """Name the usual mistakes in typed JSON, for which the parser only says what it expected."""
    before = error.doc[: error.pos]
    after = error.doc[error.pos :]
    if not error.doc.strip():
        return "the file is empty"
    if after.startswith(("//", "/*", "#")):
        return "it allows no comments"
    if after.startswith("```"):
        return "a Markdown code fence is left in it"
    if after.startswith(("]", "}")) and before.rstrip().endswith(","):
        return "a comma follows the last item"
    return error.msg


def read_yaml(path: Location) -> dict[str, Any]:
    """Read a YAML mapping."""
    text = read_text(path)
    try:
        document = yaml.safe_load(text)
    except Exception as error:  # a tag such as !!int or !!timestamp passes on its converter's errors
        mark = getattr(error, "problem_mark", None)
        place = f"line {mark.line + 1}" if mark else ""
        reason = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise FileError(path, f"not valid YAML ({reason}); correct the file", place) from None
    if not isinstance(document, dict):
        raise InputError(f"{path}: expected lines such as `beta1: 0.5`; correct the file.")
    _check_yaml_size(document, path)
    return document


def _check_yaml_size(document: dict[str, Any], path: Location) -> None:
    """Walk the document level by level, since aliases can make a small file endless."""
    level: list[Any] = [document]
    for _ in range(MAX_YAML_DEPTH):
        children: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                children.extend(value.values())
            elif isinstance(value, list):
                children.extend(value)
            if len(children) > MAX_YAML_VALUES:
                raise InputError(f"{path}: has over {MAX_YAML_VALUES:,} values at one depth; check the path.")
        if not children:
            return
        level = children
    raise InputError(f"{path}: is nested over {MAX_YAML_DEPTH} deep; check the path.")


def check_format(path: Location, found: object, newest: int) -> None:
    """Refuse a stored file whose format version this release does not know."""
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise InputError(f"{path}: format {found!r}, but this raycap reads up to {newest}; upgrade raycap.")


@contextmanager
def writing(path: Location) -> Iterator[Path]:
    """Yield a local scratch path for a file or folder, which becomes `path` if the block succeeds."""
    publishing = _uploading(path) if isinstance(path, Uri) else _replacing(path)
    try:
        with publishing as scratch:
            yield scratch
    except Exception as error:
        if is_full_disk(error):
            raise full_disk(path) from None
        raise


def full_disk(path: Location) -> RaycapError:
    return RaycapError(
        f"{path}: the disk is full. What was written before is whole; free some space, and run the "
        "command again."
    )


def _partial_suffix() -> str:
    return f".{uuid.uuid4().hex[:8]}.partial"


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}{_partial_suffix()}")
    old_folder = scratch.with_suffix(".old")
    try:
        yield scratch
        if scratch.is_file():
            with scratch.open("rb") as file:
                os.fsync(file.fileno())  # or a machine that loses power may keep the name without the bytes
        elif path.is_dir():
            path.rename(old_folder)  # a rename cannot replace a folder that has files
        scratch.replace(path)
    finally:
        remove(scratch)
        remove(old_folder)


@contextmanager
def _uploading(target: Uri) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder, "scratch")
        yield scratch
        if scratch.is_dir():
            _upload_folder(scratch, target)
        else:
            _upload_file(scratch, target)


def _upload_folder(folder: Path, target: Uri) -> None:
    files = [path for path in folder.rglob("*") if path.is_file()]
    # The JSON files describe the others, so they go last: a reader that finds them finds everything.
    files.sort(key=lambda file: file.suffix == ".json")
    remove(target)
    for file in files:
        _upload_file(file, target / file.relative_to(folder).as_posix())


def _upload_file(file: Path, target: Uri) -> None:
    file_system, path = target.on_file_system()
    content = file.read_bytes()  # before the stream opens, since closing it would publish half a file

    def put(destination: str) -> None:
        with file_system.open_output_stream(destination, compression=None) as stream:
            stream.write(content)

    if file_system.type_name in _OBJECT_STORES:  # these show a file only once it is whole
        retried(lambda: put(path), target)
        return
    _, parent = target.parent.on_file_system()
    file_system.create_dir(parent)
    partial_path = path + _partial_suffix()
    retried(lambda: put(partial_path), target)
    file_system.move(partial_path, path)


@contextmanager
def reading(path: Location) -> Iterator[Path]:
    """Yield the file as a local path, for libraries that need one. A remote file is copied for the while."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        local = Path(folder, path.name)
        retried(lambda: _download(path, local), path)
        yield local


def _download(source: Uri, target: Path) -> None:
    with source.open("rb") as remote, target.open("wb") as local:
        shutil.copyfileobj(remote, local, _COPY_BLOCK_BYTES)


def copy_file(source: Location, target: Location) -> None:
    """Copy a file, as a hard link where one can be made."""
    with reading(source) as local, writing(target) as scratch:
        try:
            os.link(local, scratch)
        except OSError:
            shutil.copyfile(local, scratch)


def copy_folder(source: Location, target: Location) -> None:
    with writing(target) as scratch:
        for name, file in files_below(source).items():
            copy_file(file, scratch / name)


def write_bytes(path: Location, content: bytes | bytearray) -> None:
    with writing(path) as scratch:
        scratch.write_bytes(content)


def rewrite(path: Location, content: bytes) -> None:
    """Write a file of the user's. If it is there already, it keeps its mode, its owner and its links."""
    if isinstance(path, Uri) or not path.exists():
        write_bytes(path, content)
        return
    target = path.resolve()
    status = target.stat()
    may_give_to_owner = os.geteuid() == 0 or (
        status.st_uid == os.geteuid() and status.st_gid in (os.getegid(), *os.getgroups())
    )
    if status.st_nlink > 1 or not may_give_to_owner:
        _write_in_place(target, content)  # a new file could not take this one's place
        return
    with writing(target) as scratch:
        scratch.touch(mode=0o600)
        scratch.write_bytes(content)
        new_status = scratch.stat()
        if (new_status.st_uid, new_status.st_gid) != (status.st_uid, status.st_gid):
            os.chown(scratch, status.st_uid, status.st_gid)
        shutil.copystat(target, scratch)
        os.utime(scratch)  # photo libraries notice a change by its time


def _write_in_place(path: Path, content: bytes) -> None:
    """Grow the file before any old byte is touched, so that a full disk leaves its content whole."""
    with path.open("r+b", buffering=0) as file:
        old_size = file.seek(0, os.SEEK_END)
        padding = b" " * (len(content) - old_size)
        if file.write(padding) < len(padding):
            raise full_disk(path)
        file.seek(0)
        file.write(content.ljust(old_size))
        file.truncate(len(content))
        os.fsync(file.fileno())


def write_text(path: Location, text: str) -> None:
    with writing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Location, value: object) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def spreadsheet_cell(value: object) -> object:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value


def without_formula_guard(cell: str) -> str:
    """Remove the apostrophe that `spreadsheet_cell` adds."""
    if cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS):
        return cell[1:]
    return cell


def fingerprint(value: object, as_json: Callable[[Any], object] | None = None) -> str:
    """Return a short, stable hash of any value that JSON can hold, or that `as_json` turns into one."""
    text = json.dumps(value, sort_keys=True, default=as_json)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def file_fingerprint(path: Location) -> str:
    """Return a short hash of a file's bytes."""
    with reading(path) as local, local.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
