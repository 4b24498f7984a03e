"""The one way to read a user's text files, and to write files that appear whole or not at all."""

import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import chardet
import yaml

from raycap.errors import InputError, RaycapError, is_full_disk
from raycap.locations import Location, Uri, files_below, remove, retried, without_secrets

MAX_YAML_DEPTH = 20
MAX_YAML_VALUES = 100_000
_OBJECT_STORES = ("s3", "gcs", "abfs")
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# What Windows saves in. Each rarer code page would be one more way to misread a Western file.
_CODE_PAGES = ("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp874")
_EAST_ASIAN = ("gb18030", "big5", "cp932", "cp949")


def local_path(text: str | Path) -> Path:
    """Turn what a user typed into an absolute path."""
    if re.match(r"[a-zA-Z][a-zA-Z0-9+]+://", str(text)):
        raise InputError(
            f"{without_secrets(str(text))}: a URI is not supported here; give a local or mounted path."
        )
    return Path(text).expanduser().resolve()


class Decoded(NamedTuple):
    text: str
    encoding: str

    def doubt(self) -> str | None:
        """What to tell the user where the encoding had to be guessed."""
        if self.encoding.startswith("utf"):
            return None
        sample = re.search(r"[^\x00-\x7f][^\r\n]{0,20}", self.text)
        shown = self.text[max(sample.start() - 10, 0) : sample.end()].splitlines()[-1] if sample else ""
        return f"not UTF-8, so read as {self.encoding}, as in {shown!r}; if that is garbled, save it as UTF-8"


def encoding_of(content: bytes) -> str:
    """The name of the Python codec for these bytes."""
    options: Any = {"include_encodings": (*_UNICODE, *_CODE_PAGES, *_EAST_ASIAN), "compat_names": False}
    found = chardet.detect(content, max_bytes=max(len(content), 1), **options)["encoding"]
    # A file that starts as ASCII may go on as UTF-8.
    return "utf-8" if found in (None, "ascii") else str(found)


def decode(content: bytes, place: object) -> Decoded:
    encoding = encoding_of(content)
    try:
        return Decoded(content.decode(encoding), encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{place}, line {line}: not UTF-8 text; save the file as UTF-8.") from None


def decode_together(contents: Mapping[str, bytes]) -> dict[str, Decoded]:
    """By place. One line says little of its code page, so the files that need one share it."""
    decoded = {place: decode(content, place) for place, content in contents.items()}
    guessed = [place for place, found in decoded.items() if found.doubt()]
    shared = encoding_of(b"\n".join(contents[place] for place in guessed))
    return decoded | {place: Decoded(contents[place].decode(shared, "replace"), shared) for place in guessed}


def read_bytes(path: Location) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}; check the path and its permissions.") from None


def read_text(path: Location) -> str:
    """Read Unicode or a Windows code page."""
    return decode(read_bytes(path), path).text


