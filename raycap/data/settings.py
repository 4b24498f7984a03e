"""Which data to read."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from raycap.settings import Settings, Share

SCENES = "scenes"
AUTO = "auto"


class DataSettings(Settings):
    data: str = SCENES
    """A raw or prepared data set, or `scenes` for the built-in ones. RAYCAP_DATA sets the default."""
    max_images: PositiveInt | None = None
    """Use at most this many training images, and a quarter as many validation images."""
    max_skipped: Share = 0.05
    """Stop if more than this share of the images is missing or damaged."""
    min_object_size: Share = 0.05
    """Leave out a label whose boxes cover less than this share of the photo; captions seldom name those."""
    min_confidence: Annotated[float, Field(gt=0, le=1)] = 0.7
    """Leave out Open Images' machine labels below this confidence."""
    photo_column: str = AUTO
    """The column of a table that names the photos: its name, or its number from 1."""
    caption_column: str = AUTO
    """The columns of a table that hold captions, with commas between them, or `none`."""
    label_column: str = AUTO
    """The columns of a table that hold labels, with commas between them, or `none`."""


class LabelSettings(Settings):
    source: Literal["auto", "objects", "captions"] = "auto"
    """What labels the images of `data`. `auto` takes their objects, or with `hold_out` and no labels anywhere
    the words of their captions."""
    words: str | None = None
    """A file of the caption words that are labels. By default the commonest content words."""
    count: PositiveInt = 471
    """How many of the commonest words are labels."""
    stems: bool = True
    """Any word with a familiar label's stem mentions it, beside its plural and its synonyms."""
    rare_below: PositiveInt = 20
    """Without `hold_out` and `classes`, a label is new if the captions of fewer images mention it."""
