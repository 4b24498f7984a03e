"""How often a run saves its state."""

from pydantic import PositiveFloat, PositiveInt

from raycap.settings import Settings


class CheckpointSettings(Settings):
    minutes: PositiveFloat = 5.0
    """The longest time between checkpoints. Each quarter of a stage ends with one too."""
    keep: PositiveInt = 2
    """How many of a running stage's last checkpoints are kept, beside the one with the best CIDEr."""
