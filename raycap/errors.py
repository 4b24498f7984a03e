"""Failures that the command line reports in one line, without a traceback."""

from collections.abc import Callable

Say = Callable[[str], None]
"""Shows the user a line."""


class RaycapError(Exception):
    """A failure whose message tells the user what to do about it."""


class InputError(RaycapError):
    """A file, path or setting that cannot be used."""


class TrainingError(RaycapError):
    """Training cannot go on."""


class WorkerLostError(TrainingError):
    """A worker or its node went away, or failed in a way that another try may not."""


def own_words(error: BaseException) -> str:
    """Ray passes a task's error on under the same class, but with its traceback for the message."""
    while isinstance(cause := getattr(error, "cause", None), BaseException):
        error = cause
    return str(error)
