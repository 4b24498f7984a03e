"""A job's data: checked before Ray starts, and prepared once it runs."""

from collections.abc import Callable, Iterator, Sequence

from raycap.data.discovery import read_data
from raycap.data.prepared import PreparedData, is_prepared, open_prepared, source_key
from raycap.data.record import RawData, Split
from raycap.data.selection import Texts
from raycap.data.settings import SCENES, DataSettings
from raycap.errors import InputError
from raycap.locations import Location, location
from raycap.runs.events import Progress
from raycap.runs.home import cache, lock

Source = RawData | PreparedData


def open_source(settings: DataSettings, captioned: bool = True, classes: Sequence[str] = ()) -> Source:
    """Read the annotations alone. This needs neither torch nor Ray."""
    if settings.data != SCENES and is_prepared(folder := location(settings.data)):
        return open_prepared(folder).limited(settings.max_images)
    return read_data(settings, captioned, classes)


def source_texts(source: Source, split: Split) -> Iterator[Texts]:
    if isinstance(source, PreparedData):
        return source.texts(split)
    return (
        Texts(record.id, record.captions, record.labels) for record in source.records if record.split == split
    )


def prepare_source(
    source: Source,
    settings: DataSettings,
    show: Callable[[Progress], None],
    folder: Location | None = None,
    captioned: bool = True,
) -> PreparedData:
    """The shards, from the cache if they are there. Ray must be running."""
    from raycap.cluster.ingest import ingest

    if isinstance(source, RawData):
        folder = folder or cache("data", source_key(source))
        with lock(folder):
            if not is_prepared(folder):
                ingest(source, folder, settings.max_skipped, show)
        source = open_prepared(folder)
    for split in ("train", "val") if captioned else ():
        if not source.captioned(split):
            raise InputError(f"{settings.data}: no captioned {split} image can be read; add at least one.")
    return source
