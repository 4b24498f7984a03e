"""What the first worker tells the driver, which alone talks to the terminal and to MLflow."""

from dataclasses import dataclass, field
from pathlib import Path

from raycap.metrics.captions import Scores


@dataclass(frozen=True)
class Progress:
    stage: str
    step: int
    steps: int
    terms: dict[str, float] = field(default_factory=dict)
    """Means since the last event of this stage."""


@dataclass(frozen=True)
class Pictured:
    stage: str
    step: int
    file: Path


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
class Failed:
    message: str


Event = Progress | Pictured | Sampled | Scored | Failed
