"""From a request to the settings and the photos of a paper's job. It needs no torch."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from raycap.cluster.connection import has_gpus
from raycap.data.readers.discovery import read_data
from raycap.data.record import DataSet
from raycap.data.settings import SCENES
from raycap.data.split import SplitRule
from raycap.data.table import PhotoTable
from raycap.engine.photos import hashed_on_the_cluster
from raycap.engine.request import Request
from raycap.errors import InputError
from raycap.lstm.plan import check_files
from raycap.lstm.settings import sized_settings as sized_lstm_settings
from raycap.methods.sizes import Sizes, clamped, for_a_smoke_test
from raycap.methods.start import earlier_split, following_start, with_start_defaults
from raycap.models import upgrade
from raycap.papers.settings import PaperSettings, PS3Settings, TurboSettings
from raycap.runs.terminal import quiet_terminal
from raycap.vlm.settings import sized_settings

S = TypeVar("S", bound=PaperSettings)

_CAPTIONED_SCENES = 100
_MOST_XE_STEPS = 1200
_MOST_DAMSM_STEPS = 800
_WITH_UNLABELLED = {"beta1": 0.85, "picks_for_captioned": False}
_BETA2_WITH_UNLABELLED = 0.1
"""At the paper's 0.5 the reward's policy gradient outweighs the written captions several times."""
_PHOTOS_FOR_THE_PAPER_PRESET = 50_000
_PAPER_ESTIMATE = (
    "An estimate, never measured: the preset's own schedule takes 1.5 to 3 days on the GPU node of "
    "cluster.yaml, or $350 to $700 at $11 an hour"
)


@dataclass(frozen=True)
class PaperPlan(Generic[S]):
    request: Request
    settings: S
    table: PhotoTable
    sized: Collection[str]
    """The settings that follow the data or the start, since nobody gave them."""

    @property
    def is_scenes(self) -> bool:
        return self.table.sources[0].format == SCENES

    def check_files(self) -> None:
        """Of the first data set, only the captioned photos need features, unless the job learns from all."""
        takes_all = isinstance(self.settings, TurboSettings) and self.settings.takes_bare
        unused = set() if takes_all else {photo.key for photo in self.table.sources[0].records}
        used = (photo for photo in self.table.photos if photo.captions or photo.key not in unused)
        check_files(self.settings, (photo for photo in used if photo.split != "test"))

    def announcement(self, job: str) -> str:
        settings, table = self.settings, self.table
        lines = [f"raycap {job}: preset {settings.preset}, data {settings.data}"]
        if settings.preset == "paper" and job == "turbo":
            lines.append(_PAPER_ESTIMATE)
        lines += table.lines()
        lines.append(
            f"Captioned photos: {len(table.captioned('train')):,} train, {len(table.captioned('val')):,} val"
        )
        return "\n".join(lines + self.request.without_effect(settings))


def read_plan(request: Request, settings_class: type[S]) -> PaperPlan[S]:
    """Settings, then files, and last the cluster, which may decide the preset."""
    request, defaults = following_start(request, settings_class)
    if request.fixed.get("captioner.tied") is False:
        raise InputError(
            f"{request.given['start']}: its embeddings are not tied, so its vocabulary cannot grow; "
            "train it with --captioner.tied true."
        )
    settings = request.resolve(settings_class, defaults=defaults)
    table = _read_photos(request, settings)

    if settings.has_base:
        defaults = with_start_defaults(_sized_for_a_base(settings, table), defaults)
    if isinstance(settings, TurboSettings):
        defaults |= _sized_for_turbo(settings, table)
        if not settings.backbone.pretrained:  # which promises that nothing is downloaded
            defaults["judges.text"] = None

    preset = "paper" if _suits_the_paper_preset(request, settings, table) else "laptop"
    if isinstance(settings, TurboSettings) and settings.paints and settings.preset == preset == "laptop":
        defaults |= _sized_pre_training(settings, table)
    has_unlabelled = "beta1" in defaults
    if has_unlabelled and "paper" not in (preset, settings.preset):
        defaults["beta2"] = _BETA2_WITH_UNLABELLED
    defaults |= upgrade.kept_settings(request.out)
    settings = request.resolve(settings_class, preset, defaults)
    return PaperPlan(request, settings, table, sized=defaults.keys() - request.given.keys())


def _read_photos(request: Request, settings: PaperSettings) -> PhotoTable:
    sources = hashed_on_the_cluster(_sources(settings), settings)
    start = settings.start if isinstance(settings, PS3Settings) else None
    table = PhotoTable.of(
        sources, SplitRule(every_label=False), earlier_split(request.out, sources[0], start)
    )
    for split in ("train", "val"):
        if not table.captioned(split):
            raise InputError(
                f"{settings.data}: the {split} split has no captioned image; add at least one. "
                "Labels alone go to `raycap ps3 --labelled`."
            )
    return table


def _sources(settings: PaperSettings) -> list[DataSet]:
    data = read_data(settings.data, settings)
    if isinstance(settings, TurboSettings) and settings.unlabelled:
        return [data, read_data(settings.unlabelled, settings, "unlabelled")]
    if not isinstance(settings, PS3Settings):
        return [data]

    labels = settings.labels
    if labels.source == "captions" or (labels.source == "auto" and labels.words):
        data = replace(data, records=[replace(photo, labels=()) for photo in data.records])
    if settings.labelled:
        return [data, read_data(settings.labelled, settings, "labelled", settings.class_names)]
    return [data]


def _sized_for_a_base(settings: PaperSettings, table: PhotoTable) -> dict[str, Any]:
    labelled = sum(bool(photo.labels) for photo in table.of_split("train"))
    sizes = Sizes.of([photo.captions for photo in table.captioned("train")], labelled)
    values = sized_settings(sizes)
    values["scst.batch_size"] = values["xe.batch_size"]
    values["scst.steps"] = clamped(sizes.captioned / values["xe.batch_size"], 20, 4000)
    values["scst.learning_rate"] = 5e-5
    return for_a_smoke_test(values) if settings.preset == "smoke" else values


def _sized_for_turbo(settings: TurboSettings, table: PhotoTable) -> dict[str, Any]:
    """The scenes hide most of their captions, since with all of them nothing is left to learn."""
    if not settings.takes_bare:
        return {}
    captioned = len(table.captioned("train"))
    if settings.data == SCENES and not settings.unlabelled and captioned > 1:
        return {"captioned": min(_CAPTIONED_SCENES, captioned // 2), **_WITH_UNLABELLED}
    has_unlabelled = settings.captioned or captioned < len(table.of_split("train"))
    return dict(_WITH_UNLABELLED) if has_unlabelled else {}


def _sized_pre_training(settings: TurboSettings, table: PhotoTable) -> dict[str, Any]:
    """With more steps than these, the captioner and DAMSM would only learn few captions by heart."""
    sizes = Sizes.of([photo.captions for photo in table.captioned("train")[: settings.captioned]])
    of_the_captioner = sized_lstm_settings(sizes)
    return {
        "captions_per_image": of_the_captioner["captions_per_image"],
        "xe.steps": min(of_the_captioner["xe.steps"], _MOST_XE_STEPS),
        "damsm.steps": clamped(sizes.captions / 2, 200, _MOST_DAMSM_STEPS),
    }


def _suits_the_paper_preset(request: Request, settings: PaperSettings, table: PhotoTable) -> bool:
    """The papers' own networks, on data of COCO's size, on GPUs."""
    if "preset" in request.given or os.environ.get("RAYCAP_PRESET") or settings.device == "cpu":
        return False
    if settings.has_base or (isinstance(settings, TurboSettings) and not settings.paints):
        return False
    if len(table.captioned("train")) < _PHOTOS_FOR_THE_PAPER_PRESET:
        return False
    with quiet_terminal(Path(os.devnull)):
        return has_gpus()
