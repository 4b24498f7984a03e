"""From a job's name and a request to a recipe with its data, checked as far as can be without Ray."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raycap.cluster.connection import has_gpus
from raycap.data.discovery import read_photos
from raycap.locations import location
from raycap.models.settings import HUB
from raycap.recipes.request import Request, S
from raycap.recipes.settings import JobSettings, PretrainSettings, PS3Settings, TurboSettings
from raycap.recipes.source import Source, open_source
from raycap.runs.folder import RunFolder
from raycap.runs.terminal import quiet_terminal
from raycap.text.vectors import check_vectors

if TYPE_CHECKING:
    from raycap.recipes.stage import Recipe

JOBS: dict[str, type[JobSettings]] = {
    "turbo": TurboSettings,
    "ps3": PS3Settings,
    "pretrain": PretrainSettings,
}


def launch(job: str, asked: Request) -> tuple[RunFolder, dict[str, dict[str, float]]]:
    """Run or resume a job. Returns its folder and its scores."""
    RunFolder.choose(asked.out, job)  # refuses a folder that would not last
    settings, source = checked(asked, JOBS[job])
    print(f"raycap {job}: preset {settings.preset}, data {settings.data}", flush=True)
    recipe = recipe_for(settings, source)
    from raycap.recipes.job import run_job

    run = RunFolder.choose(asked.out, job, recipe.settings.model_dump(mode="json"))
    return run, run_job(recipe, source, run)


def checked(asked: Request, kind: type[S]) -> tuple[S, Source]:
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
    return settings, source


def recipe_for(settings: JobSettings, source: Source) -> "Recipe[Any]":
    """This imports torch, once all files have been read."""
    if isinstance(settings, PS3Settings):
        other = settings.model_copy(update={"data": settings.labelled})
        labelled = open_source(other, False, settings.class_names) if settings.labelled else None
        from raycap.recipes.ps3 import PS3

        return PS3(settings, source, labelled)
    if isinstance(settings, TurboSettings) and (settings.captioned or settings.unlabelled):
        photos = (
            read_photos(location(settings.unlabelled), settings.max_images) if settings.unlabelled else None
        )
        from raycap.recipes.semi import SemiSupervised
        from raycap.recipes.taught import Taught

        return (Taught if settings.draws == "features" else SemiSupervised)(settings, source, photos)
    if isinstance(settings, TurboSettings):
        from raycap.recipes.turbo import Turbo

        return Turbo(settings)
    from raycap.recipes.pretrain import Pretrain

    assert isinstance(settings, PretrainSettings)
    return Pretrain(settings)
