"""A job's data sets, as far as they can be read before Ray starts."""

from collections.abc import Iterator, Sequence

from raycap.data.discovery import read_data
from raycap.data.prepared import PreparedData, is_prepared, open_prepared
from raycap.data.record import RawData, Split
from raycap.data.selection import Texts
from raycap.data.settings import SCENES, DataSettings
from raycap.locations import location

DataSet = RawData | PreparedData


def open_data(settings: DataSettings, captioned: bool = True, classes: Sequence[str] = ()) -> DataSet:
    """Read the annotations alone. This needs neither torch nor Ray."""
    if settings.data != SCENES and is_prepared(folder := location(settings.data)):
        return open_prepared(folder).limited(settings.max_images)
    return read_data(settings, captioned, classes)


def texts_of(source: DataSet, split: Split) -> Iterator[Texts]:
    if isinstance(source, PreparedData):
        return source.texts(split)
    return (
        Texts(record.id, record.captions, record.labels) for record in source.records if record.split == split
    )


def data_notes(source: DataSet) -> list[str]:
    """What the reader made of the files, and which it passed over."""
    return list(source.notes) if isinstance(source, RawData) else []
