"""Failures that the command line reports in one line, without a traceback."""


class RaycapError(Exception):
    """A failure whose message tells the user what to do about it."""


class InputError(RaycapError):
    """A file, path or setting that cannot be used."""


class TrainingError(RaycapError):
    """Training cannot go on."""


class WorkerLostError(TrainingError):
    """A worker or its node went away, or failed in a way that another try may not."""
