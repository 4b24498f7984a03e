"""Keeps Python's garbage collector out of the loading of a model."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """torch and transformers make many objects that stay, which the collector would walk again and again."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # else the program has frozen objects, which must stay so
            gc.freeze()
            gc.unfreeze()  # which puts them into the oldest generation, unseen
        gc.enable()
