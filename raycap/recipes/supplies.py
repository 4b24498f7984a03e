"""What the driver offers a recipe once Ray runs: shards, features, and a line on the terminal."""

from collections.abc import Sequence
from dataclasses import dataclass

from raycap.cluster.plan import Slots
from raycap.data.bottom_up import BottomUp
from raycap.data.prepared import PreparedData
from raycap.data.settings import DataSettings
from raycap.data.shards import Shard
from raycap.recipes.source import Source, prepare_source
from raycap.runs.terminal import Terminal
from raycap.training.features import FeatureRecipe


@dataclass(frozen=True)
class Supplies:
    settings: DataSettings
    recipe: FeatureRecipe
    bottom_up: BottomUp | None
    extractors: Slots
    terminal: Terminal

    def prepared(self, source: Source, captioned: bool = True) -> PreparedData:
        data = prepare_source(source, self.settings, self.terminal.show, captioned=captioned)
        self.terminal.say(data.describe())
        return data

    def features(self, *groups: Sequence[Shard]) -> list[tuple[Shard, ...]]:
        """The feature shards of each group, all from one pass."""
        from raycap.cluster.extraction import feature_shards, given_feature_shards

        shards, show = [shard for group in groups for shard in group], self.terminal.show
        featured = iter(
            given_feature_shards(shards, self.bottom_up, show)
            if self.bottom_up
            else feature_shards(shards, self.recipe, self.extractors, show)
        )
        return [tuple(next(featured) for _ in group) for group in groups]
