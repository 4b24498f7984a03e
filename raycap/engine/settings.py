"""The settings that every job has."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from raycap.cluster.settings import ClusterSettings
from raycap.data.settings import DataSettings
from raycap.decoding.settings import SearchSettings
from raycap.models.settings import BackboneSettings, Base, CaptionerSettings
from raycap.objectives.settings import CaptionLossSettings
from raycap.runs.settings import CheckpointSettings
from raycap.training.settings import DecayedSchedule

Seed = Annotated[int, Field(ge=0, lt=2**32)]


class JobSettings(CaptionLossSettings, ClusterSettings, DataSettings):
    preset: Literal["smoke", "demo", "laptop", "paper"] = "laptop"
    """The settings to start from. `smoke` is a few steps on a few photos. By default `demo` on the scenes,
    else RAYCAP_PRESET, else `laptop`; the papers' jobs take `paper` for data of COCO's size on GPUs."""
    seed: Seed = 0
    """Seeds the weights, the order of the data and all sampling."""
    pretraining_seed: Seed | None = None
    """In place of `seed` for the stages that others start from, so that runs with several seeds share
    them."""
    java_metrics: bool = True
    """Add METEOR and SPICE to the scores, where they can run."""
    checkpoints: CheckpointSettings = CheckpointSettings()
    backbone: BackboneSettings = BackboneSettings()
    captioner: CaptionerSettings = CaptionerSettings()
    search: SearchSettings = SearchSettings(length_penalty=0.5)
    xe: DecayedSchedule = DecayedSchedule(steps=1200, batch_size=64, learning_rate=3e-3)
    """Cross-entropy training on the captions."""

    @property
    def pretrained(self) -> Base | None:
        """The model that the captioner is an adapter on."""
        return None

    def unused(self) -> dict[str, tuple[str, ...]]:
        """The settings and groups that do nothing in the chosen mode, by the reason."""
        return {}

    @model_validator(mode="after")
    def _attention_has_regions(self) -> Self:
        if self.captioner.kind == "updown" and self.backbone.grid == 1 and not self.backbone.features:
            raise ValueError("Up-Down needs regions; give --backbone.grid 4, or --backbone.features")
        return self
