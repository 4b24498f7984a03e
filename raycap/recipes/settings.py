"""Each job's settings, composed from those of its parts. The defaults are the `laptop` preset."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from raycap.cluster.settings import PoolSettings
from raycap.data.settings import SCENES, LabelSettings
from raycap.decoding.settings import LabelRule
from raycap.engine.settings import JobSettings as JobSettings
from raycap.models.settings import (
    DEFAULT_BASE,
    DEFAULT_PROMPT,
    SIGLIP,
    BackboneSettings,
    Base,
    CaptionerSettings,
    DrawingSettings,
    JudgingSettings,
    LoraSettings,
    TextEncoderSettings,
)
from raycap.objectives.settings import (
    AdversarialSettings,
    CaptionLossSettings,
    LoopSettings,
    MatchingSettings,
    TeacherSettings,
)
from raycap.settings import Share
from raycap.training.settings import (
    CompletionSettings,
    DecayedSchedule,
    LoopSchedule,
    PartialSchedule,
    PickSchedule,
    Schedule,
)

DINOV2 = "facebook/dinov2-small"
Names = Annotated[
    str | None, BeforeValidator(lambda names: ",".join(map(str, names)) if isinstance(names, list) else names)
]
_SELF_CRITICAL = ("gamma", "reward", "samples")
_PIXELS = ("alpha", "left_sees", "beta1", "beta2", "control", "shrunk_share", "turbo.drawing_learning_rate")
_DRAWING_NETWORKS = ("text_encoder", "drawing", "judging", "matching", "adversarial", "damsm", "gan")


class BaseModelSettings(JobSettings):
    base: str | None = None
    """A pretrained image-to-text model to fine-tune with LoRA: a name on the Hugging Face hub, or a folder.
    `none` trains the small captioner from scratch."""
    revision: str | None = None
    """The base's commit on the hub. By default a fixed one for the default base, and else the newest."""
    prompt: str = DEFAULT_PROMPT
    """The instruction that the base gets with each photo."""
    lora: LoraSettings = LoraSettings()

    @property
    def pretrained(self) -> Base | None:
        return (
            Base(name=self.base, revision=self.revision, prompt=self.prompt, lora=self.lora)
            if self.base
            else None
        )

    def unused(self) -> dict[str, tuple[str, ...]]:
        if self.base:
            return {"with a pretrained --base": ("backbone", "captioner", "ps3.embedding_speed")}
        return {"without a pretrained --base": ("revision", "prompt", "lora", "anchor")}

    @model_validator(mode="after")
    def _base_has_its_own_tower(self) -> Self:
        if self.base and self.backbone.features:
            raise ValueError("a pretrained --base makes its own features; leave out --backbone.features")
        return self


class LabelTeachingSettings(PoolSettings, BaseModelSettings):
    start: str | None = None
    """A run or model to go on from. It brings its own base, or backbone and captioner settings."""
    synonyms: str | None = None
    """A file with a group of synonyms on each line, such as `couch, sofa`."""
    wording: str | None = None
    """A file that says how labels are worded, with lines such as `tenniscourt, tennis court`."""
    anchor: Share = 0.8
    """While a pretrained base learns labels, the share of the captioned photos' loss that holds it to what
    it wrote before. The rest is cross-entropy."""
    names_once: bool = True
    """Keep the small captioner from naming a new label twice in one caption."""
    captioner: CaptionerSettings = CaptionerSettings(tied=True)
    labels: LabelSettings = LabelSettings()
    rule: LabelRule = LabelRule()
    completion: CompletionSettings = CompletionSettings()
    ps3: PartialSchedule = PartialSchedule(steps=800, batch_size=64, learning_rate=1.5e-3)
    """Training with completed labels, and its control."""

    @model_validator(mode="after")
    def _completions_fit(self) -> Self:
        if self.completion.min_words > self.search.max_words:
            raise ValueError("--completion.min-words must not be above --search.max-words")
        return self


