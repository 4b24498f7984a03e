"""Reads --examples: the photos whose captions a served model is shown."""

import sys
from dataclasses import replace

from raycap.cli.inference_settings import CaptionSettings
from raycap.data.annotations import ANNOTATIONS, read_annotations_of
from raycap.data.places import find_photos_by_key
from raycap.data.readers.discovery import read_data
from raycap.data.record import DataSet, Record
from raycap.data.settings import NONE, DataSettings
from raycap.data.split import NO_SPLIT, SplitRule
from raycap.data.table import PhotoTable, with_keys
from raycap.errors import InputError
from raycap.locations import location
from raycap.models.folder import model_folder

_MOST_EXAMPLES = 2000


def read_examples(settings: CaptionSettings) -> list[Record]:
    """Those with a person's caption. Data corrects a run's captions, as in the next round of training."""
    if not settings.examples:
        return []
    sources = [_read_data(path, settings) for path in settings.examples if path != settings.run]
    of_run = _photos_of_the_run(settings) if settings.run else None
    keyed = with_keys(sources, of_run.records if of_run else ())
    table = PhotoTable.of_keyed(keyed, SplitRule(), NO_SPLIT, of_run)
    for line in table.lines():
        print(line, file=sys.stderr)

    captioned = [photo for photo in table.merged if photo.captions and photo.split != "test"]
    if sources and not captioned:
        raise InputError(
            f"{sources[0].source}: has no caption of a person's; give --examples photos with captions. "
            "For labels, give it a run that has learnt them."
        )
    return captioned[:_MOST_EXAMPLES]


def _read_data(path: str, settings: CaptionSettings) -> DataSet:
    """In the table that is being filled, the examples are the cells that are filled already."""
    columns = {"label_column": NONE}
    if settings.fill and location(path) == location(settings.photos[0]):
        columns |= {"photo_column": settings.photo_column, "caption_column": settings.fill}
    return read_data(path, DataSettings.model_validate(columns), facts=settings.fact_columns)


def _photos_of_the_run(settings: CaptionSettings) -> DataSet:
    run = model_folder(location(settings.run)).parent
    if not (run / ANNOTATIONS).is_file():
        note = "keeps no list of its captions; give its data with --examples too"
        return DataSet("run", settings.run, [], notes=[note])

    captioned = [photo for photo in read_annotations_of(run, settings.fact_columns).photos if photo.captions]
    found = find_photos_by_key(captioned, ())
    records = [
        replace(photo, image=found[photo.key].image, key=found[photo.key].key)
        for photo in captioned
        if photo.key in found
    ]
    gone = len(captioned) - len(records)
    notes = [f"{gone:,} captioned photos have moved; give their data with --examples too"] if gone else []
    return DataSet("run", settings.run, records, notes=notes)
