"""The file of `raycap caption --out`. It never replaces a person's work, and a stopped command resumes.

Two hidden files lie beside it. The receipt holds the hash of what raycap wrote and the folders of the photos,
and stays. The journal has a line for each finished photo, and is deleted once the file is whole.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from raycap.data.readers.output import read_receipt, receipt_of, remember
from raycap.data.results import Row, encoded, written_rows
from raycap.errors import InputError, RaycapError, Say
from raycap.files import write_json, writing
from raycap.locations import Files, Location, stamps
from raycap.runs.journal import Journal, blamed_on, open_journal
from raycap.text.phrases import counted_subject

FORMAT = 1
SECONDS_BETWEEN_WRITES = 30.0
Encode = Callable[[Sequence[Row], bool], bytes]
"""Makes the file's content from its rows, and from whether the command has finished."""
# What a receipt says of a file: that it has the captions of all photos, or of those done so far.
_WHOLE = "whole"
_PART = "part"


class CaptionOutput:
    """Collects captions and writes them to one file.

    Call `resume` to get the photos that are left, `add` for each of them, and `finish` at the end.
    """

    def __init__(
        self, path: Location, files: Mapping[str, Location], journal: Journal, say: Say, encode: Encode
    ) -> None:
        self.path = path
        self.files = files
        self.say = say
        self.encode = encode
        self.rows: dict[str, Row] = {}
        """The rows of this command, including those that `resume` found in the journal."""
        self.earlier: dict[str, Row] = {}
        """The rows that the file had already. Each stays unless its photo gets a new one."""
        self.finished = False

        self._journal = journal
        self._job = ""
        self._stamps = stamps(files.values())
        self._folders = {str(file).removesuffix(name) for name, file in files.items()}

        self._receipt_path = receipt_of(path)
        receipt = read_receipt(self._receipt_path)
        self._extent_by_hash = receipt.written
        self._receipt_folders = receipt.folders
        self._file_hash = _hash_of(path)
        """The hash of the file as this command last saw it, or None if it had no content."""
        # A whole earlier file is worth more than a part of the new one.
        self._may_write_parts = self._file_hash is None or self._extent_by_hash.get(self._file_hash) == _PART
        self._last_write = time.monotonic()

    def check(self, overwrite: bool) -> None:
        """Refuse a file that must not be replaced or cannot be written, and load its rows if they stay."""
        if self._file_hash in self._extent_by_hash:
            self._keep_earlier_rows(overwrite)
        elif self._file_hash and not overwrite:
            raise InputError(
                f"{self.path}: is there already, and is not as raycap wrote it; give another --out, "
                "or --overwrite to replace it."
            )
        self._write_receipt(self._extent_by_hash)  # fails now where the file could not be written later
        if not self._extent_by_hash:
            self._receipt_path.unlink(missing_ok=True)

    def _keep_earlier_rows(self, overwrite: bool) -> None:
        earlier_rows = written_rows(self.path)
        earlier_folders = set(self._receipt_folders)
        shared_rows = {name: row for name, row in earlier_rows.items() if name in self.files}
        if earlier_folders:
            are_the_same_photos = self._folders <= earlier_folders
        else:  # the receipt lists no folders, so the names must decide
            are_the_same_photos = len(shared_rows) == len(earlier_rows)

        if overwrite:
            self.earlier = shared_rows if are_the_same_photos else {}
        elif shared_rows and not are_the_same_photos:
            raise InputError(
                f"{self.path}: has captions of another folder's photos, which share names such as "
                f"{min(shared_rows)} with these; give another --out, or --overwrite to replace it."
            )
        else:
            self.earlier = earlier_rows
            self._folders |= earlier_folders

    def resume(self, job: str) -> Files:
        """Load the captions of a stopped command from the journal, and return the photos that are left.

        `job` identifies the model and the options. Captions of another job, or of a photo that has changed,
        are ignored.
        """
        self._job = job
        for entry in self._journal.entries():
            with suppress(ValueError, TypeError):  # it is damaged, or of a filling
                line_job, name, stamp, columns = entry
                if line_job == job and name in self.files and stamp == self._stamp(name):
                    self.rows[name] = {"image_id": name, **columns}
        if self.rows:
            self.say(f"Going on after {len(self.rows):,} of {len(self.files):,} photos")
        elif not self._journal.is_empty:
            self.say("Starting again, since the stopped command had another model, other options or photos")
        return {name: file for name, file in self.files.items() if name not in self.rows}

    def add(self, name: str, columns: Row) -> None:
        """Record a photo's row. `columns` has `caption`, and may have others."""
        self._journal.add([self._job, name, self._stamp(name), columns])
        self.rows[name] = {"image_id": name, **columns}
        if time.monotonic() - self._last_write >= SECONDS_BETWEEN_WRITES:
            self.write_part()

    def write_part(self) -> None:
        """Flush the journal to disk, and write the rows so far unless that would replace a whole file."""
        self._journal.flush()
        if self.rows and self._may_write_parts:
            with suppress(RaycapError, OSError):  # the journal has it all, and `finish` tries again
                self._write(_PART)
        self._last_write = time.monotonic()

    def finish(self) -> None:
        self._write(_WHOLE)
        self.finished = True
        kept = len(self.earlier.keys() - self.rows.keys())
        if kept:
            captions_are = counted_subject(kept, "earlier caption", "is", "are")
            self.say(f"{captions_are} kept, of photos that were skipped or not given")

    def _write(self, extent: str) -> None:
        if _hash_of(self.path) not in (self._file_hash, None):
            raise InputError(
                f"{self.path}: was changed while raycap ran, so it is kept, as are the new captions; "
                "move it away or give --overwrite, and run the command again."
            )
        content = self.encode(self._rows_in_order(), extent == _WHOLE)
        new_hash = _hash(content)
        # The receipt lists both hashes first, so that after a kill it accounts for either file.
        self._write_receipt(self._extent_by_hash | {new_hash: extent})
        remember(new_hash)
        with writing(self.path) as scratch:
            scratch.write_bytes(content)
        self._file_hash = new_hash
        self._extent_by_hash = {new_hash: extent}
        self._receipt_folders = sorted(self._folders)
        self._write_receipt(self._extent_by_hash)

    def _rows_in_order(self) -> list[Row]:
        """Return the earlier rows of other photos, and then the newest row of each photo of this command."""
        row_by_name = self.earlier | self.rows
        other_names = [name for name in self.earlier if name not in self.files]
        return [row_by_name[name] for name in [*other_names, *self.files] if name in row_by_name]

    def _write_receipt(self, extent_by_hash: dict[str, str]) -> None:
        receipt = {"format": FORMAT, "written": extent_by_hash, "folders": self._receipt_folders}
        write_json(self._receipt_path, receipt)

    def _stamp(self, name: str) -> list[object]:
        """Return values that change when the photo's file does."""
        file = self.files[name]
        return [str(file), *self._stamps.get(file, ())]


