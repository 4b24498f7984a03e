"""`raycap turbo`, `raycap ps3`, `raycap pretrain` and `raycap prepare`."""

from argparse import Namespace

from raycap.cli.options import Commands, add_command, add_settings, request
from raycap.data.prepared import UNFINISHED, PreparedData, is_prepared_from
from raycap.data.record import RawData
from raycap.errors import InputError
from raycap.recipes.launch import JOBS, checked, launch, recipe_for
from raycap.recipes.settings import TurboSettings
from raycap.runs.folder import check_unused
from raycap.runs.home import lasting_path

_DECIDE_FEATURES = ("preset", "max_", "device", "precision", "backbone.", "judging.", "drawing.size")


def add_commands(commands: Commands) -> None:
    for name, run in (("turbo", turbo), ("ps3", ps3), ("pretrain", pretrain)):
        parser = add_command(commands, name, run)
        parser.usage = "%(prog)s [--data DATA] [--out RUN] [--preset NAME] [--config FILE] [--SETTING X ...]"
        parser.add_argument(
            "--out",
            metavar="RUN",
            help="The run folder. By default a stopped run with these settings, or a new one.",
        )
        add_settings(parser, JOBS[name])
    parser = add_command(commands, "prepare", prepare)
    parser.add_argument("data", help="A raw data set, or `scenes`.")
    parser.add_argument("--out", metavar="FOLDER", help="Where the shards go. By default the cache.")
    add_settings(parser, TurboSettings, only=_DECIDE_FEATURES)


def turbo(arguments: Namespace) -> None:
    """Train a captioner and an AttnGAN in a closed loop, beside a control without it."""
    _train("turbo", arguments)


def ps3(arguments: Namespace) -> None:
    """Teach a captioner new objects from labels alone, beside a control without them."""
    _train("ps3", arguments)


def pretrain(arguments: Namespace) -> None:
    """Train a captioner alone: cross-entropy, then self-critical training."""
    _train("pretrain", arguments)


def prepare(arguments: Namespace) -> None:
    """Write a data set's shards and cache its features, as the turbo job does on first use."""
    out = lasting_path(arguments.out) if arguments.out else None
    settings, source = checked(request(arguments, data=arguments.data), TurboSettings)
    if out and isinstance(source, PreparedData):
        raise InputError(f"{source.folder}: is prepared already; copy the folder, or leave out --out.")
    if (
        out
        and isinstance(source, RawData)
        and not ((out / UNFINISHED).exists() or is_prepared_from(out, source))
    ):
        check_unused(out)
    print(f"raycap prepare: preset {settings.preset}, data {settings.data}", flush=True)
    from raycap.recipes.job import prepare_job

    prepare_job(recipe_for(settings, source), source, out)


def _train(job: str, arguments: Namespace) -> None:
    launch(job, request(arguments))
