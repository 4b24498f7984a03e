"""The settings of each method, and those that both recipes of `raycap train` have.

They are apart from the methods, so that --help needs no torch.
"""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from raycap.cluster.slots import PoolSettings
from raycap.data.settings import SCENES
from raycap.decoding.settings import BeamSize, LabelRule
from raycap.engine.settings import DATA_PATH, DecayedSchedule, JobSettings
from raycap.models.hub import absolute_if_folder
from raycap.settings import NamesAPath, Settings, Share

FILE = NamesAPath()
RUN = NamesAPath(is_read_by_workers=True)
MODEL = NamesAPath(absolute_if_folder, is_read_by_workers=True)
"""A name on the hub, or a folder."""
OWN_FEATURES = "features"
"""As the drawing model, it stands for the encoder that the run has already."""
_SMOKE_PHOTOS = 24


class PartialSchedule(DecayedSchedule):
    partial_share: Annotated[float, Field(gt=0, lt=1)] = 0.09
    """The share of each batch that has labels alone."""
    balance: bool = True
    """Show images of rare new labels up to 8 times as often, so that each label gets a like share."""

    @property
    def partial_size(self) -> int:
        return max(round(self.batch_size * self.partial_share), 1)

    @property
    def captioned_size(self) -> int:
        return max(self.batch_size - self.partial_size, 1)


class CompletionSettings(Settings):
    mode: Literal["online", "offline"] = "online"
    """Complete each batch as it comes, or all partial captions at the start of each round of EM."""
    rounds: PositiveInt = 3
    """Rounds of offline EM. They share the stage's steps."""
    staleness: NonNegativeInt = 8
    """The most updates by which the weights behind an actor's completion may lag the trainer's."""
    noise: NonNegativeFloat = 0.75
    """Scale of the Gumbel noise in the search. With none, a model that learns from its own likeliest captions
    soon writes one sentence for all images."""
    beam_size: BeamSize = 2
    """Hypotheses kept for each state of an automaton."""
    min_words: NonNegativeInt = 9
    """The shortest completion. Short ones teach the model to be terse."""
    block_repeats: bool = True
    """Keep repeated words and pairs of words out of completions, where they would feed on themselves."""


class SelfCriticalSettings(Settings):
    gamma: Share = 0.0
    """The self-critical share of the caption loss: gamma L_RL + (1 - gamma) L_XE."""
    samples: Annotated[int, Field(ge=2)] = 5
    """Captions sampled for each image in a policy gradient."""


class RewardSettings(SelfCriticalSettings):
    reward: Literal["cider", "bleu"] = "cider"
    """The reward for a sampled caption: CIDEr-D or BLEU-4."""


class PseudoLabelSettings(Settings):
    samples: Annotated[int, Field(ge=2, le=1000)] = 24
    """Captions proposed for each photo."""
    temperature: Annotated[float, Field(ge=0.3, le=3)] = 0.8
    """Of the proposals. Higher, they have more stray words, and more that the model has not learnt to see."""
    kept: PositiveInt = 2
    """How many of them the model learns from."""
    sharpness: PositiveFloat = 60.0
    """How far the captions whose embeddings fit a photo best outvote the others."""
    jury: PositiveInt = 10_000
    """About how many written captions vote, at most. Time grows with their number."""

    @model_validator(mode="after")
    def _some_are_left_out(self) -> Self:
        if self.kept >= self.samples:
            raise ValueError("kept must be below samples")
        return self


class PseudoLabelSchedule(PseudoLabelSettings, DecayedSchedule):
    rounds: Annotated[int, Field(ge=1, le=20)] = 2
    """Each takes its proposals from the model that the last one left, and has all the steps."""


class LabelSettings(Settings):
    rare_below: PositiveInt = 20
    """A label is new if the captions of fewer photos mention it."""


class LabelTeachingSettings(PoolSettings, JobSettings):
    """Of a job with a PS3 stage."""

    start: Annotated[str | None, RUN] = None
    """A run or model to go on from. It brings its own base, or backbone and captioner settings."""
    synonyms: Annotated[str | None, FILE] = None
    """A file with a group of synonyms on each line, such as `couch, sofa`."""
    wording: Annotated[str | None, FILE] = None
    """A file that says how labels are worded, with lines such as `tenniscourt, tennis court`."""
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
    data: Annotated[tuple[str, ...], DATA_PATH] = ()  # type: ignore[assignment]
    """Photos with captions, labels or neither: a folder, a table, or a published or prepared data set. May
    be given several times. By default RAYCAP_DATA, or with no other input the built-in scenes."""
    labelled: Annotated[tuple[str, ...], DATA_PATH] = ()
    """More photos, used for their labels alone. May be given several times."""
    unlabelled: Annotated[tuple[str, ...], DATA_PATH] = ()
    """More photos, used as they are. May be given several times."""
    learn_from: Annotated[str | None, NamesAPath(is_read_by_workers=True, unless="server")] = None
    """A run whose model captions the photos that have no caption, naming their labels. The new model learns
    from those captions too. With --server, the name of a model there."""
    trusted_share: float = Field(default=0.75, gt=0, le=1)
    """With --learn-from RUN, the share of its captions to learn from. The least confident are dropped."""
    no_control: bool = False
    """Train the model alone, and not the controls that show what each kind of photo added."""
    max_validation: PositiveInt | None = None
    """Score on at most this many captioned photos, and as many labelled ones. By default 256 with a
    pretrained base, and 5,000 without."""
    draws: Annotated[str, MODEL] = OWN_FEATURES
    """The loop's drawing model: a SigLIP or CLIP model, or a text-to-image pipeline of diffusers, from the
    hub or a folder. `features` takes the SigLIP that the run has already."""
    pick: bool = False
    """Learn from unlabelled photos in the loop. On by default for the small captioner, and with --draws."""
    picks: PseudoLabelSchedule = PseudoLabelSchedule(steps=600, batch_size=64, learning_rate=1.5e-3)
    """Each round of the loop."""

    @property
    def teacher_run(self) -> str | None:
        """What --learn-from names, where that is a run."""
        return self.learn_from

    @classmethod
    def of_preset(cls, preset: str, given: dict[str, Any]) -> dict[str, Any]:
        """Little, since the data sizes the schedules."""
        values: dict[str, Any] = {}
        if preset in ("smoke", "demo"):
            values["java_metrics"] = False
        if preset == "smoke":
            values["max_images"] = _SMOKE_PHOTOS
        return values

    @classmethod
    def sized_by_the_data(cls) -> Collection[str]:
        """The names of the settings whose defaults follow the data, for --help."""
        return ()

    @classmethod
    def default_data(cls, given: dict[str, Any]) -> Any:
        data = super().default_data(given)
        has_other_input = any(given.get(name) for name in ("unlabelled", "learn_from", "start"))
        if given.get("labelled") or (has_other_input and data == SCENES):
            return ()
        return data

    def unused(self) -> dict[str, tuple[str, ...]]:
        unused: dict[str, tuple[str, ...]] = {}
        if not self.pick:
            unused["without --pick"] = ("picks",)
        if self.learn_from:
            unused["with --learn-from"] = ("ps3", "rule", "completion")
        else:
            unused["without --learn-from"] = ("trusted_share",)
        return unused
