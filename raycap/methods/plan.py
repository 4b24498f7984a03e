"""What `raycap train` found, and what it will do with each kind of photo. Each recipe adds its own part.

It reads text alone, so a job that cannot work is refused before torch or Ray has loaded.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

from raycap.data.record import Record, Records, some_names
from raycap.data.split import SplitRule
from raycap.data.table import PhotoTable
from raycap.engine.request import Request
from raycap.engine.settings import Schedule
from raycap.errors import InputError
from raycap.methods.labels import LabelSet, round_robin, with_label_keys, written_labels
from raycap.methods.rounds import start_has_a_tagger, table_after_start
from raycap.methods.settings import OWN_FEATURES, TrainSettings
from raycap.methods.sizes import Sizes, for_a_smoke_test, time_estimate
from raycap.methods.sources import read_sources
from raycap.methods.start import earlier_split, with_start_defaults
from raycap.models import upgrade
from raycap.models.folder import fact_columns, read_config
from raycap.text.labels import Forms, Mentions, label_key
from raycap.text.phrases import counted

_LABELS_SHOWN = 40


class ValidationPhotos(NamedTuple):
    captioned: list[Record]
    labelled: list[Record]

    @property
    def all(self) -> list[Record]:
        return self.captioned + self.labelled


@dataclass(frozen=True)
class TrainPlan(ABC):
    """Each kind of photo is a filter on the table. A captioned photo may be labelled too."""

    most_validation: ClassVar[int]
    """Photos of each kind, unless the user says otherwise."""

    request: Request
    settings: TrainSettings
    table: PhotoTable
    labels: LabelSet
    sized: Collection[str] = field(default=(), kw_only=True)
    """The settings that follow the data or the start, since nobody gave them."""

    @classmethod
    def read_photos(cls, request: Request, settings: TrainSettings, facts: Sequence[str] = ()) -> PhotoTable:
        """All the data sets as one table, split into training and validation photos."""
        sources = read_sources(settings, facts)
        if not sources:
            raise InputError("No photo is given; give --data, --labelled or --unlabelled.")
        earlier = earlier_split(request.out, sources[0], settings.start, settings.teacher_run)
        rule = SplitRule(
            settings.max_validation or cls.most_validation, spares_few_captions=not settings.max_validation
        )
        return table_after_start(sources, rule, earlier, settings, facts)

    def with_sized_settings(self, start_defaults: dict[str, Any]) -> Self:
        """With steps, batch sizes and the like that suit the data, where the user gave none."""
        settings = self.settings
        defaults = self.sized_settings(self.sizes_to_train_on)
        if settings.preset == "smoke":
            defaults = for_a_smoke_test(defaults)
        defaults["pick"] = self.loops_by_default and not self._obstacle_to_the_loop()
        if settings.teacher_run and not self.captioned:
            defaults["search.max_words"] = read_config(settings.teacher_run).search.max_words
        defaults = with_start_defaults(defaults, start_defaults) | upgrade.kept_settings(self.request.out)

        return replace(
            self,
            settings=self.request.resolve(type(settings), defaults=defaults),
            sized=defaults.keys() - self.request.given.keys(),
        )

    # The kinds of photo

    @cached_property
    def captioned(self) -> list[Record]:
        return list(map(with_label_keys, self.table.captioned("train")))

    @cached_property
    def labelled(self) -> list[Record]:
        """The training photos with a label to teach that no caption of theirs names."""
        mentions = Mentions(self.labels.forms)
        photos = []
        for photo in map(with_label_keys, self.table.of_split("train")):
            taught = self.labels.taught.intersection(photo.labels)
            is_left_to_its_captions = photo.captions and self.settings.teacher_run
            if taught and not is_left_to_its_captions and taught - mentions(*photo.captions):
                photos.append(photo)
        return photos

    @cached_property
    def bare(self) -> list[Record]:
        """The training photos with neither a caption nor a label to teach."""
        return [
            replace(photo, labels=())
            for photo in self.table.of_split("train")
            if not photo.captions and self.labels.taught.isdisjoint(map(label_key, photo.labels))
        ]

    @property
    def pseudo_labelled(self) -> list[Record]:
        """The bare photos for which a teacher or the model itself writes captions."""
        return self.bare if self.settings.teacher_run or self.settings.pick else []

    @property
    def unlabelled(self) -> list[Record]:
        """The bare photos that are used in any way."""
        return self.pseudo_labelled

    @cached_property
    def training(self) -> list[Record]:
        by_key = {photo.key: photo for photo in self.captioned + self.labelled + self.unlabelled}
        return list(by_key.values())

    @cached_property
    def validation(self) -> ValidationPhotos:
        photos = list(map(with_label_keys, self.table.of_split("val")))
        captioned = [photo for photo in photos if photo.captions]
        labelled = round_robin((photo for photo in photos if not photo.captions), self.scored_forms)
        most = self.settings.max_validation or self.most_validation
        # The first half are the tuning photos. By their keys, both halves have some of each data set.
        return ValidationPhotos(sorted(captioned[:most], key=lambda photo: photo.key), labelled[:most])

    @property
    def scored_forms(self) -> Forms:
        """The labels that validation looks for."""
        return self.labels.forms

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes.of(
            [photo.captions for photo in self.captioned], len(self.labelled), len(self.unlabelled)
        )

    @property
    def sizes_to_train_on(self) -> Sizes:
        sizes = self.sizes._replace(unlabelled=len(self.bare))
        return sizes.after_a_teacher(self.settings.trusted_share) if self.settings.teacher_run else sizes

    # What each recipe decides

    @property
    @abstractmethod
    def loops_by_default(self) -> bool: ...

    @abstractmethod
    def sized_settings(self, sizes: Sizes) -> dict[str, Any]:
        """Defaults that suit so much data, by dotted name."""

    @abstractmethod
    def estimated_seconds(self) -> float: ...

    @abstractmethod
    def model_description(self) -> str: ...

    @abstractmethod
    def stage_lines(self) -> list[str]:
        """What the captioned and the labelled photos will teach, where there is no teacher."""

    def check_files(self) -> None:  # noqa: B027  # a recipe may have none
        """Refuses any other file of the user's that the recipe could not read later."""

    # What the user is told

    @property
    def problem(self) -> str | None:
        """Why it cannot train."""
        settings = self.settings
        for source in self.table.sources:
            if source.used_for == "labelled" and not any(photo.labels for photo in source.records):
                return f"{source.source}: no photo has a label; put them in a folder for each label."

        obstacle = self._obstacle_to_the_loop()
        if obstacle and (settings.pick or settings.draws != OWN_FEATURES):
            return f"{'--pick' if settings.pick else '--draws'} {obstacle}; leave it out."

        if settings.teacher_run:
            if fact_columns(settings.teacher_run):
                return (
                    f"{settings.learn_from}: would invent the facts in its captions; give a run without any."
                )
            if not (self.labelled or self.unlabelled):
                fix = "give --unlabelled, or no --learn-from"
                return f"{self.sources}: every photo has a caption already; {fix}."
        elif not self.has_something_to_learn:
            return f"{self.sources}: no training photo has a caption or a label; add some."
        return None

    @property
    def has_something_to_learn(self) -> bool:
        is_relabelled = bool(self.settings.start) and any(photo.relabelled for photo in self.table.photos)
        return bool(self.captioned or self.labelled) or (is_relabelled and start_has_a_tagger(self.settings))

    @property
    def sources(self) -> str:
        return ", ".join(source.source for source in self.table.sources)

    def announcement(self) -> str:
        """What the job prints first."""
        title = f"raycap train: preset {self.settings.preset}"
        return "\n".join(
            [title, *self.table.lines(), *self.lines(), *self.request.without_effect(self.settings)]
        )

    def lines(self) -> list[str]:
        start = f", going on from {self.settings.start}" if self.settings.start else ""
        lines = [f"Model:      {self.model_description()}{start}"]
        if self.settings.teacher_run:
            lines += self._teacher_lines()
        else:
            lines += self.stage_lines() + self._untaught_lines()
            if self.bare:
                lines.append(f"Unlabelled: {len(self.bare):,} photos {self.use_of_bare_photos()}")
        lines += self.prompt_lines() + self._validation_lines()
        return [*lines, f"Time:       {time_estimate(self.estimated_seconds())}"]

    def prompt_lines(self) -> list[str]:
        return []

    def use_of_bare_photos(self) -> str:
        settings, picks = self.settings, self.settings.picks
        if not settings.pick:
            return "are not used. They can teach with --learn-from or --pick"
        use = (
            f"teach with the best {picks.kept} of {picks.samples} captions that it writes for each, "
            f"in {picks.rounds} × {steps_of(picks)}"
        )
        return use if settings.draws == OWN_FEATURES else f"{use}; {settings.draws} draws them"

    def wording_lines(self, photos: Records) -> list[str]:
        """Each taught label with its wording, and how many of these photos have it."""
        counts = Counter(label for photo in photos for label in photo.labels)
        written = written_labels(self.table.photos)
        lines = [
            f"  {written.get(label, phrases[0])} ({counts[label]:,}): {self.describe_wording(label)}"
            for label, phrases in self.labels.forms.items()
        ]
        if len(lines) > _LABELS_SHOWN:
            lines = [*lines[:_LABELS_SHOWN], f"  and {len(lines) - _LABELS_SHOWN:,} more"]
        return [*lines, "  --wording FILE changes how they are worded"]

    def describe_wording(self, label: str) -> str:
        return f'"{self.labels.forms[label][0]}"'

    def _teacher_lines(self) -> list[str]:
        settings, sizes = self.settings, self.sizes
        lines = []
        if sizes.captioned:
            lines.append(f"Captioned:  {sizes.captioned:,} photos teach with their captions")
        if sizes.labelled:
            lines.append(f"Labelled:   {sizes.labelled:,} photos get captions that name their labels")
            lines += self.wording_lines(self.labelled)
        if sizes.unlabelled:
            lines.append(f"Unlabelled: {sizes.unlabelled:,} photos get captions")
        dropped = f"the {1 - settings.trusted_share:.0%} of lowest confidence are dropped"
        lines.append(f"Teacher:    {settings.learn_from} writes them, and {dropped}")
        return [*lines, f"Training:   {steps_of(settings.xe)}"]

    def _untaught_lines(self) -> list[str]:
        in_training = written_labels(self.table.of_split("train")).keys()
        familiar = in_training - self.labels.taught
        held_out = written_labels(self.table.photos).keys() - in_training
        lines = []
        if familiar:
            lines.append(f"Not taught, since the captions name them already: {some_names(familiar)}")
        if held_out:
            lines.append(f"Not taught, since the data holds all their photos out: {some_names(held_out)}")
        return lines

    def _validation_lines(self) -> list[str]:
        captioned, labelled = self.validation
        lines = [
            f"Validation: {len(captioned):,} captioned and {len(labelled):,} labelled photos are set aside"
        ]
        if not self.validation.all:
            lines = [
                "Validation: none. There are so few photos that all of them teach, so there will be no score"
            ]

        set_aside = self.table.of_split("val")
        given = {
            photo.key for source in self.table.sources for photo in source.records if photo.split == "val"
        }
        drawn = sum(photo.key not in given for photo in set_aside)
        if given and drawn:
            lines.append(f"  {drawn:,} of them come from `train`, for labels or captions that `val` lacks")

        scored = {photo.key for photo in self.validation.all}
        spare = [photo.id for photo in set_aside if photo.key not in scored]
        if spare:
            lines.append(
                f"  {len(spare):,} more are past --max-validation or cannot be scored: {some_names(spare)}"
            )
        return lines

    def _obstacle_to_the_loop(self) -> str | None:
        if self.settings.learn_from:
            return "is not for --learn-from"
        if not self.captioned:
            return "needs captions, which vote on the model's own"
        if not self.bare:
            return "needs photos with neither caption nor label, as from --unlabelled"
        return None


def steps_of(schedule: Schedule) -> str:
    return f"{counted(schedule.steps, 'step')} of {schedule.batch_size}"
