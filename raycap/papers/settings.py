"""The settings of the papers' jobs. The defaults are the `laptop` preset."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from raycap.data.settings import SCENES
from raycap.engine.settings import DATA_PATH, DecayedSchedule, JobSettings, Schedule
from raycap.lstm.settings import (
    CONTRAST,
    DINOV2,
    BackboneSettings,
    CaptionerSettings,
    DrawingSettings,
    LstmJobSettings,
    LstmPs3Settings,
    Side,
    TextEncoderSettings,
    TiedSchedule,
    WordCompletionSettings,
    is_image_text_model,
)
from raycap.methods.settings import FILE, MODEL, LabelSettings, PseudoLabelSettings, RewardSettings
from raycap.models.hub import SIGLIP2
from raycap.papers.presets import FROZEN_PRESETS, PRESETS, PS3_PRESETS
from raycap.settings import Rate, Settings, Share, flatten
from raycap.vlm.settings import VlmJobSettings, VlmPs3Settings


def _joined_with_commas(names: object) -> object:
    """A config file may give as a list what an option gives as `Apple,Bird`."""
    if isinstance(names, list):
        return ",".join(str(name) for name in names)
    return names


Names = Annotated[str | None, BeforeValidator(_joined_with_commas)]
Distance = Literal["classes", "pixels", "damsm"]
LeftPicture = Literal["drawing", "shrunk", "photo"]

# Settings and groups that have an effect in one mode alone.
_FOR_SELF_CRITICAL = ("gamma", "reward", "samples")
_FOR_THE_PIXEL_LOOP = (
    "alpha",
    "left_sees",
    "picks_for_captioned",
    "beta1",
    "beta2",
    "control",
    "shrunk_share",
    "turbo.drawing_learning_rate",
)
_FOR_ATTNGAN = ("text_encoder", "drawing", "judging", "judges", "matching", "adversarial", "damsm", "gan")
_FOR_THE_SMALL_CAPTIONER = ("backbone", "captioner", "ps3.embedding_speed", "ps3.contrast")
_FOR_A_BASE = ("revision", "prompt", "picture_size", "lora", "anchor")


def _description(settings_class: type[Settings], name: str) -> str | None:
    """For a subclass that changes a setting's default, and keeps its `--help` text."""
    return settings_class.model_fields[name].description


class LoopSettings(Settings):
    beta1: Share = 0.5
    """Alpha's share of the supervised loss; the caption loss has the rest."""
    beta2: Share = 0.5
    """The share of the loop's feedback, alpha - r; the supervised loss has the rest."""
    alpha: Distance = "pixels"
    """How far a drawing is from its photo: by the pixels, a classifier's posteriors, or DAMSM's codes."""
    left_sees: LeftPicture = "drawing"
    """What the captioner learns from in the left step: the generator's drawing, as in the paper; the photo
    shrunk to that size, which is a perfect drawing; or the photo itself."""
    picks_for_captioned: bool = True
    """Whether captioned photos get pseudo-labels too. With unlabelled photos it is off by default, and the
    written captions keep the model's wording varied."""


class JudgingSettings(Settings):
    classifier: str | None = None
    """The frozen timm classifier inside alpha. By default the backbone, which saves a forward pass."""
    judge: str = "resnet18.a1_in1k"
    """A timm classifier that training never sees, for the Inception score and FID."""
    size: Side | None = 128
    """Drawings are enlarged to this size for the frozen networks. None means each network's own size."""


class JudgesSettings(Settings):
    text: Annotated[str | None, MODEL] = SIGLIP2
    """The SigLIP or CLIP model whose text side judges how well a written caption fits a photo, or `none`."""
    size: Side | None = 96
    """Photos are squashed to this size for that model. None means its own size, which is far slower."""
    drawings: NonNegativeInt = 4
    """How many drawings of a sentence are compared with a photo. With 0, drawings judge nothing."""
    held_out: Annotated[float, Field(ge=0, le=0.5)] = 0.2
    """The share of the captioned photos, up to 150, that sit out the pre-training to measure the judges."""

    @model_validator(mode="after")
    def _has_a_judge(self) -> Self:
        if not (self.text or self.drawings):
            raise ValueError("the loop needs a judge; give --judges.text a model, or --judges.drawings 4")
        return self


class MatchingSettings(Settings):
    gamma1: PositiveFloat = 4.0
    """Sharpness of a word's attention over the regions."""
    gamma2: PositiveFloat = 5.0
    """How far the best-matched word rules a caption's score."""
    gamma3: PositiveFloat = 10.0
    """Sharpness of the posterior over the batch."""
    weight: NonNegativeFloat = 1.0
    """Weight of the DAMSM loss in the generator's loss."""
    every: PositiveInt = 1
    """GAN pre-training adds the DAMSM loss on every n-th step alone, since it costs a backbone pass."""


