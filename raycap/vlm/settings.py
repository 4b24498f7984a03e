"""The settings of a job on a pretrained base, and the defaults that follow the size of the data."""

from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from raycap.data.settings import SCENES
from raycap.decoding.settings import SearchSettings
from raycap.engine.settings import JobSettings
from raycap.methods.settings import FILE, MODEL, LabelTeachingSettings, TrainSettings
from raycap.methods.sizes import Sizes, clamped
from raycap.methods.start import base_named
from raycap.models.hub import SIGLIP2, HubModel
from raycap.server.settings import ServerSettings
from raycap.settings import Settings, Share

DEFAULT_BASE = "HuggingFaceTB/SmolVLM-256M-Instruct"
GPU_BASE = "HuggingFaceTB/SmolVLM-500M-Instruct"
DEFAULT_PROMPT = "Describe the image in one short sentence."
DEFAULT_SEARCH = SearchSettings(beam_size=3, max_words=40)

_SCENES_BY_DEFAULT = 60
# With fewer captions or completions than these, batches are halved.
# The least number of steps would otherwise pass over each one many times.
_FEW_CAPTIONS = 30
_FEW_COMPLETIONS = 60
_ENOUGH_FOR_TWO_PASSES = 200


class LoraSettings(Settings):
    rank: Annotated[int, Field(ge=1, le=512)] = 8
    """Rank of the adapter on each linear layer of the base's text model."""
    alpha: PositiveInt = 16
    """The adapter's output is scaled by alpha / rank."""


class Base(HubModel):
    """A pretrained image-text-to-text model, and how it is asked for a caption."""

    prompt: str = DEFAULT_PROMPT
    lora: LoraSettings = LoraSettings()
    picture_size: int = 0
    """The longest side at which it sees a photo. With 0 it sees one picture of its own size."""


class VlmJobSettings(JobSettings):
    """Of any job that can train a base."""

    base: Annotated[str | None, MODEL, BeforeValidator(base_named)] = None
    """A pretrained image-to-text model to fine-tune with LoRA: a name on the Hugging Face hub, or a folder.
    `none` trains the small captioner from scratch."""
    revision: str | None = None
    """The base's commit on the hub. By default a fixed one for the default base, and else the newest."""
    prompt: str = DEFAULT_PROMPT
    """The instruction that the base gets with each photo. In `raycap train`, {place} stands for the
    photo's cell in that column of your table."""
    picture_size: Annotated[int, Field(ge=64, le=2048)] | Literal[0] | None = None
    """The longest side, in pixels, at which the base sees a photo. More gives it more tiles or tokens, for
    labels and small print, and costs as much more. By default one picture of the base's own size, or 768."""
    lora: LoraSettings = LoraSettings()

    @property
    def pretrained(self) -> Base:
        assert self.base
        return Base(
            name=self.base,
            revision=self.revision,
            prompt=self.prompt,
            lora=self.lora,
            picture_size=self.picture_size or 0,
        )


class VlmPs3Settings(VlmJobSettings, LabelTeachingSettings):
    """Of any job that can teach a base labels."""

    anchor: Share = 0.8
    """While a pretrained base learns labels, the share of the captioned photos' loss that holds it to what
    it wrote before. The rest is cross-entropy."""


class VlmSettings(ServerSettings, TrainSettings, VlmPs3Settings):
    """Of `raycap train`, by default."""

    base: Annotated[str, MODEL] = DEFAULT_BASE
    """A pretrained image-to-text model to fine-tune with LoRA: a name on the Hugging Face hub, or a folder.
    On GPUs the default is the 500M model. `none` trains the small captioner from scratch."""
    names: Annotated[str | None, FILE] = None
    """A file with a name on each line. They need no labelled photo."""
    attributes: str | None = None
    """Columns of your table whose values repeat, with commas between them: type,colour. The model learns
    to read them from a photo."""
    template: str | None = None
    """The form of every caption: text, {column}, and {*} for what the model writes. A part in [ ] falls
    away where its value is unknown."""
    max_characters: PositiveInt | None = None
    """A caption ends whole within this limit."""
    tagger: Annotated[str, MODEL] = SIGLIP2
    """The SigLIP model, from the hub or a folder, by whose embeddings a photo gets its names, the
    captions of similar photos, and its confidence."""
    budget: PositiveInt = 1000
    """With --server, the most photos that are sent there. They are chosen to cover your photos."""

    @property
    def teacher_run(self) -> str | None:
        return None if self.server else self.learn_from

    @property
    def attribute_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, map(str.strip, (self.attributes or "").split(",")))))

    @classmethod
    def of_preset(cls, preset: str, given: dict[str, Any]) -> dict[str, Any]:
        values = super().of_preset(preset, given)
        if given["data"] in (SCENES, [SCENES]):
            values.setdefault("max_images", _SCENES_BY_DEFAULT)
        return values

    @classmethod
    def sized_by_the_data(cls) -> Collection[str]:
        return sized_settings(Sizes(captioned=1)).keys()

    def unused(self) -> dict[str, tuple[str, ...]]:
        unused = super().unused() | {"with a pretrained --base": ("rule",)}
        if self.learn_from:
            unused["with --learn-from"] += ("anchor",)
        if self.server:
            unused["with --server"] = ("trusted_share",)
        else:
            unused["without --server"] = ("budget", "server_requests", "server_pictures")
        return unused


def sized_settings(sizes: Sizes, completed: int | None = None) -> dict[str, Any]:
    """By dotted name. Two passes over many captions teach a base their style, and a few need more.

    Where a tagger learns the names, `completed` says how many labelled photos teach how names are used.
    """
    has_few = sizes.captions < _ENOUGH_FOR_TWO_PASSES
    batch_size = 2 if sizes.captions < _FEW_CAPTIONS else clamped(sizes.captioned / 500, 4, 32)

    fewest_ps3_steps = 80 if completed is None else 30
    completed = sizes.labelled if completed is None else completed
    ps3_batch_size = 4 if completed < _FEW_COMPLETIONS else clamped(completed / 250, 8, 32)
    labelled_share = 0.75

    return {
        "actors": 0,  # between offline rounds the trainers have nothing else to do
        "captions_per_image": min(sizes.captions_each, 5),
        "search.beam_size": DEFAULT_SEARCH.beam_size,
        "search.length_penalty": DEFAULT_SEARCH.length_penalty,
        "search.max_words": DEFAULT_SEARCH.max_words,
        "xe.steps": clamped(2 * sizes.captioned / batch_size, 48 if has_few else 30, 8000),
        "xe.batch_size": batch_size,
        "xe.learning_rate": 8e-4 if has_few else 4e-4,
        "xe.weight_decay": 0.0,
        "picks.steps": clamped(sizes.unlabelled / batch_size, 20, 4000),
        "picks.batch_size": batch_size,
        "picks.learning_rate": 1e-4,
        "picks.weight_decay": 0.0,
        "picks.rounds": 1,  # a base takes long for each proposal
        "picks.samples": 8,
        "picks.kept": 1,
        "ps3.steps": clamped(2 * completed / (labelled_share * ps3_batch_size), fewest_ps3_steps, 8000),
        "ps3.batch_size": ps3_batch_size,
        "ps3.learning_rate": 6e-4,
        "ps3.weight_decay": 0.0,
        "ps3.partial_share": labelled_share,
        "rule.drawn": 1,
        "rule.mentioned": 1,
        "rule.forbid_absent": False,
        "completion.mode": "offline",
        "completion.rounds": 1,
        "completion.noise": 0.0,
        "completion.min_words": min(sizes.usual_words, 10),
        "completion.block_repeats": False,
    }
