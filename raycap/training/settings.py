"""How long and how fast a stage trains."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from raycap.settings import Settings


class Schedule(Settings):
    steps: PositiveInt
    """Batches to train on."""
    batch_size: PositiveInt
    """Images in a batch, over all workers; rounded up to a multiple of their number."""
    learning_rate: PositiveFloat
    """The peak learning rate."""


class DecayedSchedule(Schedule):
    weight_decay: NonNegativeFloat = 0.05
    """AdamW's weight decay."""


class LoopSchedule(DecayedSchedule):
    drawing_learning_rate: PositiveFloat = 2e-4
    """The generator's learning rate; `learning_rate` is the captioner's."""
