"""Each job's settings, composed from those of its parts. The defaults are the `laptop` preset."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from raycap.cluster.settings import ClusterSettings, PoolSettings
from raycap.data.settings import SCENES, DataSettings, LabelSettings
from raycap.decoding.settings import LabelRule, SearchSettings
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
    TeacherSettings,
)
from raycap.runs.settings import CheckpointSettings
from raycap.settings import Share
from raycap.training.settings import (
    CompletionSettings,
    DecayedSchedule,
    LoopSchedule,
    PartialSchedule,
    Schedule,
)

DINOV2 = "facebook/dinov2-small"
Preset = Literal["smoke", "demo", "laptop", "paper"]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Names = Annotated[
    str | None, BeforeValidator(lambda names: ",".join(map(str, names)) if isinstance(names, list) else names)
]


class JobSettings(CaptionLossSettings, ClusterSettings, DataSettings):
    preset: Preset = "laptop"
    """The settings to start from. By default `demo` on the scenes, else RAYCAP_PRESET, else `paper` where
    the cluster has GPUs, else `laptop`."""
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
    """Cross-entropy pre-training of the captioner."""

    @model_validator(mode="after")
    def _attention_has_regions(self) -> Self:
        if self.captioner.kind == "updown" and self.backbone.grid == 1 and not self.backbone.features:
            raise ValueError("Up-Down needs regions; give --backbone.grid 4, or --backbone.features")
        return self


class PretrainSettings(JobSettings):
    gamma: Share = Field(default=1.0, description=CaptionLossSettings.model_fields["gamma"].description)
    baseline: Literal["mean", "greedy"] = "mean"
    """What a sample's reward is judged against: the image's other samples, or its greedy caption."""
    backbone: BackboneSettings = BackboneSettings(name=DINOV2)
    xe: DecayedSchedule = Field(
        default=DecayedSchedule(steps=2000, batch_size=64, learning_rate=3e-3),
        description=JobSettings.model_fields["xe"].description,
    )
    scst: DecayedSchedule = DecayedSchedule(steps=1000, batch_size=32, learning_rate=3e-4)
    """Self-critical training, after XE."""


class TurboSettings(LoopSettings, JobSettings):
    samples: int = Field(default=3, ge=2, description=CaptionLossSettings.model_fields["samples"].description)
    control: Literal["reward", "supervised"] = "reward"
    """The baseline captioner's loss: turbo's without alpha, or the caption loss alone as in the paper."""
    captioned: PositiveInt | None = None
    """Keep the captions of this many training images, and learn from all others as unlabelled photos."""
    unlabelled: str | None = None
    """A folder of more photos to learn from. With this or `captioned`, beta1 is 0.85 by default."""
    draws: Literal["pixels", "features"] = "pixels"
    """What closes the loop for unlabelled photos: the AttnGAN, or a linear map from a caption to features.
    `features` brings defaults of its own."""
    control_learning_rate: PositiveFloat | None = None
    """With unlabelled photos, the control's own: it has fewer photos, and overfits them sooner."""
    teacher: TeacherSettings = TeacherSettings()
    """What predicts a caption's reward, with --draws features."""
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
    def _networks_fit_the_loop(self) -> Self:
        if self.draws == "features":
            if not (self.captioned or self.unlabelled):
                raise ValueError(
                    "--draws features is for unlabelled photos; give --captioned or --unlabelled"
                )
            if self.backbone.features:
                raise ValueError("--draws features needs a backbone; leave out --backbone.features")
            if self.reward != "cider":
                raise ValueError("--draws features predicts CIDEr; leave out --reward")
            return self
        if self.backbone.features or self.backbone.grid > 1:
            raise ValueError(
                "the loop shows its captioner whole drawings; leave out --backbone.grid and .features"
            )
        if self.judging.judge in (self.backbone.name, self.judging.classifier):
            raise ValueError(
                f"training would see the judge, {self.judging.judge}; give another --judging.judge"
            )
        return self


class PS3Settings(PoolSettings, JobSettings):
    labelled: str | None = None
    """A second data set, used for its labels alone: Open Images, COCO instances, or a prepared one."""
    classes: Names = None
    """The labels to teach, such as Apple,Bird. In Open Images these and the classes below them."""
    hold_out: Names = None
    """Objects whose captions are hidden: `coco`, `flickr8k`, or words such as bike/bicycle,boat, where a
    slash joins synonyms. On the scenes it is `star` by default."""
    synonyms: str | None = None
    """A file with a group of synonyms on each line, such as `couch, sofa`."""
    start: str | None = None
    """A model folder with tied embeddings to start from, in place of XE. It brings its own backbone and
    captioner settings."""
    table: bool = False
    """Score all seven rows of the paper's Table 1, which takes a label predictor and a second captioner."""
    backbone: BackboneSettings = BackboneSettings(name=DINOV2)
    captioner: CaptionerSettings = CaptionerSettings(tied=True)
    labels: LabelSettings = LabelSettings()
    rule: LabelRule = LabelRule()
    completion: CompletionSettings = CompletionSettings()
    ps3: PartialSchedule = PartialSchedule(steps=800, batch_size=64, learning_rate=1.5e-3)
    """Training with completed labels, and its control."""
    predictor: DecayedSchedule = DecayedSchedule(steps=1000, batch_size=128, learning_rate=5e-3)
    """Training of the table's linear label predictor."""

    @property
    def class_names(self) -> list[str]:
        return [name.strip() for name in (self.classes or "").split(",") if name.strip()]

    @model_validator(mode="before")
    @classmethod
    def _scenes_hold_a_shape_out(cls, values: dict[str, Any]) -> dict[str, Any]:
        chosen = any(values.get(name) for name in ("hold_out", "labelled", "classes"))
        return values | {"hold_out": "star"} if values.get("data") == SCENES and not chosen else values

    @model_validator(mode="after")
    def _can_teach(self) -> Self:
        if not self.captioner.tied:
            raise ValueError("PS3 needs tied embeddings to say new words; leave out --captioner.tied")
        if self.completion.min_words > self.search.max_words:
            raise ValueError("--completion.min-words must not be above --search.max-words")
        if self.table and not self.hold_out:
            raise ValueError("--table compares with the hidden captions; give --hold-out too")
        return self
