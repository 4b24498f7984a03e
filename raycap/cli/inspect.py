"""`raycap inspect`."""

from argparse import Namespace
from typing import TYPE_CHECKING, get_args

from raycap.cli.options import Commands, add_command

if TYPE_CHECKING:
    from raycap.data.selection import Texts

_MOST_LABELS = 40


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "inspect", inspect)
    parser.add_argument("data", help="What you would give a job's --data.")
    parser.add_argument("--labelled", help="A second data set, whose labels are held against these captions.")
    parser.add_argument("--quick", action="store_true", help="Do not open the photos.")


def inspect(arguments: Namespace) -> None:
    """Say what a job would make of a data set, without training."""
    from raycap.data.survey import unmentioned

    training = _describe(arguments.data, arguments.quick)
    if arguments.labelled:
        print()
        training += [texts._replace(captions=()) for texts in _describe(arguments.labelled, arguments.quick)]
    if new := unmentioned(training):
        shown = [f"{label} ({count:,})" for label, count in new.most_common(_MOST_LABELS)]
        shown += [f"and {len(new) - _MOST_LABELS:,} more"] * (len(new) > _MOST_LABELS)
        print(f"\nLabels that no training caption mentions, with their images: {', '.join(shown)}")
    elif any(texts.labels for texts in training):
        print("\nThe training captions mention every label.")


def _describe(data: str, quick: bool) -> list["Texts"]:
    """Print one data set's part, and return its training images."""
    from raycap.data.prepared import PreparedData
    from raycap.data.record import Split
    from raycap.data.settings import DataSettings
    from raycap.data.survey import damaged, skipped_lines, split_counts
    from raycap.evaluation.table import as_text
    from raycap.recipes.source import open_source, source_texts

    source = open_source(DataSettings(data=data, max_skipped=1), captioned=False)
    if isinstance(source, PreparedData):
        print(f"{source.folder}: prepared from {source.source_format}")
        skipped = source.read_skipped()
    else:
        print("\n".join([f"{source.source}: {source.format}", *source.notes]))
        skipped = source.unlisted + source.missing + ([] if quick else damaged(source.records))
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
