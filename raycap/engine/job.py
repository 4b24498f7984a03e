"""What a recipe hands to the engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from raycap.engine.loader import Loader
from raycap.engine.settings import JobSettings
from raycap.engine.stage import Corpus, Stage
from raycap.runs.folder import RunFolder
from raycap.runs.split import RunSplit
from raycap.training.features import SmallView

ModelScores = dict[str, dict[str, float]]
"""By model, as in `metrics.json`."""


@dataclass(frozen=True)
class Job:
    """It stays with the driver, since it may hold hidden captions. Workers get the stages alone."""

    name: str
    settings: JobSettings
    stages: Callable[[Loader], Sequence[Stage]]
    """Called once Ray runs."""
    result: str
    """The stage that gives the job's model."""
    control: str
    """The stage that the result is judged against."""
    inputs: Sequence[str] = ()
    """Paths that workers or their tasks read."""
    small_view: SmallView | None = None
    order: Sequence[str] = ()
    """Of the compared models in the table, where it is not that of their stages."""
    lines: Sequence[str] = ()
    """What it made of the data, for the user."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """The same for the record."""
    split: RunSplit | None = None
    conclude: Callable[[RunFolder, Corpus, ModelScores], tuple[ModelScores, list[str]]] | None = None
    """Has the last word on the scores, and gives the sentences that the report opens with."""
