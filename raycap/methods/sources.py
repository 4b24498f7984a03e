"""Reads a job's data sets. A column option applies to those whose tables have that column."""

from collections.abc import Sequence
from typing import get_args

from raycap.data.readers.discovery import read_data
from raycap.data.readers.from_tables import NoSuchColumnError
from raycap.data.record import DataSet, Use
from raycap.data.settings import AUTO
from raycap.engine.photos import hashed_on_the_cluster
from raycap.methods.settings import TrainSettings


def read_sources(settings: TrainSettings, facts: Sequence[str]) -> list[DataSet]:
    """Read --data, --labelled and --unlabelled. An option that fits no table of any of them is refused."""
    paths = [(path, use) for use in get_args(Use) for path in getattr(settings, use)]
    misfits: list[NoSuchColumnError] = []
    sources = []
    for path, use in paths:
        sources.append(_read_with_fitting_options(path, use, settings, facts, misfits))

    for misfit in misfits:
        if not any(misfit.setting in source.column_options for source in sources):
            raise misfit
    return hashed_on_the_cluster(sources, settings)


def _read_with_fitting_options(
    path: str, use: Use, settings: TrainSettings, facts: Sequence[str], misfits: list[NoSuchColumnError]
) -> DataSet:
    """Leave out each option that does not fit, and add its error to `misfits`."""
    try:
        return read_data(path, settings, use, facts=facts)
    except NoSuchColumnError as misfit:
        is_the_only_annotated_source = len(settings.data) + len(settings.labelled) == 1
        if is_the_only_annotated_source:
            raise
        misfits.append(misfit)
        without_option = settings.model_copy(update={misfit.setting: AUTO})
    return _read_with_fitting_options(path, use, without_option, facts, misfits)