class AdversarialSettings(Settings):
    loss: Literal["logistic", "hinge"] = "hinge"
    """AttnGAN's logistic loss, or the hinge loss, which is steadier in short runs."""
    weight: PositiveFloat = 10.0
    """Weight of the GAN, KL and layout terms in the generator's loss. Gradients through a frozen network are
    far larger than a discriminator's, and in a short run they drown it at a weight of 1."""
    kl_weight: NonNegativeFloat = 0.02
    """Weight of conditioning augmentation's KL divergence, beside the GAN term."""
    layout_weight: NonNegativeFloat = 5.0
    """Weight of a drawing's pixel distance from its photo, beside the GAN term. AttnGAN has no such term;
    it teaches a short run colours and outlines long before a discriminator can."""
    shift: Annotated[float, Field(ge=0, le=0.5)] = 0.125
    """Pictures are shifted by up to this share of a side before a discriminator sees them."""
    average_decay: Rate = 0.99
    """Decay of the generator's weight average, which is the model that draws in the end."""
    discriminator_speed: PositiveFloat = 1.0
    """The discriminators' learning rate, as a multiple of the generator's."""


class LoopSchedule(DecayedSchedule):
    drawing_learning_rate: PositiveFloat = 2e-4
    """The generator's learning rate; `learning_rate` is the captioner's."""
    unlabelled_ratio: PositiveInt = 6
    """How many unlabelled photos a batch has for each of its captioned ones."""


class CaptionLabelSettings(LabelSettings):
    source: Literal["auto", "objects", "captions"] = "auto"
    """What labels the images of `data`. `auto` takes their objects, or with `hold_out` and no labels anywhere
    the words of their captions."""
    words: Annotated[str | None, FILE] = None
    """A file of the caption words that are labels. By default the commonest content words."""
    count: PositiveInt = 471
    """How many of the commonest words are labels."""
    stems: bool = True
    """Any word with a familiar label's stem mentions it, beside its plural and its synonyms."""


class PaperSettings(RewardSettings, LstmJobSettings):
    @property
    def has_base(self) -> bool:
        return False

    @classmethod
    def of_preset(cls, preset: str, given: dict[str, Any]) -> dict[str, Any]:
        values = flatten(PRESETS[preset])
        if cls is PS3Settings:
            values |= flatten(PS3_PRESETS.get(preset, {}))
        has_frozen_drawing_model = given.get("draws", "pixels") != "pixels"
        if has_frozen_drawing_model:
            values |= flatten(FROZEN_PRESETS.get(preset, {}))
        return values


class EitherModelSettings(VlmJobSettings, PaperSettings):
    """Of a job that trains the small captioner, or with --base a pretrained model."""

    @property
    def has_base(self) -> bool:
        return bool(self.base)

    def unused(self) -> dict[str, tuple[str, ...]]:
        if self.base:
            return {"with a pretrained --base": _FOR_THE_SMALL_CAPTIONER}
        return {"without a pretrained --base": _FOR_A_BASE}

    @model_validator(mode="after")
    def _base_has_its_own_tower(self) -> Self:
        if self.base and self.backbone.features:
            raise ValueError("a pretrained --base makes its own features; leave out --backbone.features")
        return self


class PretrainSettings(EitherModelSettings):
    gamma: Share = Field(default=1.0, description=_description(RewardSettings, "gamma"))
    baseline: Literal["mean", "greedy"] = "mean"
    """What a sample's reward is judged against: the image's other samples, or its greedy caption."""
    backbone: BackboneSettings = BackboneSettings(name=DINOV2)
    xe: DecayedSchedule = Field(
        default=DecayedSchedule(steps=2000, batch_size=64, learning_rate=3e-3),
        description=_description(JobSettings, "xe"),
    )
    scst: DecayedSchedule = DecayedSchedule(steps=1000, batch_size=32, learning_rate=3e-4)
    """Self-critical training, after XE."""


