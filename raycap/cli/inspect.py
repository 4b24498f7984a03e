"""`raycap inspect`."""

import json
import sys
from argparse import Namespace
from dataclasses import replace
from typing import get_args

from raycap.cli.options import Commands, Parser, add_command, add_settings, request
from raycap.data.prepared import PreparedData
from raycap.data.record import RawData, Skipped, Split
from raycap.data.settings import AUTO, DataSettings
from raycap.data.survey import damaged, skipped_lines, split_counts
from raycap.engine.datasets import DataSet, texts_of
from raycap.errors import InputError
from raycap.evaluation.table import as_text
from raycap.recipes.archive.plan import TrainPlan, read_given
from raycap.recipes.launch import following_start
from raycap.recipes.settings import TrainSettings

_MAIN_OPTIONS = (
    "labelled",
    "unlabelled",
    "base",
    "start",
    "learn_from",
    "wording",
    "photo_column",
    "caption_column",
    "label_column",
)


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "inspect", inspect)
    parser.usage = "%(prog)s [DATA ...] [--quick] [--json] [--SETTING X ...]"
    parser.add_argument("paths", nargs="*", metavar="DATA", help="What you would give `raycap train --data`.")
    parser.add_argument("--quick", action="store_true", help="Do not open the photos.")
    parser.add_argument(
        "--json", action="store_true", help="Print a line for each photo: id, file, split, captions, labels."
    )
    parser.set_defaults(out=None)
    add_settings(parser, TrainSettings, shown=_MAIN_OPTIONS)


def add_column_options(parser: Parser, *roles: str) -> None:
    """`--photo-column` and its kin, for a command that takes no other data settings."""
    for role in roles:
        about = DataSettings.model_fields[f"{role}_column"].description
        parser.add_argument(f"--{role}-column", default=AUTO, metavar="NAME", help=about)


def column_settings(arguments: Namespace) -> DataSettings:
    given = {name: value for name, value in vars(arguments).items() if name.endswith("_column")}
    return DataSettings(**given)


def inspect(arguments: Namespace) -> None:
    """Say what was read of some photos, and what `raycap train` would do with them."""
    asked = request(arguments)
    if data := [*arguments.paths, *asked.options.get("data", ())]:
        asked = replace(asked, options=asked.options | {"data": data})
    elif not asked.given.get("data") and not asked.given.get("labelled"):
        raise InputError("give the folder to inspect; --help lists the options.")
    asked, defaults = following_start(asked, TrainSettings)
    given = read_given(asked.resolve(TrainSettings, defaults=defaults | {"max_skipped": 1}))
    for own in given:
        (_print_photos if arguments.json else _describe)(own.data, arguments.quick)
    if not arguments.json:
        plan = TrainPlan.of(asked, defaults, None if asked.given.get("preset") == "smoke" else given)
        lines = (
            [f"`raycap train` would stop: {plan.problem}"]
            if plan.problem
            else ["The plan of `raycap train`:", *plan.lines()]
        )
        print("\n".join(lines))


def _read(data: DataSet, quick: bool) -> tuple[list[str], list[Skipped]]:
    """The lines that say how it was read, and the photos that a job would skip."""
    if isinstance(data, PreparedData):
        return [f"{data.folder}: prepared from {data.source_format}"], data.read_skipped()
    skipped = data.unlisted + data.missing + ([] if quick else damaged(data.records))
    return [f"{data.source}: {data.format}", *data.notes], skipped


def _print_photos(data: DataSet, quick: bool) -> None:
    """All else goes to standard error. A photo that lies inside a shard or a table has no file."""
    notes, skipped = _read(data, quick)
    print("\n".join([*notes, *skipped_lines(skipped)]), file=sys.stderr)
    records = data.records if isinstance(data, RawData) else []
    files = {record.id: record.file for record in records if not isinstance(record.image, bytes)}
    gone = {entry.id for entry in skipped}
    for split in get_args(Split):
        for name, captions, labels in sorted(texts_of(data, split), key=lambda texts: texts.id):
            if name not in gone:
                line = {"id": name, "file": files.get(name), "split": split}
                print(json.dumps(line | {"captions": list(captions), "labels": list(labels)}))


def _describe(data: DataSet, quick: bool) -> None:
    notes, skipped = _read(data, quick)
    print("\n".join(notes))
    gone = {entry.id for entry in skipped}
    splits = {
        split: [one for one in texts_of(data, split) if one.id not in gone] for split in get_args(Split)
    }
    rows = [[split, *(f"{count:,}" for count in split_counts(own))] for split, own in splits.items() if own]
    print(as_text([["split", "images", "with captions", "captions", "with labels", "labels"], *rows]))
    for texts in [texts for texts in splits["train"] if texts.captions][:1]:
        print(f"Such as {texts.id}: {texts.captions[0]!r}")
    print("\n".join([*skipped_lines(skipped), ""]))
