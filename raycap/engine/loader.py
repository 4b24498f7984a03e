"""What the driver offers a recipe once Ray runs: shards, their features, and selections of their rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from raycap.cluster.plan import Plan
from raycap.data.bottom_up import BottomUp
from raycap.data.prepared import PreparedData, discard_if_damaged, is_prepared, open_prepared, source_key
from raycap.data.record import RawData
from raycap.data.selection import Texts, select
from raycap.data.settings import DataSettings
from raycap.data.shards import SCHEMA, Shard
from raycap.engine import drawn_captions, pseudo_captions
from raycap.engine.datasets import DataSet
from raycap.engine.stage import Start
from raycap.errors import InputError
from raycap.files import fingerprint
from raycap.locations import Location, location
from raycap.models.settings import BackboneSettings
from raycap.models.trained import read_description
from raycap.runs.home import cache, lock
from raycap.runs.terminal import Terminal
from raycap.training.features import Extractor, FeatureRecipe

if TYPE_CHECKING:
    from raycap.cluster.extraction import Pass


@dataclass
class Loader:
    settings: DataSettings
    recipe: FeatureRecipe
    bottom_up: BottomUp | None
    plan: Plan
    terminal: Terminal
    loaded: list[PreparedData] = field(default_factory=list)

    @property
    def channels(self) -> int | None:
        return self.bottom_up.channels if self.bottom_up else None

    def prepared(self, data: DataSet, captioned: bool = True, folder: Location | None = None) -> PreparedData:
        """The shards, from the cache if they are there."""
        from raycap.cluster.ingest import ingest

        if isinstance(data, RawData):
            in_cache, folder = not folder, folder or cache("data", source_key(data))
            with lock(folder):
                if in_cache:
                    discard_if_damaged(folder)
                if not is_prepared(folder):
                    ingest(data, folder, self.settings.max_skipped, self.terminal.show)
            data = open_prepared(folder)
        for split in ("train", "val") if captioned else ():
            if not data.captioned(split):
                raise InputError(
                    f"{self.settings.data}: no captioned {split} image can be read; add at least one."
                )
        self.terminal.say(data.describe())
        self.loaded.append(data)
        return data

    def features(self, *groups: Sequence[Shard]) -> list[tuple[Shard, ...]]:
        """The feature shards of each group, all from one pass."""
        shards = [shard for group in groups for shard in group]
        featured = iter(self._extract(shards))
        return [tuple(next(featured) for _ in group) for group in groups]

    def for_model(self, model: Start) -> "Loader":
        """It gives the features that this model sees."""
        config = read_description(location(model.folder))[0]
        return self.with_recipe(
            FeatureRecipe(backbone=config.backbone, precision=config.precision, base=config.base)
        )

    def with_recipe(self, recipe: FeatureRecipe) -> "Loader":
        return replace(self, recipe=recipe, bottom_up=None)

    def captioned_by(
        self, model: Start, shards: Sequence[Shard], forms: pseudo_captions.Forms
    ) -> Sequence[Shard]:
        """The shards have the model's features."""
        from raycap.cluster.extraction import Pass

        folder = cache("captions", fingerprint([pseudo_captions.FORMAT, model.version, list(forms.items())]))
        build = partial(pseudo_captions.PseudoCaptioner, model, forms)
        return self._pass(shards, Pass("captions", pseudo_captions.COLUMNS, build, folder))

    def drawn_by(self, model: BackboneSettings, shards: Sequence[Shard]) -> tuple[Shard, ...]:
        """The shards' captions, with that image-text model's embeddings."""
        from raycap.cluster.extraction import Pass

        folder = cache("features", fingerprint([drawn_captions.FORMAT, model.name, model.revision]))
        build = partial(drawn_captions.CaptionDrawer, model)
        return tuple(self._pass(shards, Pass("embeddings", drawn_captions.COLUMNS, build, folder)))

    def _extract(self, shards: Sequence[Shard]) -> Sequence[Shard]:
        from raycap.cluster.extraction import Pass, given_feature_shards

        if self.bottom_up:
            return given_feature_shards(shards, self.bottom_up, self.terminal.show)
        folder = cache("features", self.recipe.name)
        return self._pass(shards, Pass("features", SCHEMA.names, partial(Extractor, self.recipe), folder))

    def _pass(self, shards: Sequence[Shard], task: "Pass") -> Sequence[Shard]:
        from raycap.cluster.extraction import passed_shards

        return passed_shards(shards, task, self.plan, self.terminal.show)


def selected(
    shards: Sequence[Shard],
    rewrite: Callable[[Texts], Texts | None],
    repeats: Callable[[Texts], int] | None = None,
) -> tuple[Shard, ...]:
    """The rows for which `rewrite` gives new text."""
    return select(shards, rewrite, cache("selections", ""), repeats)