class TurboSettings(LoopSettings, PaperSettings):
    samples: int = Field(default=3, ge=2, description=_description(RewardSettings, "samples"))
    control: Literal["reward", "supervised"] | None = None
    """Leave out the data's images without captions, and compare with a control that has no loop. Its loss
    is turbo's without alpha, or the caption loss alone as in the paper."""
    captioned: PositiveInt | None = None
    """Keep the captions of this many training images, and learn from all others as unlabelled photos. On
    the scenes it is 100 by default."""
    unlabelled: Annotated[str | None, DATA_PATH] = None
    """A folder of more photos to learn from. With any unlabelled photo, beta1 is 0.85 by default, and beta2
    is 0.1 in every preset but `paper`."""
    draws: Annotated[str, MODEL] = "pixels"
    """The drawing model. `pixels` trains an AttnGAN. The others are frozen, and bring defaults of their own:
    `features` for the backbone's, a SigLIP or CLIP model, or a text-to-image pipeline of diffusers."""
    picks: PseudoLabelSettings = PseudoLabelSettings(samples=24, temperature=0.9)
    """The proposals for each photo, and the votes on them."""
    shrunk_share: Share = 0.2
    """The share of photos that XE pre-training sees at a drawing's size."""
    text_encoder: TextEncoderSettings = TextEncoderSettings()
    drawing: DrawingSettings = DrawingSettings()
    judging: JudgingSettings = JudgingSettings()
    judges: JudgesSettings = JudgesSettings()
    matching: MatchingSettings = MatchingSettings(every=2)
    adversarial: AdversarialSettings = AdversarialSettings()
    damsm: DecayedSchedule = DecayedSchedule(steps=800, batch_size=48, learning_rate=2e-3)
    """Pre-training of DAMSM."""
    gan: Schedule = Schedule(steps=1200, batch_size=16, learning_rate=6e-4)
    """Pre-training of the generator and discriminators."""
    turbo: LoopSchedule = LoopSchedule(steps=150, batch_size=8, learning_rate=2e-3)
    """The loop, and its control. Its batch size counts the captioned photos."""

    @property
    def paints(self) -> bool:
        """Whether the job trains an AttnGAN, and has no frozen drawing model."""
        return self.draws == "pixels"

    @property
    def takes_bare(self) -> bool:
        """Whether the job learns from photos that have no caption."""
        if self.captioned or self.unlabelled:
            return True
        has_control_without_loop = self.control is not None and self.paints
        return not has_control_without_loop

    def unused(self) -> dict[str, tuple[str, ...]]:
        if not self.paints:
            return {"with a frozen drawing model": _FOR_SELF_CRITICAL + _FOR_THE_PIXEL_LOOP + _FOR_ATTNGAN}
        unused: dict[str, tuple[str, ...]] = {"where the judges are measured": ("picks.sharpness",)}
        if self.takes_bare:
            unused["with unlabelled photos"] = ("control",)
        return unused

    @model_validator(mode="after")
    def _networks_fit_the_loop(self) -> Self:
        if not self.paints:
            return self
        if is_image_text_model(self.backbone.name):
            raise ValueError("the pixel loop needs a timm or DINOv2 backbone; give one, or --draws features")
        if self.backbone.features or self.backbone.grid > 1:
            raise ValueError("the loop shows whole drawings; leave out --backbone.grid and .features")
        if self.judging.judge in (self.backbone.name, self.judging.classifier):
            raise ValueError(f"training would see the judge, {self.judging.judge}; change --judging.judge")
        return self


class ContrastedSchedule(TiedSchedule):
    contrast: NonNegativeFloat = CONTRAST
    """Weight of a loss, beside a completion's, for saying its new words of similar images that lack them."""


class PS3Settings(VlmPs3Settings, EitherModelSettings, LstmPs3Settings):
    labelled: Annotated[str | None, DATA_PATH] = None
    """A second data set, used for its labels alone: Open Images, COCO instances, or a prepared one."""
    classes: Names = None
    """The labels to teach, such as Apple,Bird. In Open Images these and the classes below them."""
    hold_out: Names = None
    """Objects whose captions are hidden: `coco`, `flickr8k`, or words such as bike/bicycle,boat, where a
    slash joins synonyms. On the scenes it is `star` by default."""
    captioner: CaptionerSettings = CaptionerSettings(tied=True)
    completion: WordCompletionSettings = WordCompletionSettings()
    labels: CaptionLabelSettings = CaptionLabelSettings()
    table: bool = False
    """Score all seven rows of the paper's Table 1, which takes a label predictor and a second captioner."""
    backbone: BackboneSettings = BackboneSettings(name=DINOV2)
    predictor: DecayedSchedule = DecayedSchedule(steps=1000, batch_size=128, learning_rate=5e-3)
    """Training of the table's linear label predictor."""

    ps3: ContrastedSchedule = ContrastedSchedule(**dict(LstmPs3Settings.model_fields["ps3"].default))
    """Training with completed labels, and its control."""

    @property
    def contrast(self) -> float:
        return self.ps3.contrast

    @property
    def class_names(self) -> list[str]:
        if not self.classes:
            return []
        names = [name.strip() for name in self.classes.split(",")]
        return [name for name in names if name]

    def unused(self) -> dict[str, tuple[str, ...]]:
        unused = super().unused()
        unused["in PS3"] = _FOR_SELF_CRITICAL
        if self.completion.mode == "offline":
            unused["in offline mode"] = ("completion.staleness",)
        else:
            unused["in online mode"] = ("completion.rounds",)
        if not self.table:
            unused["without --table"] = ("predictor",)
        return unused

    @model_validator(mode="before")
    @classmethod
    def _scenes_hold_a_shape_out(cls, values: dict[str, Any]) -> dict[str, Any]:
        says_what_to_teach = any(values.get(name) for name in ("hold_out", "labelled", "classes"))
        if values.get("data") == SCENES and not says_what_to_teach:
            return values | {"hold_out": "star"}
        return values

    @model_validator(mode="after")
    def _can_teach(self) -> Self:
        if not self.captioner.tied:
            raise ValueError("PS3 needs tied embeddings to say new words; leave out --captioner.tied")
        if self.table and not self.hold_out:
            raise ValueError("--table compares with the hidden captions; give --hold-out too")
        return self
