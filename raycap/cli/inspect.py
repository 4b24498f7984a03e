"""`raycap inspect`."""

import io
import json
import sys
from argparse import Namespace
from typing import TYPE_CHECKING, get_args

from raycap.cli.options import Commands, Parser, add_command
from raycap.data.settings import AUTO, DataSettings

if TYPE_CHECKING:
    from raycap.data.record import Skipped
    from raycap.data.selection import Texts
    from raycap.recipes.source import Source

_MOST_LABELS = 40


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "inspect", inspect)
    parser.add_argument("data", help="What you would give a job's --data.")
    parser.add_argument("--labelled", help="A second data set, whose labels are held against these captions.")
    parser.add_argument("--quick", action="store_true", help="Do not open the photos.")
    parser.add_argument(
        "--json", action="store_true", help="Print a line for each photo: id, file, split, captions, labels."
    )
    add_column_options(parser, "photo", "caption", "label")


def add_column_options(parser: Parser, *roles: str) -> None:
    """`--photo-column` and its kin, for a command that takes no other data settings."""
    for role in roles:
        about = DataSettings.model_fields[f"{role}_column"].description
        parser.add_argument(f"--{role}-column", default=AUTO, metavar="NAME", help=about)


def column_settings(arguments: Namespace) -> DataSettings:
    given = {name: value for name, value in vars(arguments).items() if name.endswith("_column")}
    return DataSettings(**given)


def inspect(arguments: Namespace) -> None:
    """Say what a job would make of a data set, without training."""
    from raycap.data.survey import unmentioned

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the C locale's own handler fails on any accent
    if arguments.json:
        for data in filter(None, (arguments.data, arguments.labelled)):
            _print_photos(data, arguments)
        return
    training = _describe(arguments.data, arguments)
    if arguments.labelled:
        print()
        training += [texts._replace(captions=()) for texts in _describe(arguments.labelled, arguments)]
    if new := unmentioned(training):
        shown = [f"{label} ({count:,})" for label, count in new.most_common(_MOST_LABELS)]
        shown += [f"and {len(new) - _MOST_LABELS:,} more"] * (len(new) > _MOST_LABELS)
        print(f"\nLabels that no training caption mentions, with their images: {', '.join(shown)}")
    elif any(texts.labels for texts in training):
        print("\nThe training captions mention every label.")


def _open(data: str, arguments: Namespace) -> tuple["Source", list[str], list["Skipped"]]:
    """The data set, the lines that say how it was read, and the photos that a job would skip."""
    from raycap.data.prepared import PreparedData
    from raycap.data.survey import damaged
    from raycap.recipes.source import open_source

    settings = column_settings(arguments).model_copy(update={"data": data, "max_skipped": 1})
    source = open_source(settings, captioned=False)
    if isinstance(source, PreparedData):
        return source, [f"{source.folder}: prepared from {source.source_format}"], source.read_skipped()
    skipped = source.unlisted + source.missing + ([] if arguments.quick else damaged(source.records))
    return source, [f"{source.source}: {source.format}", *source.notes], skipped


def _print_photos(data: str, arguments: Namespace) -> None:
    """All else goes to standard error. A photo that lies inside a shard or a table has no file."""
    from raycap.data.record import RawData, Split
    from raycap.data.survey import skipped_lines
    from raycap.recipes.source import source_texts

    source, notes, skipped = _open(data, arguments)
    print("\n".join([*notes, *skipped_lines(skipped)]), file=sys.stderr)
    records = source.records if isinstance(source, RawData) else []
    files = {record.id: record.file for record in records if not isinstance(record.image, bytes)}
    gone = {entry.id for entry in skipped}
    for split in get_args(Split):
        for name, captions, labels in sorted(source_texts(source, split), key=lambda texts: texts.id):
            if name not in gone:
                line = {"id": name, "file": files.get(name), "split": split}
                print(json.dumps(line | {"captions": list(captions), "labels": list(labels)}))


def _describe(data: str, arguments: Namespace) -> list["Texts"]:
    """Print one data set's part, and return its training images."""
    from raycap.data.record import Split
    from raycap.data.survey import skipped_lines, split_counts
    from raycap.evaluation.table import as_text
    from raycap.recipes.source import source_texts

    source, notes, skipped = _open(data, arguments)
    print("\n".join(notes))
    gone = {entry.id for entry in skipped}
    splits = {
        split: [one for one in source_texts(source, split) if one.id not in gone] for split in get_args(Split)
    }
    rows = [[split, *(f"{count:,}" for count in split_counts(own))] for split, own in splits.items() if own]
    print(as_text([["split", "images", "with captions", "captions", "with labels", "labels"], *rows]))
    for texts in [texts for texts in splits["train"] if texts.captions][:1]:
        print(f"Such as {texts.id}: {texts.captions[0]!r}")
    for line in skipped_lines(skipped):
        print(line)
    return splits["train"]
