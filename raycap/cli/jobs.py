"""`raycap turbo`, `raycap ps3`, `raycap pretrain` and `raycap prepare`."""

import os
from argparse import Namespace
from pathlib import Path

from raycap.cli.options import Commands, add_command, add_settings, request
from raycap.cluster.connection import has_gpus
from raycap.data.prepared import PreparedData
from raycap.errors import InputError
from raycap.models.settings import HUB
from raycap.recipes.request import Request, S
from raycap.recipes.settings import PretrainSettings, PS3Settings, TurboSettings
from raycap.recipes.source import Source, open_source
from raycap.runs.folder import RunFolder, check_unused
from raycap.runs.home import lasting_path
from raycap.runs.terminal import quiet_terminal
from raycap.text.vectors import check_vectors

_DECIDE_FEATURES = ("preset", "max_", "device", "precision", "backbone.", "judging.", "drawing.size")


def add_commands(commands: Commands) -> None:
    for name, run, kind in (
        ("turbo", turbo, TurboSettings),
        ("ps3", ps3, PS3Settings),
        ("pretrain", pretrain, PretrainSettings),
    ):
        parser = add_command(commands, name, run)
        parser.usage = "%(prog)s [--data DATA] [--out RUN] [--preset NAME] [--config FILE] [--SETTING X ...]"
        parser.add_argument(
            "--out", metavar="RUN", help="The run folder. By default a new one in RAYCAP_HOME."
        )
        add_settings(parser, kind)
    parser = add_command(commands, "prepare", prepare)
    parser.add_argument("data", help="A raw data set, or `scenes`.")
    parser.add_argument("--out", metavar="FOLDER", help="Where the shards go. By default the cache.")
    add_settings(parser, TurboSettings, only=_DECIDE_FEATURES)


def turbo(arguments: Namespace) -> None:
    """Train a captioner and an AttnGAN in a closed loop, beside a control without it."""
    run = RunFolder.choose(arguments.out, "turbo")
    settings, source = _checked("turbo", request(arguments), TurboSettings)
    from raycap.recipes.job import run_job
    from raycap.recipes.turbo import Turbo

    run_job(Turbo(settings), source, run)


def ps3(arguments: Namespace) -> None:
    """Teach a captioner new objects from labels alone, beside a control without them."""
    run = RunFolder.choose(arguments.out, "ps3")
    settings, source = _checked("ps3", request(arguments), PS3Settings)
    labelled = None
    if settings.labelled:
        labelled = open_source(
            settings.model_copy(update={"data": settings.labelled}), False, settings.class_names
        )
    from raycap.recipes.job import run_job
    from raycap.recipes.ps3 import PS3

    run_job(PS3(settings, source, labelled), source, run)


def pretrain(arguments: Namespace) -> None:
    """Train a captioner alone: cross-entropy, then self-critical training."""
    run = RunFolder.choose(arguments.out, "pretrain")
    settings, source = _checked("pretrain", request(arguments), PretrainSettings)
    from raycap.recipes.job import run_job
    from raycap.recipes.pretrain import Pretrain

    run_job(Pretrain(settings), source, run)


def prepare(arguments: Namespace) -> None:
    """Write a data set's shards and cache its features, as the turbo job does on first use."""
    out = lasting_path(arguments.out) if arguments.out else None
    if out:
        check_unused(out)
    settings, source = _checked("prepare", request(arguments, data=arguments.data), TurboSettings)
    if out and isinstance(source, PreparedData):
        raise InputError(f"{source.folder}: is prepared already; copy the folder, or leave out --out.")
    from raycap.recipes.job import prepare_job
    from raycap.recipes.turbo import Turbo

    prepare_job(Turbo(settings), source, out)


def _checked(job: str, asked: Request, kind: type[S]) -> tuple[S, Source]:
    """Settings first, then files, and only then the cluster, which may decide the preset."""
    settings = asked.resolve(kind)
    for vectors in settings.captioner.vector_sources:
        if not vectors.startswith(HUB):
            check_vectors(Path(vectors))
    source = open_source(settings)
    if settings.device != "cpu" and asked.leaves_preset_open():
        with quiet_terminal(Path(os.devnull)):
            on_gpus = has_gpus()
        settings = asked.resolve(kind, "paper") if on_gpus else settings
    print(f"raycap {job}: preset {settings.preset}, data {settings.data}", flush=True)
    return settings, source
