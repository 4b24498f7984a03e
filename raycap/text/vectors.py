"""Pre-trained word vectors from GloVe or word2vec text files."""

import gzip
import zlib
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from raycap.errors import InputError
from raycap.files import encoding_of


def read_vectors(path: Path, words: Container[str]) -> dict[str, NDArray[np.float32]]:
    """The vectors of those `words` that the file has. It is streamed, since such files reach 5 GB."""
    vectors: dict[str, NDArray[np.float32]] = {}
    for number, word, values in _rows(path):
        if word in words and word not in vectors:
            vectors[word] = _parse(path, number, values)
    if not vectors:
        raise InputError(f"{path}: has no vector for any word of the captions; check its language and case.")
    return vectors


def check_vectors(path: Path) -> None:
    """Refuse a file whose first row is no word vector."""
    for number, _, values in _rows(path):
        _parse(path, number, values)
        return
    raise InputError(f"{path}: is empty; give a GloVe or word2vec text file.")


def _parse(path: Path, number: int, values: list[str]) -> NDArray[np.float32]:
    try:
        vector = np.array(values, dtype=np.float32)
        if np.isfinite(vector).all():
            return vector
    except ValueError:
        pass
    raise _not_vectors(path, number)


def _not_vectors(path: Path, number: int) -> InputError:
    return InputError(
        f"{path}, line {number}: expected a word and then numbers; give a GloVe or word2vec text file."
    )


@contextmanager
def _opened(path: Path) -> Iterator[IO[str]]:
    with path.open("rb") as file:
        opener = gzip.open if file.read(2) == b"\x1f\x8b" else open
    with opener(path, "rb") as head:
        encoding = encoding_of(head.read(16 << 20))
    with opener(path, "rt", encoding=encoding, errors="replace") as text:
        yield text


def _rows(path: Path) -> Iterator[tuple[int, str, list[str]]]:
    width = 0
    try:
        with _opened(path) as file:
            for number, line in enumerate(file, start=1):
                fields = line.rstrip().replace("\t", " ").split(" ")
                is_count_line = number == 1 and len(fields) == 2 and all(map(str.isdigit, fields))
                if is_count_line or fields == [""]:
                    continue
                width = width or len(fields) - 1
                if not width:
                    raise _not_vectors(path, number)
                if len(fields) <= width:
                    raise InputError(
                        f"{path}, line {number}: expected a word and {width} numbers with spaces "
                        "between them; repair the line or download the file again."
                    )
                # Counted from the right, because a few GloVe tokens hold spaces.
                yield number, " ".join(fields[:-width]), fields[-width:]
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: {reason}; check the path, or download the file again.") from None
