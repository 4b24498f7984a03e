"""The first step of `raycap train --base none`: read the photos, split them, and decide what each teaches."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from raycap.data.bottom_up import BottomUp
from raycap.data.record import Record
from raycap.data.split import MOST_VALIDATION
from raycap.engine.request import Request
from raycap.lstm.settings import HUB, LstmJobSettings, LstmSettings, sized_settings
from raycap.lstm.vectors import check_vectors
from raycap.methods.labels import LabelSet, label_forms, labels_to_teach, written_labels
from raycap.methods.plan import TrainPlan, steps_of
from raycap.methods.sizes import SECONDS_FOR_AN_EMBEDDING, Sizes, loop_seconds
from raycap.methods.start import following_start
from raycap.text.phrases import counted, counted_subject

# Seconds for one photo with the default networks.
_XE_SECONDS = 0.0012
_PS3_SECONDS = 0.003
_SCST_SECONDS = 0.008
_TEACHER_SECONDS = 1.0


@dataclass(frozen=True)
class LstmPlan(TrainPlan):
    most_validation: ClassVar[int] = MOST_VALIDATION

    settings: LstmSettings

    @classmethod
    def of(cls, request: Request) -> "LstmPlan":
        request, start_defaults = following_start(request, LstmSettings)
        settings = request.resolve(LstmSettings, defaults=start_defaults)
        table = cls.read_photos(request, settings)

        captioned = table.captioned("train")
        written = written_labels(table.photos).values()
        earlier_runs = [settings.learn_from, settings.start]
        forms = label_forms(settings, written, captioned, lower_case=True, earlier_runs=earlier_runs)
        taught = labels_to_teach(settings, table.of_split("train"), forms)
        labels = LabelSet.of_taught(forms, taught, captioned, settings.labels.rare_below)
        return cls(request, settings, table, labels).with_sized_settings(start_defaults)

    @property
    def loops_by_default(self) -> bool:
        return True

    def sized_settings(self, sizes: Sizes) -> dict[str, Any]:
        return sized_settings(sizes)

    def estimated_seconds(self) -> float:
        settings, sizes = self.settings, self.sizes
        photos = sizes.photos + len(self.validation.all)
        controls = 0 if settings.no_control else 1
        xe_seconds = _XE_SECONDS * settings.xe.steps * settings.xe.batch_size
        scst_seconds = _SCST_SECONDS * settings.scst.steps * settings.scst.batch_size

        seconds = SECONDS_FOR_AN_EMBEDDING * photos
        if settings.learn_from:
            teaching = _TEACHER_SECONDS * (sizes.labelled + sizes.unlabelled)
            return seconds + teaching + xe_seconds * (1 + 0.5 * controls)

        seconds += xe_seconds + scst_seconds
        if sizes.labelled:
            seconds += _PS3_SECONDS * settings.ps3.steps * settings.ps3.batch_size * (1 + 0.5 * controls)
            seconds += controls * scst_seconds
        if settings.pick:
            seconds += loop_seconds(settings.picks, sizes, photos, proposal=0.0003, update=0.001)
        return seconds

    @property
    def problem(self) -> str | None:
        problem = super().problem
        if not (problem or self.captioned or self.settings.learn_from):
            return f"{self.sources}: the small captioner needs captions; add some, or leave out --base none."
        return problem

    def check_files(self) -> None:
        check_files(self.settings, self.training + self.validation.all)

    def model_description(self) -> str:
        return f"the small captioner on {self.settings.backbone.name}"

    def stage_lines(self) -> list[str]:
        settings, labels = self.settings, self.labels
        steps = f"{steps_of(settings.xe)}, then {settings.scst.steps:,} self-critical ones"
        photos_teach = counted_subject(len(self.captioned), "photo", "teaches", "teach")
        lines = [f"Captioned:  {photos_teach} the style, in {steps}"]
        if labels.taught:
            names = counted(len(labels.taught), "new name" if labels.rare else "familiar name")
            photos_teach = counted_subject(len(self.labelled), "photo", "teaches", "teach")
            lines.append(f"Labelled:   {photos_teach} {names}, in {steps_of(settings.ps3)}")
            lines += self.wording_lines(self.labelled)
        return lines


def check_files(settings: LstmJobSettings, photos: Iterable[Record]) -> None:
    """Refuses word vectors that cannot be read, and bottom-up features that lack one of the photos."""
    for source in settings.captioner.vector_sources:
        if not source.startswith(HUB):
            check_vectors(Path(source))
    if settings.backbone.features:
        BottomUp.open(Path(settings.backbone.features)).check(photo.id for photo in photos)