@contextmanager
def caption_output(
    path: Location, files: Mapping[str, Location], overwrite: bool, say: Say, encode: Encode | None = None
) -> Iterator[CaptionOutput]:
    """Open the output file for the captions of `files`.

    Whatever would fail after the last photo, or would destroy something then, is refused at once.
    """

    def encode_by_suffix(rows: Sequence[Row], is_whole: bool) -> bytes:
        return encoded(rows, path.suffix.lower())

    _check_names(path, files)
    with open_journal(path) as journal:
        output = None
        try:
            with blamed_on(path):
                output = CaptionOutput(path, files, journal, say, encode or encode_by_suffix)
                output.check(overwrite)
            yield output
        finally:
            is_finished = output is not None and output.finished
            if output and output.rows and not is_finished:
                output.write_part()
                say(f"{len(output.rows):,} of {len(files):,} captions are kept; the same command goes on")
            elif is_finished:
                journal.clear()


def _check_names(path: Location, files: Mapping[str, Location]) -> None:
    """Refuse a photo whose name the output format cannot hold."""
    if path.suffix.lower() == ".json":  # its escapes hold any name
        return
    for name, file in files.items():
        try:
            name.encode()
        except UnicodeEncodeError:
            shown = os.fsencode(str(file)).decode(errors="backslashreplace")
            raise InputError(
                f"{shown}: its name is not UTF-8, which {path.name} needs; rename it, or write a .json file."
            ) from None


def _hash_of(path: Location) -> str | None:
    """Return the hash of the file, or None if it is missing or empty, so that nothing could be lost."""
    content = path.read_bytes() if path.is_file() else b""
    return _hash(content) if content else None


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
