"""Failures that the command line reports in one line, without a traceback."""

import errno
import os
from collections.abc import Callable

Say = Callable[[str], None]
"""Shows the user a line."""
OUT_OF_MEMORY = (
    "A worker ran out of memory. Give a smaller batch size, such as --xe.batch-size, a smaller --base, or "
    "fewer --workers on each machine; or use a larger machine."
)


class RaycapError(Exception):
    """A failure whose message tells the user what to do about it."""


class InputError(RaycapError):
    """A file, path or setting that cannot be used."""


class TrainingError(RaycapError):
    """Training cannot go on."""


class WorkerLostError(TrainingError):
    """A worker or its node went away, or failed in a way that another try may not."""


def is_full_disk(error: BaseException) -> bool:
    """By its text too, since safetensors and Ray Train pass on no error number."""
    full = errno.ENOSPC, errno.EDQUOT
    return getattr(error, "errno", None) in full or any(os.strerror(one) in str(error) for one in full)


def is_out_of_memory(error: BaseException) -> bool:
    """On a GPU, in torch, in Python, or by Ray's monitor. Ray names memory among the causes of any kill."""
    signs = ("MemoryError", "CUDA out of memory", "can't allocate memory", "running low on memory")
    return any(sign in f"{type(error).__name__}: {error}" for sign in signs)


def own_words(error: BaseException) -> str:
    """Ray passes a task's error on under the same class, but with its traceback for the message."""
    while isinstance(cause := getattr(error, "cause", None), BaseException):
        error = cause
    return str(error)
