"""How captions are searched for."""

from pydantic import NonNegativeFloat, PositiveInt

from raycap.settings import Settings


class SearchSettings(Settings):
    beam_size: PositiveInt = 5
    """Hypotheses kept at each step; 1 is greedy decoding."""
    max_words: PositiveInt = 16
    """The longest caption, in training and in decoding."""
    length_penalty: NonNegativeFloat = 0.0
    """Finished captions are ranked by log-probability / length ** length_penalty."""
