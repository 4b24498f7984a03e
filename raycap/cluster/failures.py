"""The message of an error that has come through Ray."""

import errno
import os


def own_words(error: BaseException) -> str:
    """Ray passes a task's error on under the same class, but with its traceback for the message."""
    while isinstance(cause := getattr(error, "cause", None), BaseException):
        error = cause
    return str(error)


def is_full_disk(report: str) -> bool:
    """Ray Train reports the errors of its own processes as text."""
    return any(os.strerror(number) in report for number in (errno.ENOSPC, errno.EDQUOT))