class TrainSettings(LabelTeachingSettings):
    data: tuple[str, ...] = ()  # type: ignore[assignment]
    """Photos with captions, labels or neither: a folder, a table, or a published or prepared data set. May
    be given several times. By default RAYCAP_DATA, or the built-in scenes."""
    labelled: tuple[str, ...] = ()
    """More photos, used for their labels alone. May be given several times."""
    unlabelled: tuple[str, ...] = ()
    """More photos, used as they are. May be given several times."""
    base: str | None = Field(
        default=DEFAULT_BASE, description=BaseModelSettings.model_fields["base"].description
    )
    learn_from: str | None = None
    """A run whose model captions the photos that have no caption, naming their labels. The new model learns
    from those captions too."""
    trusted_share: float = Field(default=0.75, gt=0, le=1)
    """With --learn-from, the share of its captions to learn from. Those of lowest confidence are dropped."""
    no_control: bool = False
    """Train the model alone, and not the controls that show what each kind of photo added."""
    max_validation: PositiveInt | None = None
    """Score on at most this many captioned photos, and as many labelled ones, of each data set. By default
    256 with a pretrained base, and 5,000 without."""
    backbone: BackboneSettings = BackboneSettings(name=SIGLIP)
    gamma: Share = Field(default=1.0, description=CaptionLossSettings.model_fields["gamma"].description)
    teacher: TeacherSettings = TeacherSettings()
    """What predicts a caption's reward on an unlabelled photo."""
    loop: DecayedSchedule = DecayedSchedule(steps=1000, batch_size=32, learning_rate=3e-4)
    """Self-critical training, with the unlabelled photos. A base has it only with --draws."""
    draws: str = "features"
    """What closes the loop for unlabelled photos. `features` predicts the small captioner's CIDEr. A SigLIP
    or CLIP model, from the hub or a folder, also rewards a caption for finding its photo, and serves a base
    too."""
    pick: bool = False
    """Learn from unlabelled photos by picking the best of the model's own captions for each. On by default
    where it can be: for the small captioner on SigLIP or CLIP, with no labels to teach."""
    picks: PickSchedule = PickSchedule(steps=600, batch_size=64, learning_rate=1.5e-3)
    """Each round of training on those captions, after self-critical training."""

    @property
    def matcher(self) -> str | None:
        return None if self.draws == "features" or self.learn_from else self.draws

    def unused(self) -> dict[str, tuple[str, ...]]:
        unused = super().unused() | {
            "in raycap train": ("reward", "labels.source", "labels.words", "labels.count", "labels.stems")
        }
        if not self.pick:
            unused["without --pick"] = ("picks",)
        if self.base:
            unused["with a pretrained --base"] += ("gamma", "teacher")
            unused["with a pretrained --base and no --draws"] = () if self.matcher else ("samples", "loop")
        if self.learn_from:
            return unused | {
                "with --learn-from": (
                    *_SELF_CRITICAL,
                    "teacher",
                    "loop",
                    "draws",
                    "ps3",
                    "rule",
                    "completion",
                    "anchor",
                )
            }
        return unused | {"without --learn-from": ("trusted_share",)}


class PretrainSettings(BaseModelSettings):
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

    def unused(self) -> dict[str, tuple[str, ...]]:
        if self.draws == "features":
            return {"with --draws features": (*_PIXELS, *_DRAWING_NETWORKS)}
        unused: dict[str, tuple[str, ...]] = {"with --draws pixels": ("teacher",)}
        if self.captioned or self.unlabelled:
            return unused | {
                "with unlabelled photos": ("beta2", "control", "left_sees", "turbo.drawing_learning_rate")
            }
        return unused | {"without unlabelled photos": ("control_learning_rate",)}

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
        if "/" in self.backbone.name and not self.backbone.name.startswith("facebook/dinov2"):
            raise ValueError("the pixel loop needs a timm or DINOv2 backbone; give one, or --draws features")
        if self.backbone.features or self.backbone.grid > 1:
            raise ValueError(
                "the loop shows its captioner whole drawings; leave out --backbone.grid and .features"
            )
        if self.judging.judge in (self.backbone.name, self.judging.classifier):
            raise ValueError(
                f"training would see the judge, {self.judging.judge}; give another --judging.judge"
            )
        return self


class PS3Settings(LabelTeachingSettings):
    labelled: str | None = None
    """A second data set, used for its labels alone: Open Images, COCO instances, or a prepared one."""
    classes: Names = None
    """The labels to teach, such as Apple,Bird. In Open Images these and the classes below them."""
    hold_out: Names = None
    """Objects whose captions are hidden: `coco`, `flickr8k`, or words such as bike/bicycle,boat, where a
    slash joins synonyms. On the scenes it is `star` by default."""
    table: bool = False
    """Score all seven rows of the paper's Table 1, which takes a label predictor and a second captioner."""
    backbone: BackboneSettings = BackboneSettings(name=DINOV2)
    predictor: DecayedSchedule = DecayedSchedule(steps=1000, batch_size=128, learning_rate=5e-3)
    """Training of the table's linear label predictor."""

    @property
    def class_names(self) -> list[str]:
        return [name.strip() for name in (self.classes or "").split(",") if name.strip()]

    def unused(self) -> dict[str, tuple[str, ...]]:
        offline = self.completion.mode == "offline"
        unused = super().unused() | {"in PS3": _SELF_CRITICAL}
        unused[f"in {self.completion.mode} mode"] = (
            "completion.staleness" if offline else "completion.rounds",
        )
        return unused if self.table else unused | {"without --table": ("predictor",)}

    @model_validator(mode="before")
    @classmethod
    def _scenes_hold_a_shape_out(cls, values: dict[str, Any]) -> dict[str, Any]:
        chosen = any(values.get(name) for name in ("hold_out", "labelled", "classes"))
        return values | {"hold_out": "star"} if values.get("data") == SCENES and not chosen else values

    @model_validator(mode="after")
    def _can_teach(self) -> Self:
        if not self.captioner.tied:
            raise ValueError("PS3 needs tied embeddings to say new words; leave out --captioner.tied")
        if self.table and not self.hold_out:
            raise ValueError("--table compares with the hidden captions; give --hold-out too")
        return self