def read_lines(path: Location) -> Iterator[tuple[int, str]]:
    return numbered_lines(read_text(path))


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number. U+2028 and its kin do not end a line."""
    for number, line in enumerate(re.split(r"\r\n|\n|\r", text), start=1):
        if line.strip():
            yield number, line


def read_json(path: Location, without: Collection[str] = ()) -> Any:
    return parse_json(read_text(path), path, without)


def parse_json(text: str, path: object, without: Collection[str] = ()) -> Any:
    """Keys in `without` are dropped as they are read, so their values never fill the memory."""

    def trimmed(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in pairs if key not in without}

    try:
        return json.loads(text, object_pairs_hook=trimmed if without else None)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({_json_fault(error)}); "
            "repair the file or download it again."
        ) from None
    except RecursionError:
        raise InputError(f"{path}: nested too deeply for an annotation file; check the path.") from None
    except ValueError:
        raise InputError(f"{path}: holds a number with thousands of digits; repair the file.") from None


def _json_fault(error: json.JSONDecodeError) -> str:
    """The parser says what it expected, which does not name the usual slips."""
    rest = error.doc[error.pos : error.pos + 3]
    if not error.doc.strip():
        return "the file is empty"
    if rest.startswith(("//", "/*", "#")):
        return "it allows no comments"
    if rest == "```":
        return "a Markdown code fence is left in it"
    if rest.startswith(("]", "}")) and error.doc[: error.pos].rstrip().endswith(","):
        return "a comma follows the last item"
    return error.msg


def read_yaml(path: Location) -> dict[str, Any]:
    """Read a YAML mapping."""
    text = read_text(path)
    try:
        document = yaml.safe_load(text)
    except Exception as error:  # a tag such as !!int or !!timestamp passes on its converter's errors
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        reason = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise InputError(f"{path}{place}: not valid YAML ({reason}); correct the file.") from None
    if not isinstance(document, dict):
        raise InputError(f"{path}: expected lines such as `beta1: 0.5`; correct the file.")
    # Level by level, since aliases can make a small file endless.
    level: list[Any] = [document]
    for _ in range(MAX_YAML_DEPTH):
        nested = (value for value in level if isinstance(value, dict | list))
        groups = (value.values() if isinstance(value, dict) else value for value in nested)
        level = list(islice(chain.from_iterable(groups), MAX_YAML_VALUES + 1))
        if len(level) > MAX_YAML_VALUES:
            raise InputError(f"{path}: has over {MAX_YAML_VALUES:,} values at one depth; check the path.")
        if not level:
            return document
    raise InputError(f"{path}: is nested over {MAX_YAML_DEPTH} deep; check the path.")


def check_format(path: Location, found: object, newest: int) -> None:
    """Refuse a stored file whose format version this release does not know."""
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise InputError(f"{path}: format {found!r}, but this raycap reads up to {newest}; upgrade raycap.")


@contextmanager
def writing(path: Location) -> Iterator[Path]:
    """Yield a local scratch path for a file or folder, which becomes `path` if the block succeeds."""
    try:
        with _uploading(path) if isinstance(path, Uri) else _replacing(path) as scratch:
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


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    aside = scratch.with_suffix(".old")
    try:
        yield scratch
        if scratch.is_file():
            with scratch.open("rb") as file:
                os.fsync(file.fileno())  # or a machine that loses power may keep the name without the bytes
        elif path.is_dir():
            path.rename(aside)  # a rename cannot replace a folder that has files
        scratch.replace(path)
    finally:
        remove(scratch)
        remove(aside)


@contextmanager
def _uploading(target: Uri) -> Iterator[Path]:
    """Object stores show a file only once it is whole. In a folder the JSON that describes it comes last."""
    with tempfile.TemporaryDirectory() as folder:
        yield (scratch := Path(folder, "scratch"))
        files = {target: scratch}
        if scratch.is_dir():
            inside = sorted(filter(Path.is_file, scratch.rglob("*")), key=lambda file: file.suffix == ".json")
            files = {target / file.relative_to(scratch).as_posix(): file for file in inside}
            remove(target)
        for remote, file in files.items():
            system, path = remote.on_file_system()
            staged = path if system.type_name in _OBJECT_STORES else f"{path}.{uuid.uuid4().hex[:8]}.partial"
            if staged != path:
                system.create_dir(remote.parent.on_file_system()[1])
            content = file.read_bytes()  # first, since closing the stream would publish half a file
            retried(partial(_put, system, staged, content), remote)
            if staged != path:
                system.move(staged, path)


def _put(system: Any, path: str, content: bytes) -> None:
    with system.open_output_stream(path, compression=None) as stream:
        stream.write(content)


@contextmanager
def reading(path: Location) -> Iterator[Path]:
    """The file on this machine, for libraries that need a path."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        with path.open("rb") as source, (local := Path(folder, path.name)).open("wb") as copy:
            shutil.copyfileobj(source, copy, 32 << 20)
        yield local


def copy_file(source: Location, target: Location) -> None:
    """A hard link where one can be made."""
    with reading(source) as local, writing(target) as scratch:
        try:
            os.link(local, scratch)
        except OSError:
            shutil.copyfile(local, scratch)


def copy_folder(source: Location, target: Location) -> None:
    with writing(target) as scratch:
        for name, file in files_below(source).items():
            copy_file(file, scratch / name)


def write_text(path: Location, text: str) -> None:
    with writing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Location, value: object) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def spreadsheet_cell(value: object) -> object:
    """With an apostrophe before any text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def unguarded(cell: str) -> str:
    """Without that apostrophe."""
    return cell[1:] if spreadsheet_cell(cell[1:]) == cell and cell else cell


def fingerprint(value: object, as_json: Callable[[Any], object] | None = None) -> str:
    """A short, stable name for any value that JSON can hold, or that `as_json` turns into one."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=as_json).encode()).hexdigest()[:16]


def file_fingerprint(path: Location) -> str:
    with reading(path) as local, local.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
