"""The sizes of the networks."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from raycap.decoding.settings import SearchSettings
from raycap.settings import Rate, Settings, Share

Side = Annotated[int, Field(ge=32, le=1024)]
HUB = "hub:"
DEFAULT_VECTORS = f"{HUB}sentence-transformers/all-MiniLM-L6-v2"

DEFAULT_BASE = "HuggingFaceTB/SmolVLM-256M-Instruct"
GPU_BASE = "HuggingFaceTB/SmolVLM-500M-Instruct"
SIGLIP = "google/siglip-base-patch16-224"
SIGLIP2 = "google/siglip2-base-patch16-224"
DINOV2 = "facebook/dinov2-small"
DINOV2_SIZES = {f"facebook/dinov2-{size}": size for size in ("small", "base", "large")}
DEFAULT_PROMPT = "Describe the image in one short sentence."
BASE_SEARCH = SearchSettings(beam_size=3, max_words=40)


def is_image_text_model(name: str) -> bool:
    """timm's names have no slash."""
    return "/" in name and name not in DINOV2_SIZES


class BackboneSettings(Settings):
    name: str = "resnet50.a1_in1k"
    """The frozen network for image features: a timm model; facebook/dinov2-small, -base or -large; or a
    SigLIP or CLIP model from the hub or a folder."""
    revision: str | None = None
    """The hub's commit of a SigLIP or CLIP backbone. By default a fixed one, or else the newest."""
    size: Side = 224
    """Photos are squashed to this many pixels a side."""
    pretrained: bool = True
    """False gives every frozen network seeded random weights, to try an architecture without a download."""
    grid: Annotated[int, Field(ge=1, le=32)] = 1
    """Regions a side that the backbone's map is pooled to. Up-Down needs more than 1."""
    features: str | None = None
    """Bottom-up features to use in place of a backbone: a TSV file, or a folder of TSV or npz files."""


class CaptionerSettings(Settings):
    kind: Literal["lstm", "updown"] = "lstm"
    """One LSTM on the pooled image, or Up-Down, which attends to regions."""
    embedding: PositiveInt = 256
    """Width of the word embeddings. Pre-trained vectors set their own."""
    hidden: PositiveInt = 256
    """Units of each LSTM."""
    attention: PositiveInt = 128
    """Width of Up-Down's attention layer."""
    dropout: Rate = 0.25
    """Dropout on the LSTM's input and output."""
    feature_dropout: Rate = 0.3
    """Dropout on the image features."""
    min_count: PositiveInt = 5
    """The vocabulary keeps words seen this often in the training captions."""
    vectors: str | None = None
    """What the word embeddings start from: GloVe or word2vec text files, or `hub:` and a language model.
    Several, with commas between them, are joined."""
    tied: bool = False
    """Use frozen pre-trained embeddings for the output too, so that new words can be added later. Without
    `vectors` they come from all-MiniLM-L6-v2."""

    @property
    def vector_sources(self) -> list[str]:
        if not self.vectors:
            return [DEFAULT_VECTORS] if self.tied else []
        return split_sources(self.vectors)


class LoraSettings(Settings):
    rank: Annotated[int, Field(ge=1, le=512)] = 8
    """Rank of the adapter on each linear layer of the base's text model."""
    alpha: PositiveInt = 16
    """The adapter's output is scaled by alpha / rank."""


class Base(Settings):
    """A pretrained image-to-text model, and how it is asked for a caption."""

    name: str
    """On the Hugging Face hub, or a folder."""
    revision: str | None = None
    """The hub's commit, or a hash of the folder's weights."""
    prompt: str = DEFAULT_PROMPT
    lora: LoraSettings = LoraSettings()
    picture_size: int = 0
    """The longest side at which it sees a photo. With 0 it sees one picture of its own size."""


def split_sources(text: str) -> list[str]:
    """A file whose name holds a comma stays whole."""
    return [text] if Path(text).expanduser().exists() else [part.strip() for part in text.split(",")]


class TextEncoderSettings(Settings):
    embedding: PositiveInt = 128
    """Width of DAMSM's word embeddings."""
    width: Annotated[int, Field(gt=0, multiple_of=2)] = 128
    """Width of the space that words and image regions share."""
    dropout: Rate = 0.3
    """Dropout on DAMSM's word embeddings and regions."""


class DrawingSettings(Settings):
    size: Annotated[int, Field(ge=8, le=1024)] = 64
    """Pixels a side of the last stage's drawings; a power of two."""
    stages: PositiveInt = 2
    """Generator stages. Each doubles the size and has its own discriminator."""
    width: PositiveInt = 16
    """Channels of the generator's hidden image."""
    noise: PositiveInt = 16
    """Width of the noise vector."""
    condition: PositiveInt = 100
    """Width of the augmented sentence vector."""
    condition_noise: Share = 0.1
    """Scales conditioning augmentation's noise, which at AttnGAN's 1 hides the sentence for a long time."""
    residual_blocks: NonNegativeInt = 1
    """Residual blocks in each refinement stage."""
    discriminator_width: PositiveInt = 24
    """Channels of each discriminator's first layer."""
    spectral_norm: bool = True
    """Spectral norm in the discriminators, in place of AttnGAN's batch norm."""

    @property
    def sizes(self) -> list[int]:
        return [self.size >> halvings for halvings in reversed(range(self.stages))]

    @model_validator(mode="after")
    def _stages_fit(self) -> Self:
        if self.size.bit_count() != 1 or self.size >> (self.stages - 1) < 8:
            raise ValueError("size must be a power of two that leaves the first stage 8 pixels or more")
        return self


class JudgingSettings(Settings):
    classifier: str | None = None
    """The frozen timm classifier inside alpha. By default the backbone, which saves a forward pass."""
    judge: str = "resnet18.a1_in1k"
    """A timm classifier that training never sees, for the Inception score and FID."""
    size: Side | None = 128
    """Drawings are enlarged to this size for the frozen networks. None means each network's own size."""
