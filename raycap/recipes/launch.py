"""From a job's name and a request to a job with its data, checked as far as can be without Ray."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raycap.cluster.connection import has_gpus
from raycap.data.bottom_up import BottomUp
from raycap.data.discovery import read_photos
from raycap.engine.datasets import DataSet, data_notes, open_data, texts_of
from raycap.errors import InputError
from raycap.locations import location
from raycap.models.settings import HUB
from raycap.recipes.archive.plan import TrainPlan
from raycap.recipes.archive.schedules import Sizes, sized_settings
from raycap.recipes.request import Request, S
from raycap.recipes.settings import JobSettings, PretrainSettings, PS3Settings, TrainSettings, TurboSettings
from raycap.runs.folder import RunFolder, flatten
from raycap.runs.terminal import quiet_terminal
from raycap.text.vectors import check_vectors

if TYPE_CHECKING:
    from raycap.engine.job import Job, ModelScores

JOBS: dict[str, type[JobSettings]] = {
    "train": TrainSettings,
    "turbo": TurboSettings,
    "ps3": PS3Settings,
    "pretrain": PretrainSettings,
}
_PHOTOS_FOR_PAPER_PRESET = 50_000
_PAPER_ESTIMATE = (
    "An estimate, never measured: the preset's own schedule takes 1.5 to 3 days on the GPU node of "
    "cluster.yaml, or $350 to $700 at $11 an hour"
)


def launch(name: str, asked: Request) -> tuple[RunFolder, "ModelScores"]:
    """Run or resume a job. Returns its folder and its scores."""
    RunFolder.choose(asked.out, name)  # refuses a folder that would not last
    say = partial(print, flush=True)
    job = plan_job(name, asked, say)
    from raycap.engine.driver import run_job

    run = RunFolder.choose(asked.out, name, job.settings.model_dump(mode="json"))
    if getattr(job.settings, "pick", False) and "pick" not in asked.given and run.began_without("pick"):
        say(f"{run.path} began without --pick, and goes on that way:")
        job = plan_job(name, replace(asked, options=asked.options | {"pick": False}), say)
    return run, run_job(job, run)


def plan_job(name: str, asked: Request, say: Callable[[str], None] = lambda line: None) -> "Job":
    """Torch is imported once all files have been read, and weights are downloaded last."""
    asked, defaults = following_start(asked, JOBS[name])
    if name == "train":
        plan = TrainPlan.of(asked, defaults)
        if plan.problem:
            raise InputError(plan.problem)
        settings: Any = plan.settings
        data_sets = [part.data for part in plan.used.parts]
        lines = [f"raycap train: preset {settings.preset}", *plan.read_lines(), *plan.lines()]
    else:
        settings, data = checked(asked, JOBS[name])
        data_sets = [data, *_second_data_set(settings)]
        lines = [f"raycap {name}: preset {settings.preset}, data {settings.data}"]
        if settings.preset == "paper" and name == "turbo":
            lines.append(_PAPER_ESTIMATE)
        lines += [note for own in data_sets for note in data_notes(own)]
    _check_files(settings, data_sets, name)
    say("\n".join([*lines, *asked.without_effect(settings)]))
    settings = with_networks(settings, asked)

    from raycap.recipes import pretrain, ps3, train, turbo

    makers: dict[str, Callable[..., Job]] = {
        "turbo": turbo.turbo_job,
        "ps3": ps3.ps3_job,
        "pretrain": pretrain.pretrain_job,
    }
    job = (
        train.train_job(replace(plan, settings=settings))
        if name == "train"
        else makers[name](settings, *data_sets)
    )
    for line in job.lines:
        say(line)
    return replace(job, inputs=_paths(settings))


def checked(asked: Request, kind: type[S]) -> tuple[S, DataSet]:
    """For the papers' jobs. Settings, then files, and last the cluster, which may decide the preset."""
    asked, defaults = following_start(asked, kind)
    settings = asked.resolve(kind, defaults=defaults)
    data = open_data(settings)
    captions = [texts.captions for texts in texts_of(data, "train") if texts.captions]
    if settings.pretrained:
        labelled = [
            texts
            for own in (data, *_second_data_set(settings))
            for texts in texts_of(own, "train")
            if texts.labels
        ]
        sized = sized_settings(
            Sizes.of(captions, len(labelled)), on_base=True, smoke=settings.preset == "smoke"
        )
        return asked.resolve(kind, defaults=sized | defaults), data
    is_large = len(captions) >= _PHOTOS_FOR_PAPER_PRESET and getattr(settings, "draws", "pixels") == "pixels"
    if is_large and settings.device != "cpu" and asked.leaves_preset_open():
        with quiet_terminal(Path(os.devnull)):
            on_gpus = has_gpus()
        settings = asked.resolve(kind, "paper", defaults) if on_gpus else settings
    return settings, data


