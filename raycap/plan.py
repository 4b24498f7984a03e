"""The plan of `raycap train`: what it found, and what it will do with each kind of photo."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import get_args

from raycap.engine.launch import earlier_sides, following_start, with_start
from raycap.engine.request import Request
from raycap.engine.settings import Schedule
from raycap.errors import InputError
from raycap.locations import location
from raycap.methods.schedules import Sizes, estimate, sized_settings
from raycap.methods.settings import TrainSettings
from raycap.models.folder import read_description
from raycap.models.hub import english_words
from raycap.models.settings import is_image_text_model
from raycap.photos.readers.discovery import read_data
from raycap.photos.record import Record, Use, some_names
from raycap.photos.settings import SCENES
from raycap.photos.split import MOST_VALIDATION, SplitRule
from raycap.photos.table import PhotoTable
from raycap.text.forms import WordForms
from raycap.text.labels import Forms, Mentions, label_key, seldom_named
from raycap.text.tokenizer import tokenize
from raycap.text.wording import label_forms, read_wording

_MOST_VALIDATION_OF_A_BASE = 256
_SMOKE_PHOTOS = 24
_SCENES_FOR_A_BASE = 60
_LABELS_SHOWN = 40


@dataclass(frozen=True)
class TrainPlan:
    """A kind of photo is a filter on the table. A captioned one may be labelled too."""

    asked: Request
    settings: TrainSettings
    table: PhotoTable
    forms: Forms
    """The labels to teach, by `label_key`."""
    new: tuple[str, ...]
    """Those of them that the captions seldom name."""
    sized: Collection[str] = ()

    @classmethod
    def of(cls, asked: Request) -> "TrainPlan":
        asked, defaults = following_start(asked, TrainSettings)
        settings = asked.resolve(TrainSettings, defaults=defaults)
        smoke = settings.preset == "smoke"
        if smoke or (settings.base and settings.data == (SCENES,)):
            defaults["max_images"] = _SMOKE_PHOTOS if smoke else _SCENES_FOR_A_BASE
        settings = asked.resolve(TrainSettings, defaults=defaults)

        given = [(path, use) for use in get_args(Use) for path in getattr(settings, use)]
        if not (sources := [read_data(path, settings, use) for path, use in given]):
            raise InputError("No photo is given; give --data, --labelled or --unlabelled.")
        earlier = earlier_sides(settings, asked, sources[0])
        table = PhotoTable.of(sources, SplitRule(_most_validation(settings)), earlier)
        plan = cls(asked, settings, table, *_labels_to_teach(settings, table))

        sizes = plan.sizes.captioned_by_a_model(settings.trusted_share) if settings.learn_from else plan.sizes
        sized = sized_settings(sizes, bool(settings.base), smoke) | {"pick": not _bars_picks(settings, sizes)}
        if settings.learn_from and not plan.captioned:
            sized["search.max_words"] = read_description(settings.learn_from)[0].search.max_words
        sized = with_start(sized, defaults)
        settings = asked.resolve(TrainSettings, defaults=sized)
        return replace(plan, settings=settings, sized=sized.keys() - asked.given.keys())

    @cached_property
    def captioned(self) -> list[Record]:
        return list(map(_keyed_labels, self.table.captioned("train")))

    @cached_property
    def labelled(self) -> list[Record]:
        """The training photos with a label to teach that no caption of theirs names."""
        mentions, photos = Mentions(self.forms), map(_keyed_labels, self.table.of_split("train"))
        shown = (one for one in photos if self.forms.keys() & one.labels)
        shown = (one for one in shown if not (one.captions and self.settings.learn_from))
        return [one for one in shown if (self.forms.keys() & one.labels) - mentions(*one.captions)]

    @cached_property
    def bare(self) -> list[Record]:
        """The training photos with neither a caption nor a label to teach."""
        photos = (one for one in self.table.of_split("train") if not one.captions)
        others = (one for one in photos if self.forms.keys().isdisjoint(map(label_key, one.labels)))
        return [replace(one, labels=()) for one in others]

    @property
    def unlabelled(self) -> list[Record]:
        settings = self.settings
        return self.bare if settings.learn_from or settings.matcher or not settings.base else []

    @cached_property
    def training(self) -> list[Record]:
        return list({one.key: one for one in (*self.captioned, *self.labelled, *self.unlabelled)}.values())

    @cached_property
    def validation(self) -> tuple[list[Record], list[Record]]:
        """The captioned and the labelled photos to score. Labels take turns, so that a limit drops none."""
        photos, most = list(map(_keyed_labels, self.table.of_split("val"))), _most_validation(self.settings)
        turns, ranked = Counter[str](), []
        for photo in photos:
            if not photo.captions and (taught := self.forms.keys() & photo.labels):
                ranked.append((min(turns[label] for label in taught), photo))
                turns.update(taught)
        ranked.sort(key=lambda pair: pair[0])
        return [one for one in photos if one.captions][:most], [photo for _, photo in ranked[:most]]

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes.of([one.captions for one in self.captioned], len(self.labelled), len(self.unlabelled))

    @property
    def problem(self) -> str | None:
        """Why it cannot train."""
        settings, sizes, sources = self.settings, self.sizes, self.table.sources
        for data in sources:
            if data.used_for == "labelled" and not any(one.labels for one in data.records):
                return f"{data.source}: no photo has a label; put them in a folder for each label."
        if settings.pick and (reason := _bars_picks(settings, sizes)):
            return f"--pick {reason}; leave it out."
        where = ", ".join(data.source for data in sources)
        if settings.learn_from:
            if not sizes.labelled + sizes.unlabelled:
                return f"{where}: every photo has a caption already; give --unlabelled, or no --learn-from."
            return None
        if not sizes.captioned and not sizes.labelled:
            return f"{where}: no training photo has a caption or a label; add some."
        if not sizes.captioned and not settings.base:
            return f"{where}: the small captioner needs captions; add some, or leave out --base none."
        if settings.matcher and not sizes.unlabelled:
            return f"{where}: --draws is for photos with neither caption nor label; give --unlabelled."
        if settings.matcher and not sizes.captioned:
            return f"{where}: --draws needs captions to keep the language sound; add some, or leave it out."
        return None

    def lines(self) -> list[str]:
        settings, aside = self.settings, self.table.of_split("val")
        captioned, labelled = map(len, self.validation)
        small = f"the small captioner on {settings.backbone.name}"
        model = f"{settings.base} with LoRA" if settings.base else small
        lines = [f"Model:      {model}" + (f", going on from {settings.start}" if settings.start else "")]
        lines += self._teacher_lines() if settings.learn_from else self._stage_lines()
        lines.append(f"Validation: {captioned:,} captioned and {labelled:,} labelled photos are set aside")
        named = {one.key for data in self.table.sources for one in data.records if one.split == "val"}
        if named and (more := sum(one.key not in named for one in aside)):
            lines.append(f"  {more:,} of them come from `train`, for labels or captions that `val` lacks")
        scored = {one.key for group in self.validation for one in group}
        if spare := [one.id for one in aside if one.key not in scored]:
            lines.append(
                f"  {len(spare):,} more are past --max-validation or cannot be scored: {some_names(spare)}"
            )
        return [*lines, f"Time:       {estimate(settings, self.sizes, captioned + labelled)}"]

    def _teacher_lines(self) -> list[str]:
        settings, sizes = self.settings, self.sizes
        lines = [f"Captioned:  {sizes.captioned:,} photos teach with their captions"] * bool(sizes.captioned)
        if sizes.labelled:
            lines.append(f"Labelled:   {sizes.labelled:,} photos get captions that name their labels")
            lines += self._wording_lines()
        if sizes.unlabelled:
            lines.append(f"Unlabelled: {sizes.unlabelled:,} photos get captions")
        dropped = f"the {1 - settings.trusted_share:.0%} of lowest confidence are dropped"
        lines.append(f"Teacher:    {settings.learn_from} writes them, and {dropped}")
        return [*lines, f"Training:   {_steps(settings.xe)}"]

    def _stage_lines(self) -> list[str]:
        settings, sizes, picks, lines = self.settings, self.sizes, self.settings.picks, []
        if sizes.captioned:
            rewards = "" if settings.base else f", then {settings.loop.steps:,} self-critical ones"
            steps = _steps(settings.xe) + rewards
            lines.append(f"Captioned:  {sizes.captioned:,} photos teach the style, in {steps}")
        if self.forms:
            kind = "new" if self.new else "familiar"
            names = f"{len(self.forms):,} {kind} name{'s' * (len(self.forms) > 1)}"
            lines.append(f"Labelled:   {sizes.labelled:,} photos teach {names}, in {_steps(settings.ps3)}")
            lines += self._wording_lines()
        trained = _written_labels(self.table.of_split("train")).keys()
        every = _written_labels(self.table.photos).keys()
        if familiar := trained - self.forms.keys():
            lines.append(f"Not taught, since the captions name them already: {some_names(familiar)}")
        if held_out := every - trained:
            lines.append(f"Not taught, since the data holds all their photos out: {some_names(held_out)}")
        if not self.unlabelled:
            use = "are not used; they can later teach a small captioner (--base none --learn-from this run)"
        elif settings.matcher:
            use = f"reward captions by which {settings.matcher} finds them, in {_steps(settings.loop)}"
        elif settings.pick:
            use = f"teach with the best {picks.kept} of {picks.samples} captions that it writes for each"
            use += f", in {picks.rounds} × {_steps(picks)}"
        else:
            use = "join the self-critical steps"
        return lines + [f"Unlabelled: {len(self.bare):,} photos {use}"] * bool(self.bare)

    def _wording_lines(self) -> list[str]:
        counts = Counter(label for one in self.labelled for label in one.labels)
        written = _written_labels(self.table.photos)
        lines = [f'  {written[label]} ({counts[label]:,}): "{own[0]}"' for label, own in self.forms.items()]
        more = [f"  and {len(lines) - _LABELS_SHOWN:,} more"] * (len(lines) > _LABELS_SHOWN)
        return [*lines[:_LABELS_SHOWN], *more, "  --wording FILE changes how they are worded"]


def _labels_to_teach(settings: TrainSettings, table: PhotoTable) -> tuple[Forms, tuple[str, ...]]:
    """A label is taught if it is new, and one of its photos has no caption that names it."""
    training, written = table.of_split("train"), _written_labels(table.photos)
    earlier = [read_description(run)[0] for run in (settings.learn_from, settings.start) if run]
    taught = {label: own for config in earlier for label, own in config.names.items()}
    wording = read_wording(location(settings.wording), {*written, *taught}) if settings.wording else None
    synonyms = WordForms.read(location(settings.synonyms)) if settings.synonyms else None
    captions = [photo.captions for photo in training if photo.captions]
    words = {word for group in captions for text in group for word in tokenize(text)} if written else ()
    forms = label_forms(written.values(), english_words, words, wording, synonyms, taught)

    mentions = Mentions(forms)
    alone = _written_labels(one for one in training if not one.captions).keys() & forms
    labelled = map(_keyed_labels, (one for one in training if one.labels))
    unsaid = {label for one in labelled for label in set(one.labels) - mentions(*one.captions)}
    wanted = {one: forms[one] for one in sorted(alone if settings.learn_from else unsaid & forms.keys())}
    new = seldom_named(wanted, captions, settings.labels.rare_below)
    if settings.learn_from or alone.isdisjoint(new):  # familiar labels beat none at all
        return {label: own for label, own in wanted.items() if label in alone or label in new}, new
    return {label: wanted[label] for label in new}, new


def _written_labels(photos: Iterable[Record]) -> dict[str, str]:
    """By `label_key`, as the user wrote them."""
    return {label_key(name): name for name in sorted({name for photo in photos for name in photo.labels})}


def _keyed_labels(photo: Record) -> Record:
    return replace(photo, labels=tuple(sorted(set(map(label_key, photo.labels))))) if photo.labels else photo


def _most_validation(settings: TrainSettings) -> int:
    return settings.max_validation or (_MOST_VALIDATION_OF_A_BASE if settings.base else MOST_VALIDATION)


def _steps(schedule: Schedule) -> str:
    return f"{schedule.steps:,} steps of {schedule.batch_size}"


def _bars_picks(settings: TrainSettings, sizes: Sizes) -> str | None:
    backbone, folder = settings.backbone, Path(settings.backbone.name)
    if settings.base or settings.learn_from or settings.matcher:
        return "is for --base none, without --learn-from or --draws"
    if not sizes.unlabelled:
        return "needs unlabelled photos"
    if sizes.labelled:
        return "would drop the names that labels teach, since no written caption has them"
    if not is_image_text_model(backbone.name) or backbone.features or backbone.grid > 1:
        return "needs the pooled features of a SigLIP or CLIP backbone"
    if folder.is_dir() and not (folder / "tokenizer.json").is_file():
        return f"needs a tokenizer.json in {folder}"
    return None
