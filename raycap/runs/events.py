"""What the first worker tells the driver, which alone talks to the terminal and to MLflow."""

from collections.abc import Callable
from dataclasses import dataclass, field

from raycap.locations import Location
from raycap.metrics.captions import Scores

REVIEWS_PER_STAGE = 4
VALIDATION = "val_"
"""Starts the name of a score that is measured during a stage."""


@dataclass(frozen=True)
class Progress:
    stage: str
    step: int
    steps: int
    terms: dict[str, float] = field(default_factory=dict)
    """Means since the last event of this stage."""


@dataclass(frozen=True)
class Measured:
    """For the record alone: validation scores, and terms from before a resume."""

    stage: str
    step: int
    terms: dict[str, float]


@dataclass(frozen=True)
class Pictured:
    stage: str
    step: int
    file: Location


@dataclass(frozen=True)
class Sampled:
    stage: str
    step: int
    rows: list[dict[str, str]]


@dataclass(frozen=True)
class Scored:
    stage: str
    scores: Scores


@dataclass(frozen=True)
class Said:
    """A line for the user."""

    text: str


@dataclass(frozen=True)
class Failed:
    message: str


Event = Progress | Measured | Pictured | Sampled | Scored | Said | Failed
Listen = Callable[[Event], None]