def with_networks(settings: S, asked: Request) -> S:
    """With the revisions of its hub models. Fails now, and not in a worker, if a network cannot be had."""
    from raycap.models.backbone import check_network
    from raycap.models.base import checked_base, fetch_base
    from raycap.models.embeddings import fetch_embeddings
    from raycap.models.encoders import checked_backbone, fixed_side
    from raycap.models.image_text import check_text_side, checked_matcher

    if isinstance(settings, TrainSettings) and settings.matcher:
        checked_matcher(settings.matcher)
    if settings.pretrained:
        fetch_base(base := checked_base(settings.pretrained))
        return settings.model_copy(update={"revision": base.revision})
    if not settings.backbone.features:
        backbone = settings.backbone
        if "backbone.size" not in asked.given and (side := fixed_side(backbone.name)):
            backbone = backbone.model_copy(update={"size": side})
        settings = settings.model_copy(update={"backbone": checked_backbone(backbone)})
    if isinstance(settings, TrainSettings) and settings.pick:
        check_text_side(settings.backbone, "give --pick false")
    for source in settings.captioner.vector_sources:
        if source.startswith(HUB):
            fetch_embeddings(source.removeprefix(HUB))
    if isinstance(settings, TurboSettings) and settings.draws == "pixels":
        for name in (settings.judging.classifier or settings.backbone.name, settings.judging.judge):
            check_network(name, settings.backbone.pretrained, classifies=True)
    return settings


def _second_data_set(settings: JobSettings) -> list[DataSet]:
    if isinstance(settings, PS3Settings) and settings.labelled:
        return [
            open_data(settings.model_copy(update={"data": settings.labelled}), False, settings.class_names)
        ]
    if isinstance(settings, TurboSettings) and settings.unlabelled:
        return [read_photos(location(settings.unlabelled), settings.max_images)]
    return []


def _check_files(settings: JobSettings, data_sets: list[DataSet], job: str) -> None:
    for vectors in settings.captioner.vector_sources:
        if not vectors.startswith(HUB):
            check_vectors(Path(vectors))
    if settings.backbone.features:
        photos = (
            (number, texts)
            for number, own in enumerate(data_sets)
            for split in ("train", "val")
            for texts in texts_of(own, split)
        )
        needed = (texts.id for number, texts in photos if texts.captions or number or job == "train")
        BottomUp.open(Path(settings.backbone.features)).check(needed)


def following_start(asked: Request, kind: type[JobSettings]) -> tuple[Request, dict[str, Any]]:
    """`--start` brings its networks' settings, which beat the user's, and defaults for the rest."""
    if not (start := getattr(asked.resolve(kind), "start", None)):
        return asked, {}
    from raycap.models.trained import model_folder, read_description

    config, given = read_description(model_folder(location(start)))[0], asked.given
    own = config.base.name if config.base else None
    if "base" in given and getattr(asked.resolve(kind), "base", None) != own:
        raise InputError(f"{start}: its base is {own or 'none'}; leave out --base.")
    if base := config.base:
        fixed = {"base": base.name, "revision": base.revision, "lora": base.lora.model_dump()}
        return replace(asked, fixed=flatten(fixed)), {"prompt": base.prompt}
    if kind is PS3Settings and not config.captioner.tied:
        raise InputError(
            f"{start}: its embeddings are not tied, so its vocabulary cannot grow; "
            "train it with --captioner.tied true."
        )
    fixed = flatten(
        {"base": None, "backbone": config.backbone.model_dump(), "captioner": config.captioner.model_dump()}
    )
    if given.get("captioner.vectors"):  # files may have moved since
        del fixed["captioner.vectors"]
    if given.get("backbone.features") and config.backbone.features:
        del fixed["backbone.features"]
    return replace(asked, fixed=fixed), {}


def _paths(settings: JobSettings) -> list[str]:
    named = [
        settings.backbone.features,
        *(
            getattr(settings, name, None)
            for name in ("data", "labelled", "unlabelled", "start", "learn_from")
        ),
    ]
    if settings.pretrained and Path(settings.pretrained.name).is_absolute():
        named.append(settings.pretrained.name)
    return [path for own in named if own for path in ([own] if isinstance(own, str) else own)]
