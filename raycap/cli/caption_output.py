"""Where the captions of `raycap caption` go: to the screen or the --out file, and to sidecars."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import TYPE_CHECKING, TextIO

from rich.console import Console

from raycap.cli.inference import CaptionFiles
from raycap.cli.inference_settings import CaptionInputs, CaptionSettings, ServedModelSettings
from raycap.data.attribute_columns import caption_file_column
from raycap.data.readers.output import remember
from raycap.data.record import some_names, version_of
from raycap.data.results import PAGE
from raycap.errors import InputError
from raycap.files import file_fingerprint, fingerprint
from raycap.locations import Files, Location, files_below, location, matching, stamps
from raycap.models.folder import StoredModel
from raycap.runs.caption_output import caption_output
from raycap.runs.events import Progress
from raycap.runs.sidecars import Sidecars
from raycap.runs.terminal import Terminal
from raycap.text.phrases import counted
from raycap.version import __version__

if TYPE_CHECKING:
    from raycap.evaluation.review import ReviewPage
    from raycap.models.generation import Caption, CaptionStream

_SETTINGS_THAT_CHANGE_NO_ROW = {"photos", "out", "overwrite", "workers", "device", "threads"}
_SETTINGS_THAT_NAME_FILES = ("synonyms", "features", "tags", "wording", "names", "facts", "checked")


@contextmanager
def with_sidecars(
    settings: CaptionSettings, generate: CaptionFiles, files: Files, out: Location | None, job: str
) -> Iterator[tuple[CaptionFiles, Files]]:
    """Gives a `generate` that also writes the sidecars, and the photos that must be captioned."""
    if not settings.sidecars:
        yield generate, files
        return
    roots = [path for path in map(location, settings.photos) if path.is_dir()]
    sidecars = Sidecars(settings.sidecars, files, settings.overwrite, job, roots)

    def generate_and_write(photos: Files) -> "CaptionStream":
        with closing(generate(photos)) as captions:
            for caption in captions:
                if not caption.problem:
                    sidecars.add(caption.name, caption.text, caption.names)
                yield caption

    if sidecars.kept:
        kept = some_names(sidecars.kept)
        print(f"raycap: a person's text is kept for {kept}; --overwrite replaces it.", file=sys.stderr)
    for name, error in sidecars.damaged.items():
        print(f"raycap: no sidecar for {name}: {error}", file=sys.stderr)
    done_earlier = len(files) - len(sidecars.kept) - len(sidecars.damaged) - len(sidecars.left)

    to_caption = files if out else sidecars.left  # the --out file needs a row for every photo
    with closing(sidecars):
        yield generate_and_write, to_caption

    summary = f"Wrote sidecars for {counted(sidecars.count, 'photo')}"
    if done_earlier:
        summary += f"; {done_earlier:,} had theirs"
    print(summary, file=sys.stderr)


def print_captions(settings: CaptionSettings, generate: CaptionFiles, files: Files) -> None:
    with_names = not settings.is_for_one_file
    count = 0
    output_hash = hashlib.sha256()
    with (
        beside_ray(sys.stdout, settings.workers) as stdout,
        beside_ray(sys.stderr, settings.workers) as stderr,
        closing(generate(files)) as captions,
    ):
        for caption in captions:
            warning = _warning(files[caption.name], caption)
            if warning:
                print(warning, file=stderr, flush=True)
            if caption.problem:
                continue
            line = _line(caption, with_names)
            print(line, file=stdout, flush=True)
            output_hash.update(f"{line}\n".encode(stdout.encoding or "utf-8", "backslashreplace"))
            count += 1

    remember(output_hash.hexdigest())  # stdout may be a file, which must not pass for a person's captions
    _check_most_were_captioned(settings, count, files)


def write_captions(
    settings: CaptionSettings, generate: CaptionFiles, files: Files, out: Location, job: str
) -> int:
    """Returns how many photos got a caption."""
    from raycap.evaluation.review import ReviewPage

    page = None
    if out.suffix.lower() == PAGE:
        page = ReviewPage(out, files, settings.run)

    with beside_ray(sys.stderr, settings.workers) as stderr:
        terminal = Terminal(Console(file=stderr))
        with caption_output(out, files, settings.overwrite, terminal.say, page) as output:
            remaining = output.resume(job)
            with closing(with_progress(generate, remaining, len(files), terminal)) as captions:
                for caption in captions:
                    output.add(caption.name, _row(caption, files[caption.name], out, page))

            _check_most_were_captioned(settings, len(output.rows), files)
            output.finish()
            if page:
                page.tidy()
    return len(output.rows)


def with_progress(
    generate: CaptionFiles, remaining: Files, total: int, terminal: Terminal
) -> "CaptionStream":
    """The captions of the photos that get one. The terminal shows a bar and the warnings meanwhile."""
    done = total - len(remaining)
    try:
        terminal.show(Progress("captions", done, total))
        with closing(generate(remaining)) as captions:
            for caption in captions:
                warning = _warning(remaining[caption.name], caption)
                if warning:
                    terminal.say(warning)
                if not caption.problem:
                    yield caption
                done += 1
                terminal.show(Progress("captions", done, total))
    finally:
        terminal.end_bar()


def _line(caption: "Caption", with_name: bool) -> str:
    cells = [caption.name] if with_name else []
    cells.append(caption.text)
    if caption.confidence is not None:
        cells.append(str(caption.confidence))
    return "\t".join(cells)


def _row(caption: "Caption", file: Location, out: Location, page: "ReviewPage | None") -> dict[str, object]:
    row: dict[str, object] = {"caption": caption.text}
    if caption.confidence is not None:
        row["confidence"] = caption.confidence
    row["names"] = list(caption.names)
    if caption.is_cut:
        row["cut"] = True
    if caption.accepted is not None:
        row["accepted"] = caption.accepted
    if out.suffix.lower() == ".jsonl":
        row["file_name"] = os.path.relpath(str(file), str(out.parent))
    if page:
        row["doubtful"] = list(caption.doubtful)
        row |= page.columns(caption.name)
    if page and caption.attributes:
        row["attributes"] = dict(caption.attributes)
    else:
        row |= {caption_file_column(name): value for name, value in caption.attributes.items()}
    return row


def _warning(file: Location, caption: "Caption") -> str | None:
    from raycap.models.generation import CUT_WARNING

    if caption.problem:
        return f"raycap: skipped {file}: {caption.problem}."
    if caption.is_cut:
        return f"raycap: {file}: {CUT_WARNING}."
    return None


def _check_most_were_captioned(settings: CaptionSettings, count: int, files: Files) -> None:
    if count >= len(files) / 2:
        return
    how_many = f"Only {count:,}" if count else "None"
    if settings.server:
        raise InputError(f"{how_many} of the {len(files):,} photos got a caption, for the reasons above.")
    raise InputError(f"{how_many} of the {len(files):,} photos can be read; check the files and their drive.")


def job_fingerprint(settings: CaptionSettings, inputs: CaptionInputs, out: Location | None) -> str:
    """Changes with the model's content, and with any setting or file that could change a row."""
    values = settings.model_dump(exclude={*_SETTINGS_THAT_CHANGE_NO_ROW, *ServedModelSettings.model_fields})
    for name in _SETTINGS_THAT_NAME_FILES:
        if values[name]:
            values[name] = [values[name], *_file_stamps(location(values[name]))]

    if settings.server:
        values["server"] = [settings.server, settings.server_pictures, version_of(inputs.examples)]
        values["run"] = StoredModel.of(settings.run).version if settings.run else None
        return fingerprint([__version__, values])

    folder = location(settings.model)
    if (folder / "model").is_dir():
        folder = folder / "model"
    if matching(folder, "*.safetensors"):  # otherwise it is a name on the hub
        model_files = [file for file in matching(folder, "[!.]*") if file.suffix in (".safetensors", ".json")]
        values["model"] = [file_fingerprint(file) for file in model_files if file != out]
    return fingerprint([__version__, values])


def _file_stamps(path: Location) -> list[object]:
    """Values that change when the file does, or any file in the folder."""
    files = files_below(path).values() if path.is_dir() else [path]
    return list(stamps(files).values())


def beside_ray(stream: TextIO, workers: int | None) -> AbstractContextManager[TextIO]:
    """With workers, a copy of the stream that stays on the screen while Ray's output goes to its log."""
    if not workers:
        return nullcontext(stream)
    descriptor = os.dup(1 if stream is sys.stdout else 2)
    return os.fdopen(descriptor, "w", encoding=stream.encoding, errors="backslashreplace")
