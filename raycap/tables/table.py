"""A table file: its rows, the config and model behind each, and the published figures."""

from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple, Self

from pydantic import Field, ValidationError, model_validator

from raycap.errors import InputError
from raycap.files import check_format, fingerprint, read_yaml
from raycap.locations import Location
from raycap.settings import Settings

FORMAT = 1


class Row(Settings):
    name: str
    config: str | None = None
    """The job's config file, from the table's folder. A row without one shows published figures alone."""
    model: str | None = None
    """Its name in that job's `metrics.json`."""
    against: str | None = None
    """The row that is its control."""
    published: tuple[float | None, ...] = ()
    """In the order of the table's scores."""

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if bool(self.config) != bool(self.model):
            raise ValueError("give config and model together")
        return self


class Protocol(Settings):
    """What a run must have done for the published figures to stand beside its own."""

    about: str
    """In words, with the way to get it."""
    scored_images: str
    """`image_set_name` of the images that the paper scores."""
    settings: dict[str, object] = Field(default_factory=dict)
    """By dotted name."""

    def departures(self, settings: Mapping[str, object], scored: Collection[str]) -> list[str]:
        found = [
            f"{name} is {settings.get(name)}, not {value}"
            for name, value in self.settings.items()
            if settings.get(name) != value
        ]
        if image_set_name(scored) != self.scored_images:
            found.append(f"the {len(scored):,} scored images are not the paper's")
        return found


def image_set_name(ids: Collection[str]) -> str:
    return fingerprint(sorted(ids))


class Run(NamedTuple):
    config: Location
    seed: int

    @property
    def name(self) -> str:
        return f"{self.config.stem}-{self.seed}"


class Table(Settings):
    title: str
    job: Literal["turbo", "ps3", "pretrain"]
    scores: list[str] = Field(min_length=1)
    """Keys of `metrics.json`. `IS` stands for the Inception score of each network."""
    headline: str
    """The row whose job runs with every seed."""
    rows: list[Row]
    protocol: Protocol | None = None
    note: str | None = None
    """Printed under the scores."""

    @classmethod
    def read(cls, path: Location) -> Self:
        values = read_yaml(path)
        check_format(path, values.pop("format", FORMAT), FORMAT)
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "rows"
            raise InputError(f"{path}, {place}: {first['msg'].removeprefix('Value error, ')}.") from None

    def runs(self, folder: Location, seeds: range) -> dict[str, list[Run]]:
        """For each config, as the rows name it."""
        headline = next(row.config for row in self.rows if row.name == self.headline)
        configs = dict.fromkeys(row.config for row in self.rows if row.config)
        return {
            config: [Run(folder / config, seed) for seed in (seeds if config == headline else seeds[:1])]
            for config in configs
        }

    @model_validator(mode="after")
    def _rows_fit(self) -> Self:
        if len({row.name for row in self.rows}) < len(self.rows):
            raise ValueError("two rows share a name; rename one")
        measured = {row.name: row.config for row in self.rows if row.config}
        for name in filter(None, [self.headline, *(row.against for row in self.rows)]):
            if name not in measured:
                raise ValueError(f"no row with a config is named {name!r}; correct the name")
        stems = {config.rpartition("/")[2].rpartition(".")[0] for config in measured.values()}
        if len(stems) < len(set(measured.values())):
            raise ValueError("two configs share a file name, which names their runs; rename one")
        for row in self.rows:
            if row.published and len(row.published) != len(self.scores):
                raise ValueError(f"{row.name} needs {len(self.scores)} figures; write null for a missing one")
        return self
