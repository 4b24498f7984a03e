"""Train image captioners on Ray from many images and few captions."""

from raycap import train as _module  # noqa: F401  # imported later, it would hide the function
from raycap.api import load, score, train
from raycap.errors import InputError, RaycapError

__all__ = ["InputError", "RaycapError", "load", "score", "train"]
__version__ = "0.4.0"
