"""A model's folder: `model.json` and `weights.safetensors`. Reading the first needs no torch."""

from collections.abc import Iterable
from typing import NamedTuple

from pydantic import Field, ValidationError

from raycap.decoding.settings import SearchSettings
from raycap.errors import InputError
from raycap.files import check_format, file_fingerprint, fingerprint, read_json
from raycap.locations import Location, location
from raycap.models.naming import Naming
from raycap.models.settings import (
    BackboneSettings,
    Base,
    CaptionerSettings,
    DrawingSettings,
    TextEncoderSettings,
)
from raycap.settings import Precision, Settings
from raycap.text.facts import Facts, Values
from raycap.text.phrases import named_in
from raycap.text.style import Style
from raycap.text.vocabulary import Vocabulary

FORMAT = 4
DESCRIPTION = "model.json"
WEIGHTS = "weights.safetensors"


class ModelConfig(Settings):
    """All that it takes to build a model's networks again. A captioner alone has no drawing parts."""

    backbone: BackboneSettings = BackboneSettings()
    captioner: CaptionerSettings = CaptionerSettings()
    search: SearchSettings
    precision: Precision
    text_encoder: TextEncoderSettings | None = None
    drawing: DrawingSettings | None = None
    channels: int | None = None
    """Of bottom-up features, which take the place of a backbone."""
    base: Base | None = None
    """A pretrained model, which takes the place of the backbone and the captioner."""
    names: dict[str, tuple[str, ...]] = Field(default={})
    """The labels that it was taught, each with the phrases that name it."""
    names_once: bool = False
    style: Style = Style()
    facts: Facts = Facts()
    naming: Naming | None = None
    """The names that its tagger decides on."""
    siglip: BackboneSettings | None = None
    """Whose embeddings a base's look-up and confidence read. A tagger has the same."""
    offers: tuple[str, ...] = ()
    """Captions of the user's, one of which a photo's prompt may offer."""

    @property
    def embedded_regions(self) -> int:
        """How many the look-up takes the mean of. A base's reads SigLIP's one."""
        return 1 if self.base else self.backbone.grid**2

    @property
    def needed_siglip(self) -> BackboneSettings | None:
        """Where a tagger or a look-up reads it, so that no other can take its place."""
        return self.siglip if self.naming or self.offers else None

    def instructions(self, facts: Iterable[Values]) -> list[str]:
        """The base's prompt for each photo."""
        return [self.facts.filled(self.base.prompt if self.base else "", own) for own in facts]

    def names_in(self, caption: str) -> list[str]:
        """As the user wrote them, where the model knows that."""
        written = {key: name.label for key, name in self.naming.names.items()} if self.naming else {}
        return [written.get(key, key) for key in dict.fromkeys(named_in(caption, self.names))]


def model_folder(folder: Location) -> Location:
    return folder / "model" if (folder / "model" / DESCRIPTION).is_file() else folder


def read_description(run: str | Location) -> tuple[ModelConfig, Vocabulary]:
    path = (folder := model_folder(location(run))) / DESCRIPTION
    if not path.is_file():
        raise InputError(f"{folder}: has no {DESCRIPTION}; give the `model` folder of a run.")
    description = read_json(path)
    try:
        check_format(path, description["format"], FORMAT)
        config, vocabulary = ModelConfig(**description["settings"]), Vocabulary(description["words"])
    except (KeyError, TypeError, ValidationError):
        raise InputError(f"{path}: does not describe a raycap model; restore it from the run.") from None
    if config.naming and not config.siglip:  # a description may name it under `naming` alone
        config = config.model_copy(update={"siglip": config.naming.encoder})
    return config, vocabulary


def fact_columns(model: str) -> tuple[str, ...]:
    """Of a run or its model. A pretrained model as it is has none."""
    is_ours = (model_folder(location(model)) / DESCRIPTION).is_file()
    return read_description(model)[0].facts.columns if is_ours else ()


class StoredModel(NamedTuple):
    folder: str
    version: str
    """Changes with its weights or its description."""

    @classmethod
    def of(cls, run: str) -> "StoredModel":
        folder = model_folder(location(run))
        files = [file_fingerprint(folder / name) for name in (DESCRIPTION, WEIGHTS)]
        return cls(str(folder), fingerprint(files))
