"""The settings of `raycap caption`, `choose` and `draw`, which train nothing."""

from argparse import ArgumentTypeError
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from raycap.cli.arguments import Argument, Count, Device, FileName, Positional, positive
from raycap.data.record import Records
from raycap.data.settings import AUTO, DataSettings
from raycap.decoding.caption_constraints import Constraints
from raycap.decoding.settings import MAX_BEAM_SIZE
from raycap.engine.request import option_name
from raycap.errors import InputError
from raycap.locations import location
from raycap.models.folder import config_if_stored, fact_columns, holds_a_model
from raycap.models.hub import SIGLIP2
from raycap.server.settings import ServerSettings
from raycap.settings import Settings
from raycap.text.facts import columns_in
from raycap.text.labels import Texts

_MOST_CHOSEN = 1000
_NOT_WITH_A_SERVER = ("confidence", "precision", "attention", "features", "beam_size", "sample", "workers")


def _beam_size(text: str) -> int:
    beam_size = positive(text)
    if beam_size > MAX_BEAM_SIZE:
        raise ArgumentTypeError(f"{text} is above {MAX_BEAM_SIZE}, and 3 to 10 beams find the best captions")
    return beam_size


def _count(text: str) -> int:
    count = positive(text)
    if count > _MOST_CHOSEN:
        raise ArgumentTypeError(
            f"{text} is above {_MOST_CHOSEN:,}; choose in rounds, which also teaches more"
        )
    return count


def _share(text: str) -> float:
    try:
        if 0 < float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text} is not a share between 0 and 1, such as 0.9")


class InferenceSettings(Settings):
    model: Positional
    """A run or its `model` folder; for captions, also a hub model, or the name of one on the --server."""
    seed: Annotated[int, Argument(parse=int)] = 0
    """Seeds what is sampled."""
    device: Device = "auto"
    threads: Count = None
    """The most CPU threads of each process."""


class ServedModelSettings(ServerSettings):
    """Of a command whose model may be on a server."""

    examples: Annotated[tuple[str, ...], Argument("RUN|DATA")] = ()
    """With --server, your captioned photos, of which the model is shown the most similar. A run brings its
    captions, names, attributes and prompt. May be given several times."""

    def check_examples(self) -> None:
        if self.examples and not self.server:
            raise InputError("--examples is for a model on a --server; a run has learnt its own.")
        runs = list(filter(holds_a_model, self.examples))
        if len(runs) > 1:
            raise InputError(f"--examples has two runs, {runs[0]} and {runs[1]}; give the later one.")
        config = config_if_stored(self.run_among_examples)
        if config and not config.base_name:
            raise InputError(f"{runs[0]}: is a small captioner; give --examples its captioned photos.")

    @property
    def run_among_examples(self) -> str:
        return next(filter(holds_a_model, self.examples), "")


