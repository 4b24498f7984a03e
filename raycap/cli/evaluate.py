"""`raycap evaluate`: choose a data set's photos, caption them, and score the captions."""

from argparse import Namespace
from itertools import compress
from typing import Annotated, Literal, get_args

from raycap.cli.arguments import (
    Argument,
    Count,
    Device,
    FileName,
    Positional,
    add_arguments,
    parsed_settings,
)
from raycap.cli.options import COLUMN_OPTIONS, Commands, add_command, add_settings, request
from raycap.data.readers.discovery import read_data
from raycap.data.record import Record, Records, SplitName, skipped_lines
from raycap.data.settings import DataSettings
from raycap.data.split import SplitRule
from raycap.data.table import PhotoTable
from raycap.engine.settings import JobSettings
from raycap.errors import InputError
from raycap.evaluation.attributes import attribute_values, score_attributes
from raycap.files import fingerprint, read_json, write_json
from raycap.home import home
from raycap.locations import Location, location
from raycap.models.folder import fact_columns, model_folder
from raycap.models.upgrade import read_split
from raycap.runs.folder import RunFolder, check_unused
from raycap.settings import Settings
from raycap.text.phrases import counted

_RECORD = "evaluation.json"
"""Says what was evaluated, and marks a folder that another evaluation may write into."""
_FORMAT = 1


class EvaluateSettings(Settings):
    model: Positional
    """A run, its `model` folder, or a pretrained model on the hub."""
    data: Positional
    """Photos with captions, labels or attributes, in any form that a job reads."""
    out: Annotated[str | None, Argument("FOLDER")] = None
    """For captions and scores. By default in the run."""
    split: Literal["all", SplitName] | None = None
    """By default the data's test or else validation photos, and all where it names neither."""
    controls: bool = False
    """Score its controls too, with intervals."""
    beam_size: Count = None
    """By default the model's own."""
    wording: FileName = None
    """How labels that were not taught are worded."""
    java: bool = False
    """Add METEOR and SPICE."""
    device: Device = "auto"
    threads: Count = None
    """The most CPU threads."""


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "evaluate", evaluate)
    add_arguments(parser, EvaluateSettings)
    add_settings(parser, DataSettings, only=("max_", *COLUMN_OPTIONS))


def evaluate(arguments: Namespace) -> None:
    """Caption a data set and score the captions, for each label too."""
    settings = parsed_settings(EvaluateSettings, arguments)
    data_settings = request(arguments, data=settings.data).resolve(JobSettings)
    data = read_data(data_settings.data, data_settings, facts=fact_columns(settings.model))
    table = PhotoTable.of([data], SplitRule(most=0))

    split, photos = _choose_photos(settings, table)
    out = _out_folder(settings)
    warnings = _training_overlap_warnings(settings.model, photos) + skipped_lines(table.skipped)
    source = "all splits" if split == "all" else split
    print(*table.lines(), f"{counted(len(photos), 'photo')}, from {source}", sep="\n", flush=True)

    from raycap.cli.evaluate_captions import ComparedModels
    from raycap.cli.evaluate_report import Evaluation

    models = ComparedModels.load(settings.model, settings.controls, settings.device, settings.threads)
    labels = {label for photo in photos for label in photo.labels}
    forms = {**models.final.config.names, **models.final.word_labels(labels, settings.wording)}
    captions, attributes, caption_warnings = models.caption(photos, settings.beam_size)

    by_attribute = score_attributes(photos, models.final.config.facts.columns, attributes)
    evaluation = Evaluation(photos, captions, forms, settings.java, by_attribute)
    findings = evaluation.findings(settings.model, models.final.config)
    warnings += caption_warnings + evaluation.warnings()

    folder = RunFolder(out)  # it gets the files that a run has
    _write_record(out, settings, split)
    evaluation.write_scores(folder)
    evaluation.write_report(folder, f"raycap evaluate: {settings.data}", findings, warnings, table.lines())
    print(evaluation.tables(), evaluation.opening, *findings, *warnings, f"Report: {folder.report}", sep="\n")


def _choose_photos(settings: EvaluateSettings, table: PhotoTable) -> tuple[str, list[Record]]:
    """The split, and those of its photos that can be scored."""
    attributes = attribute_values(settings.model)
    is_attribute = [column in attributes for column in fact_columns(settings.model)]
    photos = [
        photo
        for photo in table.photos
        if photo.captions or photo.labels or any(compress(photo.facts, is_attribute))
    ]
    split = settings.split or _default_split(photos)
    if split != "all":
        photos = [photo for photo in photos if photo.split == split]
    if not photos:
        wanted = "a caption, a label or an attribute" if attributes else "a caption or a label"
        raise InputError(f"{settings.data}: no photo has {wanted}; try `raycap caption`.")
    return split, photos


def _default_split(photos: Records) -> str:
    for split in ("test", "val"):
        if any(photo.split == split for photo in photos):
            return split
    return "all"


def _training_overlap_warnings(model: str, photos: Records) -> list[str]:
    known = read_split(model_folder(location(model))).among(photos)
    warnings = []
    if known.trained_on:
        warnings.append(
            f"The model learnt from {len(known.trained_on):,} of these photos, so the scores may flatter it."
        )
    if known.set_aside:
        warnings.append(
            f"Its run validated on {len(known.set_aside):,} of these photos. "
            "Some may have chosen its weights, so the scores may flatter it."
        )
    return warnings


def _out_folder(settings: EvaluateSettings) -> Location:
    """It may hold an earlier evaluation, and nothing else."""
    out = location(settings.out) if settings.out else _default_out_folder(settings)
    record = out / _RECORD
    holds_an_evaluation = record.is_file() and read_json(record).get("format") == _FORMAT
    if not holds_an_evaluation:
        check_unused(out)
    return out


def _default_out_folder(settings: EvaluateSettings) -> Location:
    data = location(settings.data)
    name = f"{data.name}-{fingerprint([str(data), settings.split])[:4]}"
    run = RunFolder(location(settings.model))
    if run.config.is_file():
        return run.path / "evaluations" / name
    return home() / "evaluations" / fingerprint(settings.model) / name


def _write_record(out: Location, settings: EvaluateSettings, split: str) -> None:
    splits = list(get_args(SplitName)) if split == "all" else [split]
    record = {"format": _FORMAT, "model": settings.model, "data": settings.data, "splits": splits}
    write_json(out / _RECORD, record)
