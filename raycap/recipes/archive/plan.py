"""The plan of `raycap train`: what it found, and what it will do with each kind of photo."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from raycap.data.discovery import read_photos
from raycap.data.prepared import is_prepared
from raycap.data.settings import SCENES
from raycap.engine.datasets import data_notes, open_data, texts_of
from raycap.locations import location
from raycap.models.dictionary import english_words
from raycap.models.settings import is_image_text_model
from raycap.recipes.archive.schedules import Sizes, estimate, sized_settings
from raycap.recipes.archive.sorting import Archive, Given
from raycap.recipes.labels import listed, seldom_named
from raycap.recipes.request import Request
from raycap.recipes.settings import TrainSettings
from raycap.runs.split import RunSplit, read_split
from raycap.text.forms import WordForms
from raycap.text.labels import label_phrase
from raycap.text.tokenizer import tokenize
from raycap.text.wording import label_forms, read_wording

_MOST_VALIDATION = {True: 256, False: 5000}  # by whether there is a base
_SMOKE_PHOTOS = 24
_SCENES_FOR_A_BASE = 60
_LABELS_SHOWN = 40


@dataclass(frozen=True)
class TrainPlan:
    settings: TrainSettings
    found: Archive
    used: Archive
    forms: dict[str, tuple[str, ...]]
    """The labels to teach, with the phrases that name each."""
    new: tuple[str, ...]
    """Those of them that the captions seldom name."""
    earlier: RunSplit | None

    @classmethod
    def of(
        cls, asked: Request, defaults: dict[str, Any] | None = None, given: list[Given] | None = None
    ) -> "TrainPlan":
        """`given` are the data sets, if they have been read."""
        defaults = defaults or {}
        settings = asked.resolve(TrainSettings, defaults=defaults)
        if smoke := settings.preset == "smoke":
            defaults = defaults | {"max_images": _SMOKE_PHOTOS}
        elif settings.base and settings.data == (SCENES,):
            defaults = defaults | {"max_images": _SCENES_FOR_A_BASE}
        settings = asked.resolve(TrainSettings, defaults=defaults)
        earlier = _earlier_split(settings)
        found = Archive.of(given or read_given(settings), earlier)
        captions = [texts.captions for texts in found.photos("captioned")]
        forms = _label_forms(
            settings, found, {word for group in captions for text in group for word in tokenize(text)}
        )
        new = seldom_named(forms, captions, settings.labels.rare_below)
        if not settings.learn_from:
            forms = {label: forms[label] for label in new or forms}  # familiar labels beat none at all
        most = settings.max_validation or _MOST_VALIDATION[bool(settings.base)]
        uses_unlabelled = bool(settings.learn_from or settings.matcher) or not settings.base
        used = found.teaching(forms, unlabelled=uses_unlabelled, most_validation=most)
        sizes = Sizes.of(captions, used.count("labelled"), used.count("unlabelled"))
        if settings.learn_from:
            sizes = sizes.captioned_by_a_model(settings.trusted_share)
        sized = sized_settings(sizes, bool(settings.base), smoke) | {"pick": not _bars_picks(settings, sizes)}
        settings = asked.resolve(TrainSettings, defaults=sized | defaults)
        return cls(settings, found, used, forms, new, earlier)

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes(self.used.count("captioned"), self.used.count("labelled"), self.used.count("unlabelled"))

    @property
    def problem(self) -> str | None:
        """Why it cannot train."""
        for part in self.found.parts:
            if part.given.used_for == "labelled" and not any(
                one.texts.labels for one in part.photos.values()
            ):
                return f"{part.given.path}: no photo has a label; put them in a folder for each label."
        if self.settings.pick and (reason := _bars_picks(self.settings, self.sizes)):
            return f"--pick {reason}; leave it out."
        where = ", ".join([*self.settings.data, *self.settings.labelled])
        if self.settings.learn_from:
            if not self.sizes.labelled + self.sizes.unlabelled:
                return f"{where}: every photo has a caption already; give --unlabelled, or no --learn-from."
            return None
        if not self.sizes.captioned and not self.sizes.labelled:
            return f"{where}: no training photo has a caption or a label; add some."
        if not self.sizes.captioned and not self.settings.base:
            return f"{where}: the small captioner needs captions; add some, or leave out --base none."
        if self.settings.matcher and not self.sizes.unlabelled:
            return f"{where}: --draws is for photos with neither caption nor label; give --unlabelled."
        if self.settings.matcher and not self.sizes.captioned:
            return f"{where}: --draws needs captions to keep the language sound; add some, or leave it out."
        return None

    def read_lines(self) -> list[str]:
        return [
            f"{part.given.path}: {note}" for part in self.found.parts for note in data_notes(part.given.data)
        ]

    def lines(self) -> list[str]:
        settings, sizes = self.settings, self.sizes
        validation = [self.used.count(kind, validation=True) for kind in ("captioned", "labelled")]
        model = (
            f"{settings.base} with LoRA"
            if settings.base
            else f"the small captioner on {settings.backbone.name}"
        )
        lines = [f"Model:      {model}" + (f", going on from {settings.start}" if settings.start else "")]
        lines += self._learning_lines() if settings.learn_from else self._stage_lines()
        lines.append(
            f"Validation: {validation[0]:,} captioned and {validation[1]:,} labelled photos are set aside"
        )
        listed_as_val = sum(len(list(texts_of(part.data, "val"))) for part in self.used.parts)
        if (more := sum(validation) - listed_as_val) > 0 and not self.earlier:
            lines.append(f"  {more:,} of them come from `train`, for labels or captions that `val` lacks")
        return [*lines, f"Time:       {estimate(settings, sizes, sum(validation))}"]

    def _learning_lines(self) -> list[str]:
        settings, sizes = self.settings, self.sizes
        lines = [f"Captioned:  {sizes.captioned:,} photos teach with their own captions"] * bool(
            sizes.captioned
        )
        if sizes.labelled:
            lines.append(f"Labelled:   {sizes.labelled:,} photos get captions that name their labels")
            lines += self._wording_lines()
        if sizes.unlabelled:
            lines.append(f"Unlabelled: {sizes.unlabelled:,} photos get captions")
        return [
            *lines,
            f"Teacher:    {settings.learn_from} writes them, and the "
            f"{1 - settings.trusted_share:.0%} of lowest confidence are dropped",
            f"Training:   {settings.xe.steps:,} steps of {settings.xe.batch_size}",
        ]

    def _stage_lines(self) -> list[str]:
        settings, sizes, lines = self.settings, self.sizes, []
        if sizes.captioned:
            steps = f"{settings.xe.steps:,} steps of {settings.xe.batch_size}"
            rewards = "" if settings.base else f", then {settings.loop.steps:,} self-critical ones"
            lines.append(f"Captioned:  {sizes.captioned:,} photos teach the style, in {steps}{rewards}")
        lines += self._label_lines()
        if sizes.unlabelled and settings.matcher:
            lines.append(
                f"Unlabelled: {sizes.unlabelled:,} photos reward captions by which {settings.matcher} finds "
                f"them, in {settings.loop.steps:,} steps of {settings.loop.batch_size}"
            )
        elif settings.pick:
            lines.append(
                f"Unlabelled: {sizes.unlabelled:,} photos teach with the best {settings.picks.kept} of "
                f"{settings.picks.samples} captions that the model writes for each, in "
                f"{settings.picks.rounds} × {settings.picks.steps:,} steps of {settings.picks.batch_size}"
            )
        elif sizes.unlabelled:
            lines.append(f"Unlabelled: {sizes.unlabelled:,} photos join the self-critical steps")
        elif bare := self.found.count("unlabelled") + self.found.count("labelled") - sizes.labelled:
            lines.append(
                f"Unlabelled: {bare:,} photos are not used; they can later teach a small, fast captioner "
                "(--base none --learn-from this run)"
            )
        return lines

    def _wording_lines(self) -> list[str]:
        counts, written = (
            self.found.label_counts,
            {label_phrase(name): name for name in sorted(self.found.label_names)},
        )
        lines = [
            f'  {written[label]} ({counts[label]:,}): "{self.forms[label][0]}"'
            for label in list(self.forms)[:_LABELS_SHOWN]
        ]
        if len(self.forms) > _LABELS_SHOWN:
            lines.append(f"  and {len(self.forms) - _LABELS_SHOWN:,} more")
        return [*lines, "  --wording FILE changes how they are worded"]

    def _label_lines(self) -> list[str]:
        settings, counts, lines = self.settings, self.found.label_counts, []
        if self.forms:
            steps = f"{settings.ps3.steps:,} steps of {settings.ps3.batch_size}"
            names = (
                f"{len(self.forms):,} {'new' if self.new else 'familiar'} name{'s' * (len(self.forms) > 1)}"
            )
            lines.append(f"Labelled:   {self.sizes.labelled:,} photos teach {names}, in {steps}")
            lines += self._wording_lines()
        if familiar := sorted(counts.keys() - self.forms.keys()):
            lines.append(f"Not taught, since the captions name each of them often: {listed(familiar)}")
        beside_captions = {label for texts in self.found.photos("captioned") for label in texts.labels}
        if others := sorted(beside_captions - counts.keys()):
            lines.append(f"Not taught, since all their training photos have captions: {listed(others)}")
        return lines


def read_given(settings: TrainSettings) -> list[Given]:
    def read(path: str) -> Any:
        return open_data(settings.model_copy(update={"data": path}), captioned=False)

    def bare(path: str) -> Any:
        is_folder = path != SCENES and not is_prepared(location(path))
        return read_photos(location(path), settings.max_images) if is_folder else read(path)

    given = [Given(path, read(path), "data") for path in settings.data]
    given += [Given(path, read(path), "labelled") for path in settings.labelled]
    given += [Given(path, bare(path), "unlabelled") for path in settings.unlabelled]
    return given


def _label_forms(
    settings: TrainSettings, found: Archive, caption_words: set[str]
) -> dict[str, tuple[str, ...]]:
    every = {label_phrase(name) for name in found.label_names}
    wording = read_wording(location(settings.wording), every) if settings.wording else None
    synonyms = WordForms.read(location(settings.synonyms)) if settings.synonyms else None
    names = [name for name in found.label_names if label_phrase(name) in found.label_counts]
    return dict(sorted(label_forms(names, english_words, caption_words, wording, synonyms).items()))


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


def _earlier_split(settings: TrainSettings) -> RunSplit | None:
    """Of the runs that `--start` and `--learn-from` name, or that hold the models that they name."""
    folders = map(location, filter(None, (settings.start, settings.learn_from)))
    splits = list(filter(None, (read_split(folder) or read_split(folder.parent) for folder in folders)))
    trained_on = {name for own in splits for name in own.trained_on}
    set_aside = {name for own in splits for name in own.set_aside} - trained_on
    return RunSplit(sorted(trained_on), sorted(set_aside), {}) if splits else None