class CaptionSettings(ServedModelSettings, InferenceSettings):
    photos: Annotated[tuple[str, ...], Argument(is_positional=True)]
    """Photos, or folders of them; paths or URIs."""
    out: FileName = None
    """Write .json (COCO results), .jsonl, .csv or .parquet; or .html, a page to correct captions on."""
    fill: Annotated[str | None, Argument("COLUMN")] = None
    """Take a table in place of the photos, and write it with this column's empty cells captioned."""
    sidecars: Literal["txt", "xmp"] | None = None
    """Write each caption into a file beside its photo; XMP also gets the names as keywords."""
    confidence: bool = False
    """Add a confidence, from 0 to 1."""
    checked: Annotated[str | None, Argument("TABLE")] = None
    """Your answers to `raycap choose --random`. They show what share of the captions is right."""
    precision: Annotated[float | None, Argument("SHARE", _share)] = None
    """With --checked, mark as `accepted` the captions of which at least this share is right."""
    overwrite: bool = False
    """Replace text that is not raycap's."""
    workers: Count = None
    """Caption on Ray Data, with this many processes."""
    attention: Annotated[str | None, Argument("FOLDER")] = None
    """For pictures of where Up-Down looks."""
    features: str | None = None
    """The photos' bottom-up features, where the model needs them."""
    beam_size: Annotated[int | None, Argument(parse=_beam_size)] = None
    """By default the model's own; 1 is greedy decoding."""
    sample: bool = False
    """Sample a caption instead of searching."""
    prompt: str | None = None
    """The instruction for a pretrained model that is used as it is, or for one on a server. There, {place}
    stands for the photo's cell in that column of --facts."""

    tags: Annotated[str | None, Argument("TABLE|folders")] = None
    """Put each photo's own tags into its caption: from a table, or its folder's name."""
    facts: Annotated[str | None, Argument("TABLE")] = None
    """Each photo's cells in the columns that the model or the template names."""
    names: FileName = None
    """A name on each line. A photo gets one of them, or none, in place of the model's own names."""
    wording: FileName = None
    """Rewords tags: `tenniscourt, tennis court`."""
    photo_column: Annotated[str, Argument("NAME")] = Field(
        default=AUTO, description=DataSettings.model_fields["photo_column"].description
    )
    label_column: Annotated[str, Argument("NAME")] = Field(
        default=AUTO, description=DataSettings.model_fields["label_column"].description
    )

    template: str | None = None
    """The caption's form: text, {column}, and {*} for what the model writes. A part in [ ] falls away
    where its value is unknown."""
    max_characters: Count = None
    """A caption ends whole within this limit."""
    must: Annotated[tuple[str, ...], Argument("PHRASE")] = ()
    """Mention each such phrase."""
    never: Annotated[tuple[str, ...], Argument("PHRASE")] = ()
    """Avoid each such phrase."""
    pattern: str | None = None
    """A regular expression over all its words: 'two .* (dogs|cats) .*'"""
    synonyms: FileName = None
    """A group of synonyms on each line: couch, sofa"""

    @property
    def is_for_one_file(self) -> bool:
        """Then the caption is printed without the photo's name, and a photo that fails is not skipped."""
        return len(self.photos) == 1 and location(self.photos[0]).is_file()

    @property
    def run(self) -> str:
        """What may hold names and facts: the model, or else the run among a served model's examples."""
        return self.run_among_examples if self.server else self.model

    @property
    def fact_columns(self) -> tuple[str, ...]:
        """The run's come first."""
        of_the_prompt = columns_in(self.prompt or "") if self.server else ()
        return tuple(dict.fromkeys([*fact_columns(self.run, self.template), *of_the_prompt]))

    def check_server(self) -> None:
        self.check_examples()
        for name in _NOT_WITH_A_SERVER if self.server else ():
            if getattr(self, name):
                raise InputError(f"{option_name(name)} does not go with --server; leave it out.")


class CaptionInputs(NamedTuple):
    """What the user gave beside the photos, read and checked before the model is loaded."""

    constraints: Constraints
    names: Sequence[str]
    """If there are any, they replace the model's own."""
    tags: Texts
    facts: Texts
    examples: Records = ()
    """For a served model."""


class ChooseSettings(ServedModelSettings):
    photos: Annotated[tuple[str, ...], Argument(is_positional=True)]
    """Folders of photos; paths or URIs."""
    out: Annotated[str, Argument("FILE")]
    """Write .html, a page to write or correct captions on; or .csv, a table to fill in."""
    count: Annotated[int, Argument(parse=_count)] = 20
    model: Annotated[str | None, Argument("RUN")] = None
    """Choose what this model does not cover yet, and show its drafts. With --server, the name of a model
    there, which covers what its --examples do."""
    random: bool = False
    """Draw a fair sample instead, for `raycap caption --checked`."""
    seed: Annotated[int, Argument(parse=int)] = 0
    """Seeds the sample."""
    tagger: Annotated[str, Argument("MODEL")] = SIGLIP2
    """The SigLIP model that compares the photos, unless --model has its own."""
    overwrite: bool = False
    """Replace a file that is not raycap's."""
    workers: Count = None
    """Embed the photos on Ray Data, with this many processes."""
    device: Device = "auto"
    threads: Count = None
    """The most CPU threads of each process."""

    @property
    def run(self) -> str:
        """As in `CaptionSettings`."""
        return self.run_among_examples if self.server else self.model or ""


class DrawSettings(InferenceSettings):
    text: Positional
    """What to draw."""
    out: Annotated[str, Argument("FILE.png")]
    count: Annotated[int, Argument(parse=positive)] = 1
    """Drawings, side by side."""
