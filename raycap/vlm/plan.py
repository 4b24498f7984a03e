"""The first step of the default job: read the photos, split them, and decide what each one teaches."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar, Self

from raycap.cluster.connection import takes_gpus
from raycap.data.record import WITHDRAWN, Record, Records, some_names
from raycap.engine.request import Request
from raycap.evaluation.evaluator import FEW_PHOTOS
from raycap.locations import location
from raycap.methods.labels import round_robin, with_label_keys
from raycap.methods.plan import TrainPlan, steps_of
from raycap.methods.settings import OWN_FEATURES
from raycap.methods.sizes import SECONDS_FOR_AN_EMBEDDING, Sizes, loop_seconds
from raycap.methods.start import following_start
from raycap.models import upgrade
from raycap.models.folder import read_config
from raycap.models.hub import HubModel
from raycap.runs.folder import RunFolder, read_settings
from raycap.tagging.names import Name, Naming, has_several_by_design
from raycap.tagging.prior import least_share
from raycap.text.english import singular
from raycap.text.facts import Facts, columns_in
from raycap.text.labels import Forms
from raycap.text.phrases import counted, counted_subject, named_in
from raycap.text.template import template_columns
from raycap.vlm.config import VlmConfig
from raycap.vlm.labels import choose_labels
from raycap.vlm.settings import GPU_BASE, VlmSettings, sized_settings

QUICK_VALIDATION_PHOTOS = 96
"""Of each kind, for a score during a stage."""

# The tagger's time grows with the cube of its examples.
_EXAMPLES_OF_A_NAME = 200
_MOST_NAMED_EXAMPLES = 8000
_MOST_UNNAMED_EXAMPLES = 2000

_MOST_ATTRIBUTE_EXAMPLES = 8000
_PHOTOS_OF_A_VALUE = 2
"""An attribute needs at least so many on average."""

_COMPLETED_OF_A_NAME = 6
_FEWEST_COMPLETED = 90
_MOST_COMPLETED = 4000
_MOST_LINKED = 4000

# The adapter learns where names stand if so many photos' captions hold one, or such a share of them.
_ENOUGH_WITH_A_NAME = 20
_ENOUGH_SHARE_WITH_A_NAME = 0.1

# Seconds for one photo with the default base.
TOWER_SECONDS = 0.6
_XE_SECONDS = 0.35
_PS3_SECONDS = 0.25
_COMPLETION_SECONDS = 0.5
_CAPTION_SECONDS = 0.15
_TEACHER_SECONDS = 1.0


@dataclass(frozen=True)
class VlmPlan(TrainPlan):
    most_validation: ClassVar[int] = 256

    settings: VlmSettings
    names: dict[str, Name]
    """All of the tagger's."""
    start: VlmConfig | None
    """Of the model that it goes on from."""

    @classmethod
    def of(cls, request: Request) -> "VlmPlan":
        request, start_defaults = following_start(request, VlmSettings)
        settings = request.resolve(VlmSettings, defaults=start_defaults)
        start = read_config(settings.start) if settings.start else None
        assert start is None or isinstance(start, VlmConfig)

        table = cls.read_photos(request, settings, facts=_fact_columns(settings, start))
        earlier_names = start.naming.names if start and start.naming else {}
        labels, names = choose_labels(settings, table, earlier_names)
        return cls(request, settings, table, labels, names, start).with_sized_settings(start_defaults)

    def for_its_device(self) -> Self:
        """GPUs get a larger base by default. A run keeps the one that it began with."""
        settings, request = self.settings, self.request
        if "base" in request.given or settings.revision:
            return self
        stored_config = RunFolder(location(request.out)).config if request.out else None
        if stored_config and stored_config.exists():
            takes_larger_base = read_settings(stored_config).values.get("base") == GPU_BASE
        else:
            takes_larger_base = takes_gpus(settings)
        return (
            replace(self, settings=settings.model_copy(update={"base": GPU_BASE}))
            if takes_larger_base
            else self
        )

    @property
    def adjustable_settings(self) -> set[str]:
        """Those that may still follow what the base's tokenizer makes of the captions."""
        return set(self.sized) - upgrade.kept_settings(self.request.out).keys()

    # Photos for the names

    @cached_property
    def tagger_examples(self) -> list[Record]:
        """Photos with one of the names, and captioned photos with none of them."""
        if not self.names:
            return []
        forms = self.scored_forms
        photos = sorted(map(with_label_keys, self.table.of_split("train")), key=lambda photo: photo.key)
        in_conflict = {photo.key for photo in self.conflicts}
        named = round_robin(
            (photo for photo in photos if photo.key not in in_conflict), forms, _EXAMPLES_OF_A_NAME
        )
        unnamed = (
            photo
            for photo in photos
            if photo.captions
            and forms.keys().isdisjoint(photo.labels)
            and not named_in(" / ".join(photo.captions), forms)
        )
        examples = [*named[:_MOST_NAMED_EXAMPLES], *islice(unnamed, _MOST_UNNAMED_EXAMPLES)]

        # No limit holds for a corrected photo, since the start's tagger may have it under its old name.
        taken = {photo.key for photo in examples} | in_conflict
        for photo in photos:
            if photo.key not in taken and (photo.relabelled or photo.has_no_name):
                is_withdrawn = not (photo.labels or photo.has_no_name)
                examples.append(replace(photo, labels=(WITHDRAWN,)) if is_withdrawn else photo)
        return examples

    @cached_property
    def conflicts(self) -> list[Record]:
        """The photos with several names, where all but these few have one. They teach none."""
        photos = list(map(with_label_keys, self.table.of_split("train")))
        counts = [len(self.names.keys() & photo.labels) for photo in photos]
        if has_several_by_design(counts):
            return []
        return [photo for photo, count in zip(photos, counts, strict=True) if count > 1]

    def naming(self, siglip: HubModel) -> Naming:
        """The names, and how a caption gets them."""
        earlier = self.start.naming if self.start and self.start.naming else Naming(encoder=siglip, names={})
        naming = earlier.with_only(self.names)
        if self.captioned:
            is_learnt = self._captions_show_where_names_stand
            return naming.model_copy(update={"is_in_prompt": is_learnt, "is_subject": not is_learnt})
        return naming.model_copy(update={"is_in_prompt": True}) if self.completed else naming

    @cached_property
    def _captions_show_where_names_stand(self) -> bool:
        if upgrade.keeps_its_own_plan(self.request.out):  # its `xe` had no name in the prompt
            return False
        with_a_name = sum(
            bool(named_in(" / ".join(photo.captions), self.scored_forms)) for photo in self.captioned
        )
        return with_a_name >= min(_ENOUGH_WITH_A_NAME, _ENOUGH_SHARE_WITH_A_NAME * len(self.captioned))

    @cached_property
    def completed(self) -> list[Record]:
        """The labelled photos for PS3, where no caption and no earlier model shows how to write.

        The tagger knows the names, so a few photos of each are enough.
        """
        if self.captioned or self.start or not self.names:
            return []
        each = max(_COMPLETED_OF_A_NAME, _FEWEST_COMPLETED // max(len(self.labels.taught), 1))
        photos = sorted(
            (photo for photo in self.labelled if photo not in self.conflicts), key=lambda photo: photo.key
        )
        return round_robin(photos, self.labels.taught, each)[:_MOST_COMPLETED]

    @property
    def trains_no_weight(self) -> bool:
        """As where a trained model gets more names and no captions. Its tagger is then all that changes."""
        return not (self.captioned or self.completed)

    @cached_property
    def scored_forms(self) -> Forms:
        return {key: name.phrases for key, name in self.names.items()} or self.labels.forms

    # What the captions show

    @cached_property
    def facts(self) -> Facts:
        columns = _fact_columns(self.settings, self.start)
        has_values = any(any(photo.facts) for photo in self.table.of_split("train"))
        if self.start and not has_values:
            return self.start.facts.with_columns(columns)
        photos = [(photo.facts, photo.captions) for photo in self.table.of_split("train")]
        return Facts.of(columns, photos, self.settings.attribute_columns)

    @cached_property
    def attribute_examples(self) -> list[Record]:
        """The photos with a value of an attribute, captioned or not."""
        indices = [self.facts.columns.index(column) for column in self.facts.attributes]
        photos = sorted(self.table.of_split("train"), key=lambda photo: photo.key)
        with_a_value = (
            photo
            for photo in photos
            if any(value for index, value in enumerate(photo.facts) if index in indices)
        )
        return list(islice(with_a_value, _MOST_ATTRIBUTE_EXAMPLES))

    @cached_property
    def bare(self) -> list[Record]:
        with_a_value = {photo.key for photo in self.attribute_examples}
        return [photo for photo in super().bare if photo.key not in with_a_value]

    @cached_property
    def training(self) -> list[Record]:
        return list({photo.key: photo for photo in self.attribute_examples + super().training}.values())

    @cached_property
    def captions(self) -> list[str]:
        return [caption for photo in self.captioned for caption in photo.captions]

    @cached_property
    def captions_repeat(self) -> bool:
        return least_share(self.captions) > 0 and not self.settings.teacher_run

    @property
    def linked(self) -> list[Record]:
        """The bare photos by way of which the retriever finds similar captioned ones."""
        return self.bare[:_MOST_LINKED] if self.captions_repeat and not self.pseudo_labelled else []

    @property
    def unlabelled(self) -> list[Record]:
        return self.pseudo_labelled or self.linked

    # Schedules

    @property
    def loops_by_default(self) -> bool:
        return self.settings.draws != OWN_FEATURES

    def sized_settings(self, sizes: Sizes) -> dict[str, Any]:
        return sized_settings(sizes, completed=len(self.completed) if self.names else None)

    def estimated_seconds(self) -> float:
        settings, sizes = self.settings, self.sizes
        validation = len(self.validation.all)
        photos = sizes.photos + validation
        controls = 0 if settings.no_control else 1
        xe_photos = settings.xe.steps * settings.xe.batch_size
        if settings.teacher_run:
            teaching = _TEACHER_SECONDS * (sizes.labelled + sizes.unlabelled)
            return TOWER_SECONDS * photos + teaching + _XE_SECONDS * xe_photos * (1 + 0.5 * controls)

        seen_by_the_base = sizes.captioned + len(self.completed) + len(self.pseudo_labelled) + validation
        seconds = TOWER_SECONDS * seen_by_the_base + SECONDS_FOR_AN_EMBEDDING * photos
        trained_stages = 0
        if self.captioned:
            seconds += _XE_SECONDS * xe_photos
            trained_stages += 1
        if self.completed:
            seconds += _COMPLETION_SECONDS * len(self.completed)
            seconds += _PS3_SECONDS * settings.ps3.steps * settings.ps3.batch_size * (1 + 0.4 * controls)
            trained_stages += 1 + controls
        if settings.pick:
            seconds += loop_seconds(settings.picks, sizes, photos, proposal=_CAPTION_SECONDS, update=0.5)

        captions = validation * (1 + 2 * controls)
        if validation >= FEW_PHOTOS:  # each stage is then scored at its start and after each quarter
            captions += 5 * trained_stages * min(validation, QUICK_VALIDATION_PHOTOS)
        return seconds + _CAPTION_SECONDS * captions

    # What the user is told

    @property
    def problem(self) -> str | None:
        known_columns = self.start.facts.columns if self.start else ()
        for column in columns_in(self.settings.prompt):
            is_new = column in self.facts.columns and column not in known_columns
            if is_new and not self._photos_with_fact(column, self.captioned):
                return f"--prompt names {{{column}}}, but no captioned photo has it; check the column's name."
        for column, attribute in self.facts.attributes.items():
            photos = self._photos_with_fact(column, self.attribute_examples)
            repeats = len(attribute.values) > 1 and photos >= _PHOTOS_OF_A_VALUE * len(attribute.values)
            if self.attribute_examples or not self.start:
                if not photos:
                    return f"--attributes names {column}, but no photo has it; check the column's name."
                if not repeats:
                    values = counted(len(attribute.values), "different value")
                    return (
                        f"--attributes names {column}, which has {values} for {counted(photos, 'photo')}; "
                        "give a column with two or more values that repeat."
                    )
        if self.facts.attributes and self.settings.teacher_run:
            return "--attributes is not for --learn-from; leave it out."
        if self.settings.names and not self.names:
            return "--names is not for --learn-from; leave it out."
        return super().problem

    @property
    def has_something_to_learn(self) -> bool:
        has_a_list = bool(self.start and self.settings.names)
        return super().has_something_to_learn or has_a_list or bool(self.attribute_examples)

    def model_description(self) -> str:
        return f"{self.settings.base} with LoRA"

    def stage_lines(self) -> list[str]:
        lines = []
        if self.captioned:
            photos_teach = counted_subject(len(self.captioned), "photo", "teaches", "teach")
            lines.append(f"Captioned:  {photos_teach} the style, in {steps_of(self.settings.xe)}")
            held = "all photos, since your captions repeat" if self.captions_repeat else "very similar photos"
            lines.append(
                f"Wording:    the model's folder will hold your captions, to keep their words for {held}"
            )
        if self.names:
            lines += self._tagger_lines()
            if self.completed:
                photos_teach = counted_subject(len(self.completed), "photo", "teaches", "teach")
                steps = steps_of(self.settings.ps3)
                lines.append(f"Labelled:   {photos_teach} how names are used, in {steps}")
            lines.append(self.place_line())
        return lines

    def prompt_lines(self) -> list[str]:
        lines = []
        for column in self.facts.columns:
            use = (
                "guaranteed word for word"
                if column in self.facts.repeated
                else "offered, since not all repeat it"
            )
            if column in self.facts.attributes:
                values = counted(len(self.facts.attributes[column].values), "value")
                photos = counted(self._photos_with_fact(column, self.attribute_examples), "photo")
                lines.append(f"Attribute:  {column} has {values} on {photos}, and is {use}")
            elif column in columns_in(self.settings.prompt):
                photos = counted(self._photos_with_fact(column, self.captioned), "captioned photo")
                lines.append(f"Fact:       {{{column}}}, of {photos}, is {use}")
        if self.settings.template:
            lines.append(f"Template:   {self.settings.template}")
        return lines

    def use_of_bare_photos(self) -> str:
        if self.settings.pick:
            return super().use_of_bare_photos()
        if not self.linked:
            reason = "a base's loop is slow, with no gain shown"
            return f"are not used: {reason}. They can teach with --learn-from or --pick"
        use = "link photos to the captioned ones"
        return f"{use}; {_MOST_LINKED:,} are taken" if len(self.bare) > _MOST_LINKED else use

    def describe_wording(self, label: str) -> str:
        wording = super().describe_wording(label)
        name = self.names.get(label)
        return f"{wording}, a kind of {singular(name.kind[0])}" if name and name.kind else wording

    def _tagger_lines(self) -> list[str]:
        examples, taught = self.tagger_examples, len(self.labels.taught)
        named = sum(not self.names.keys().isdisjoint(photo.labels) for photo in examples)
        of_the_start = (
            f", beside {len(self.names) - taught:,} of the start" if len(self.names) > taught else ""
        )
        photos = f"{named:,} labelled photos and {len(examples) - named:,} with no name"
        lines = [f"Names:      the tagger learns {taught:,}{of_the_start}, from {photos}"]

        spare = {photo.key for photo in self.labelled} - {photo.key for photo in examples + self.conflicts}
        if spare:
            limits = f"{_EXAMPLES_OF_A_NAME} for a name or {_MOST_NAMED_EXAMPLES:,} in all"
            lines.append(f"  {len(spare):,} more are past {limits}")
        for photo in self.conflicts:
            its_names = some_names(self.names[key].label for key in self.names.keys() & photo.labels)
            lines.append(f"  {photo.id} is left out, since it is labelled {its_names}; remove the wrong copy")
        if taught:
            lines += self.wording_lines(examples)
        return lines

    def place_line(self) -> str:
        if self.trains_no_weight:
            return "Place:      a name stands where it did"
        if self.captioned and self._captions_show_where_names_stand:
            return "Place:      a name stands where your captions have theirs"
        line = "Place:      a name is the subject, since too few captions show where else it would stand"
        if self.captioned:
            line += "\n  Caption a photo of each name, or it gets false details from your other captions"
        return line

    def _photos_with_fact(self, column: str, photos: Records) -> int:
        index = self.facts.columns.index(column)
        return sum(any(photo.facts[index : index + 1]) for photo in photos)


def _fact_columns(settings: VlmSettings, start: VlmConfig | None) -> tuple[str, ...]:
    """A start's own prompt keeps its meaning: where it took no facts, its braces are text."""
    is_the_starts = start and settings.prompt == start.base.prompt
    of_the_prompt = start.facts.columns if start and is_the_starts else columns_in(settings.prompt)
    return tuple(
        dict.fromkeys([*of_the_prompt, *settings.attribute_columns, *template_columns(settings.template)])
    )
