"""`raycap train`, the papers' jobs, and `raycap prepare`."""

from argparse import Namespace

from raycap.cli import evaluate
from raycap.cli.options import Commands, add_command, add_settings, request
from raycap.data.prepared import UNFINISHED, PreparedData, is_prepared_from
from raycap.data.record import RawData
from raycap.engine.datasets import data_notes, open_data
from raycap.errors import InputError
from raycap.recipes.archive.schedules import Sizes, sized_settings
from raycap.recipes.launch import JOBS, checked, launch, with_networks
from raycap.recipes.request import Request
from raycap.recipes.settings import TrainSettings, TurboSettings
from raycap.runs.folder import check_unused
from raycap.runs.home import lasting_path

_DECIDE_FEATURES = (
    "preset",
    "max_",
    "device",
    "threads",
    "precision",
    "backbone.",
    "judging.",
    "drawing.size",
    "photo_column",
    "caption_column",
    "label_column",
)
_MAIN_OPTIONS = (
    "data",
    "labelled",
    "unlabelled",
    "base",
    "prompt",
    "start",
    "learn_from",
    "wording",
    "no_control",
    "preset",
    "workers",
    "threads",
    "device",
    "seed",
)


def add_commands(commands: Commands) -> None:
    for name, run in (("train", train), ("turbo", turbo), ("ps3", ps3), ("pretrain", pretrain)):
        parser = add_command(commands, name, run)
        parser.usage = "%(prog)s [--data DATA] [--out RUN] [--preset NAME] [--config FILE] [--SETTING X ...]"
        parser.add_argument(
            "--out",
            metavar="RUN",
            help="The run folder. By default a stopped run with these settings, or a new one.",
        )
        if name == "train":
            sized = {
                setting for on_base in (True, False) for setting in sized_settings(Sizes(1), on_base, False)
            }
            add_settings(parser, TrainSettings, shown=_MAIN_OPTIONS, sized=sized | {"pick"})
        else:
            add_settings(parser, JOBS[name])
    evaluate.add_commands(commands)
    parser = add_command(commands, "prepare", prepare)
    parser.add_argument("data", help="A raw data set, or `scenes`.")
    parser.add_argument("--out", metavar="FOLDER", help="Where the shards go. By default the cache.")
    parser.add_argument(
        "--job",
        choices=list(JOBS),
        help="Whose features to cache. By default turbo's, or ps3's if turbo cannot use them.",
    )
    parser.add_argument("--base", help="The job's --base.")
    add_settings(parser, TurboSettings, only=_DECIDE_FEATURES)


def train(arguments: Namespace) -> None:
    """Train a captioner on your photos: those with captions, those with labels and those with neither."""
    _train("train", arguments)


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
    """Write a data set's shards and cache its features, as a job does on first use."""
    out = lasting_path(arguments.out) if arguments.out else None
    asked = request(arguments, data=arguments.data, **({"base": arguments.base} if arguments.base else {}))
    job = arguments.job or ("turbo" if _suits_turbo(asked) else "ps3")
    if job == "turbo":
        settings, source = checked(asked, JOBS[job])
    else:  # they can use photos that have labels alone
        settings = asked.resolve(JOBS[job])
        settings = settings.model_copy(update={"data": settings.data[0]}) if job == "train" else settings
        source = open_data(settings, captioned=False)
    if out and isinstance(source, PreparedData):
        raise InputError(f"{source.folder}: is prepared already; copy the folder, or leave out --out.")
    if (
        out
        and isinstance(source, RawData)
        and not ((out / UNFINISHED).exists() or is_prepared_from(out, source))
    ):
        check_unused(out)
    print(
        "\n".join(
            [
                f"raycap prepare: for {job}, preset {settings.preset}, data {settings.data}",
                *data_notes(source),
            ]
        ),
        flush=True,
    )
    settings = with_networks(settings, asked)
    from raycap.engine.driver import prepare_data
    from raycap.recipes.turbo import small_view

    prepare_data(settings, source, small_view(settings) if isinstance(settings, TurboSettings) else None, out)


def _suits_turbo(asked: Request) -> bool:
    """Its loop needs a classifier that sees whole pictures."""
    given = asked.given
    if any(name.startswith(("judging.", "drawing.")) for name in given):
        return True
    has_regions = str(given.get("backbone.grid", 1)) != "1" or given.get("backbone.features")
    return not (has_regions or "base" in given or "/" in str(given.get("backbone.name", "")))


def _train(job: str, arguments: Namespace) -> None:
    launch(job, request(arguments))
