"""`raycap train`, and `raycap inspect`, which shows its plan."""

import json
import sys
from argparse import Namespace
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

from raycap.cli.jobs import add_job_command
from raycap.cli.options import (
    COLUMN_OPTIONS,
    Commands,
    Parser,
    add_command,
    add_config_option,
    add_setting_options,
    request,
)
from raycap.data.record import Records, Skipped, SplitName, damaged, skipped_lines
from raycap.data.table import PhotoTable
from raycap.engine.request import Request, setting_fields
from raycap.errors import InputError, Say
from raycap.evaluation.table import as_text
from raycap.train import asks_for_a_base, make_plan, settings_class
from raycap.vlm.plan import VlmPlan

_ABOUT_THE_PHOTOS = ("labelled", "unlabelled", "names", "base", "start", "wording")
_ABOUT_A_TEACHER = ("learn_from", "server", "budget")
_ABOUT_THE_RUN = ("data", "prompt", "no_control", "preset", "workers", "threads", "device", "seed")
_FINER_POINTS = ("picks", "rule", "completion", "actors", "actor_gpus", "pretraining_seed")
"""Settings and groups that a run on a base takes, but that would bury the others in its --help-all."""


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "inspect", inspect)
    parser.usage = "%(prog)s [DATA ...] [--quick] [--json] [--SETTING X ...]"
    parser.add_argument("paths", nargs="*", metavar="DATA", help="What you would give `raycap train --data`.")
    parser.add_argument("--quick", action="store_true", help="Do not decode the photos.")
    parser.add_argument("--json", action="store_true", help="Print a line of JSON for each photo.")
    parser.set_defaults(out=None)
    add_train_settings(parser, main=(*_ABOUT_THE_PHOTOS, *_ABOUT_A_TEACHER, *COLUMN_OPTIONS))

    add_train_settings(add_job_command(commands, "train"))


def add_train_settings(
    parser: Parser, main: Collection[str] = (*_ABOUT_THE_PHOTOS, *_ABOUT_A_TEACHER, *_ABOUT_THE_RUN)
) -> None:
    """--help lists the `main` ones, and --help-all the others of the recipe that --base chooses."""
    add_config_option(parser)
    parser.add_argument("--help-all", action="help", help="Show the other settings too.")
    parser.add_late_options = partial(_add_recipe_options, parser, main)


def _add_recipe_options(parser: Parser, main: Collection[str], arguments: Sequence[str]) -> None:
    base_parser = Parser(add_help=False)
    base_parser.add_argument("--base")
    base = base_parser.parse_known_args(arguments)[0].base
    has_base = asks_for_a_base(Request({"base": base} if base else {}))

    names = dict(setting_fields(settings_class(has_base))).keys()
    listed = list(main)
    if "--help-all" in arguments:
        hidden = _FINER_POINTS if has_base else ()
        listed += [name for name in names if name.partition(".")[0] not in hidden]
    sized = settings_class(has_base).sized_by_the_data()
    add_setting_options(parser, settings_class(has_base), names, listed, sized)

    # --start or --config may choose the other recipe. Otherwise the job will say that its options do nothing.
    _, unknown_arguments = parser.parse_known_args(arguments)
    if unknown_arguments:
        other_class = settings_class(not has_base)
        other_names = dict(setting_fields(other_class)).keys() - names
        add_setting_options(parser, other_class, other_names, listed=())


def inspect(arguments: Namespace) -> None:
    """Say what was read of some photos, and what `raycap train` would do with them."""
    asked = request(arguments)
    paths = [*arguments.paths, *asked.options.get("data", ())]
    if not (paths or asked.given.get("data") or asked.given.get("labelled")):
        raise InputError("give the folder to inspect; --help lists the options.")
    options = {"max_skipped": 1} | asked.options
    if paths:
        options["data"] = paths
    plan = make_plan(replace(asked, options=options), looks_for_gpus=not arguments.json)

    say = partial(print, file=sys.stderr if arguments.json else sys.stdout)
    unreadable = {} if arguments.quick else {entry.id: entry for entry in damaged(plan.table.photos)}
    _describe_sources(plan.table, unreadable, say, with_counts=not arguments.json)
    if arguments.json:
        _print_json([photo for photo in plan.table.photos if photo.id not in unreadable])
        say("\n".join(plan.table.notes))
    elif plan.problem:
        say("\n".join([*plan.table.notes, "", f"`raycap train` would stop: {plan.problem}"]))
    else:
        say("\n".join([*plan.table.notes, "", "The plan of `raycap train`:", *plan.lines()]))

    is_brief = (arguments.json or arguments.quick) and "base" not in plan.request.given
    if isinstance(plan, VlmPlan) and not (plan.problem or is_brief):
        from raycap.vlm import preflight

        settings = preflight.with_checked_base(plan.settings)
        settings = preflight.sized_by_tokens(settings, plan.captioned, plan.adjustable_settings, say)
        say(preflight.memory_line(settings, plan.captioned))


def _describe_sources(table: PhotoTable, unreadable: dict[str, Skipped], say: Say, with_counts: bool) -> None:
    by_key = {photo.key: photo for photo in table.photos}
    for source in table.sources:
        photos = [by_key[key] for key in dict.fromkeys(record.key for record in source.records)]
        say("\n".join([f"{source.source}: {source.format}", *source.notes]))
        if with_counts:
            _print_counts([photo for photo in photos if photo.id not in unreadable])
        damaged_here = [unreadable[photo.id] for photo in photos if photo.id in unreadable]
        for line in skipped_lines(source.unlisted + source.missing + damaged_here):
            say(line)


def _print_counts(photos: Records) -> None:
    rows = [["split", "images", "with captions", "captions", "with labels", "labels"]]
    for split in get_args(SplitName):
        of_split = [photo for photo in photos if photo.split == split]
        captions = [photo.captions for photo in of_split if photo.captions]
        labels = [photo.labels for photo in of_split if photo.labels]
        counts = len(of_split), len(captions), sum(map(len, captions)), len(labels), len(set().union(*labels))
        if of_split:
            rows.append([split, *(f"{count:,}" for count in counts)])
    print(as_text(rows))

    example = next((photo for photo in photos if photo.captions and photo.split == "train"), None)
    if example:
        print(f"Such as {example.id}: {example.captions[0]!r}")


def _print_json(photos: Records) -> None:
    for photo in sorted(photos, key=lambda photo: (get_args(SplitName).index(photo.split), photo.id)):
        row = {
            "id": photo.id,
            "key": photo.key,
            "file": photo.path and str(photo.path),  # a photo that lies inside a shard or a table has none
            "split": photo.split,
            "captions": photo.captions,
            "labels": photo.labels,
        }
        print(json.dumps(row))
