"""Which data to read."""

from pydantic import PositiveInt

from raycap.settings import Settings, Share

SCENES = "scenes"


class DataSettings(Settings):
    data: str = SCENES
    """A raw or prepared data set, or `scenes` for the built-in ones. RAYCAP_DATA sets the default."""
    max_images: PositiveInt | None = None
    """Use at most this many training images, and a quarter as many validation images."""
    max_skipped: Share = 0.05
    """Stop if more than this share of the images is missing or damaged."""
