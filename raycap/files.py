"""The one way to read a user's text files, and to write files that appear whole or not at all."""

import codecs
import hashlib
import json
import re
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from raycap.errors import InputError


def local_path(text: str | Path) -> Path:
    """Turn what a user typed into an absolute path."""
    if re.match(r"[a-zA-Z][a-zA-Z0-9+]+://", str(text)):
        raise InputError(f"{text}: URIs are not supported; give a local or mounted path.")
    return Path(text).expanduser().resolve()


def read_text(path: Path) -> str:
    """Read UTF-8, or UTF-16 with a byte-order mark."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; check the path and its permissions.") from None
    try:
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8.") from None


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number. U+2028 and its kin do not end a line."""
    for number, line in enumerate(re.split(r"\r\n|\n|\r", read_text(path)), start=1):
        if line.strip():
            yield number, line


def read_json(path: Path, without: Collection[str] = ()) -> Any:
    """Keys in `without` are dropped as they are read, so their values never fill the memory."""

    def trimmed(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in pairs if key not in without}

    try:
        return json.loads(read_text(path), object_pairs_hook=trimmed if without else None)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}); "
            "repair the file or download it again."
        ) from None
    except RecursionError:
        raise InputError(f"{path}: nested too deeply for an annotation file; check the path.") from None


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML mapping."""
    try:
        document = yaml.safe_load(read_text(path))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        reason = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise InputError(f"{path}{place}: not valid YAML ({reason}); correct the file.") from None
    if not isinstance(document, dict):
        raise InputError(f"{path}: expected lines such as `beta1: 0.5`; correct the file.")
    return document


def check_format(path: Path, found: object, newest: int) -> None:
    """Refuse a stored file whose format version this release does not know."""
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise InputError(f"{path}: format {found!r}, but this raycap reads up to {newest}; upgrade raycap.")


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    aside = scratch.with_suffix(".old")
    try:
        yield scratch
        if scratch.is_dir() and path.is_dir():
            path.rename(aside)  # a rename cannot replace a folder that has files
        scratch.replace(path)
    finally:
        for leftover in (scratch, aside):
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with writing(path) as scratch:
        scratch.write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")


def fingerprint(value: object) -> str:
    """A short, stable name for any value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
