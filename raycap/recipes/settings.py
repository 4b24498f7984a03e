"""Each job's settings, composed from those of its parts. The defaults are the `laptop` preset."""

from typing import Literal, Self

from pydantic import Field, model_validator

from raycap.cluster.settings import ClusterSettings
from raycap.data.settings import DataSettings
from raycap.decoding.settings import SearchSettings
from raycap.models.settings import (
    BackboneSettings,
    CaptionerSettings,
    DrawingSettings,
    JudgingSettings,
    TextEncoderSettings,
)
from raycap.objectives.settings import (
    AdversarialSettings,
    CaptionLossSettings,
    LoopSettings,
    MatchingSettings,
)
from raycap.settings import Share
from raycap.training.settings import DecayedSchedule, LoopSchedule, Schedule

Preset = Literal["smoke", "demo", "laptop", "paper"]


class JobSettings(CaptionLossSettings, ClusterSettings, DataSettings):
    preset: Preset = "laptop"
    """The settings to start from. By default `demo` on the scenes, else RAYCAP_PRESET, else `paper` where
    the cluster has GPUs, else `laptop`."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Seeds the weights, the order of the data and all sampling."""
    java_metrics: bool = True
    """Add METEOR and SPICE to the scores, where they can run."""
    backbone: BackboneSettings = BackboneSettings()
    captioner: CaptionerSettings = CaptionerSettings()
    search: SearchSettings = SearchSettings(length_penalty=0.5)
    xe: DecayedSchedule = DecayedSchedule(steps=1200, batch_size=64, learning_rate=3e-3)
    """Cross-entropy pre-training of the captioner."""


class PretrainSettings(JobSettings):
    gamma: Share = Field(default=1.0, description=CaptionLossSettings.model_fields["gamma"].description)
    baseline: Literal["mean", "greedy"] = "mean"
    """What a sample's reward is judged against: the image's other samples, or its greedy caption."""
    scst: DecayedSchedule = DecayedSchedule(steps=600, batch_size=32, learning_rate=3e-4)
    """Self-critical training, after XE."""


class TurboSettings(LoopSettings, JobSettings):
    samples: int = Field(default=3, ge=2, description=CaptionLossSettings.model_fields["samples"].description)
    control: Literal["reward", "supervised"] = "reward"
    """The baseline captioner's loss: turbo's without alpha, or the caption loss alone as in the paper."""
    shrunk_share: Share = 0.2
    """The share of photos that XE pre-training sees at a drawing's size."""
    text_encoder: TextEncoderSettings = TextEncoderSettings()
    drawing: DrawingSettings = DrawingSettings()
    judging: JudgingSettings = JudgingSettings()
    matching: MatchingSettings = MatchingSettings(every=2)
    adversarial: AdversarialSettings = AdversarialSettings()
    damsm: DecayedSchedule = DecayedSchedule(steps=800, batch_size=48, learning_rate=2e-3)
    """Pre-training of DAMSM."""
    gan: Schedule = Schedule(steps=2000, batch_size=16, learning_rate=6e-4)
    """Pre-training of the generator and discriminators."""
    turbo: LoopSchedule = LoopSchedule(steps=150, batch_size=16, learning_rate=2e-4)
    """The loop, and its control. Each step updates each model twice."""

    @model_validator(mode="after")
    def _judge_is_a_stranger(self) -> Self:
        if self.judging.judge in (self.backbone.name, self.judging.classifier):
            raise ValueError(
                f"training would see the judge, {self.judging.judge}; give another --judging.judge"
            )
        return self
