"""HTTP downloads that resume, and are checked before they count."""

import base64
import hashlib
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import TypeVar

import requests

from raycap.errors import InputError

T = TypeVar("T")
R = TypeVar("R")
_TRIES = 6
_THREADS = 32
_TIMEOUT_SECONDS = 60
_AS_STORED = {"Accept-Encoding": "identity"}


class NotFoundError(InputError):
    """The server has no such file."""


class _BrokenError(Exception):
    """Another try may do better."""


def download(
    url: str, target: Path, md5: str | None = None, show: Callable[[int, int], None] | None = None
) -> Path:
    """`target` appears only once it is whole. Without `md5`, any checksum from the server is used."""
    part = target.with_name(f"{target.name}.part")

    def attempt() -> None:
        have = part.stat().st_size if part.exists() else 0
        # One byte again, since servers refuse an empty range.
        with _get(url, {"Range": f"bytes={have - 1}-"} if have > 1 else {}) as response:
            start = have - 1 if response.status_code == 206 else 0
            total = start + int(response.headers.get("Content-Length", 0))
            with part.open("r+b" if start else "wb") as file:
                file.seek(start)
                for block in response.iter_content(1 << 16):
                    file.write(block)
                    if show:
                        show(file.tell(), total)
                file.truncate()
        with part.open("rb") as file:
            found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
        if (expected := md5 or _stated_md5(response.headers)) not in (None, found):
            part.unlink()
            if start:
                raise _BrokenError("what was there of it was damaged")
            raise InputError(f"{url}: its MD5 is {found}, not {expected}; try again, or another --source.")

    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        _with_retries(url, attempt, lambda: part.stat().st_size if part.exists() else 0)
        part.replace(target)
    return target


def fetch_bytes(url: str) -> bytes:
    def attempt() -> bytes:
        with _get(url, {}) as response:
            found = hashlib.md5(response.content, usedforsecurity=False).hexdigest()
            if _stated_md5(response.headers) not in (None, found):
                raise _BrokenError("its checksum is wrong")
            return response.content

    return _with_retries(url, attempt)


def in_threads(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """A thousand at a time, so that Ctrl-C or an error does not wait for all the rest."""
    remaining = iter(items)
    with ThreadPoolExecutor(_THREADS) as threads:
        while batch := list(islice(remaining, 1000)):
            yield from threads.map(work, batch)


def _get(url: str, headers: dict[str, str]) -> requests.Response:
    response = requests.get(url, headers=_AS_STORED | headers, stream=True, timeout=_TIMEOUT_SECONDS)
    if response.status_code == 416 and headers:  # what is on disk is longer than the file
        response.close()
        return _get(url, {})
    if not response.ok:
        response.close()
        if response.status_code in (403, 404):  # S3 answers 403 for a file that is not there
            raise NotFoundError(f"{url}: the server answers {response.status_code}; check --source.")
        raise _BrokenError(f"status {response.status_code}")
    return response


def _with_retries(url: str, attempt: Callable[[], R], progress: Callable[[], int] = int) -> R:
    """A try that got further does not count."""
    failures, furthest = 0, progress()
    while True:
        try:
            return attempt()
        except (requests.RequestException, _BrokenError) as error:
            failures, furthest = 0 if progress() > furthest else failures + 1, max(furthest, progress())
            if failures == _TRIES or isinstance(error, ValueError):
                reason = error if isinstance(error, _BrokenError) else type(error).__name__
                raise InputError(
                    f"{url}: cannot be fetched ({reason}); run the command again to resume."
                ) from None
            time.sleep(0.1 * 3**failures if failures else 0)


def _stated_md5(headers: Mapping[str, str]) -> str | None:
    """Google's stores state it; S3's ETag is one unless the file was uploaded in parts."""
    if stated := re.search(r"md5=([\w+/]{22}==)", headers.get("x-goog-hash", "")):
        return base64.b64decode(stated[1]).hex()
    tag = re.fullmatch(r'"([0-9a-f]{32})"', headers.get("ETag", ""))
    return tag[1] if tag and "x-amz-request-id" in headers else None
