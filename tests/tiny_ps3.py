"""A PS3 job's parts on a few scenes, without Ray and without a download."""

import random
from dataclasses import replace
from types import SimpleNamespace

from raycap.data.prepared import open_prepared, write_manifest
from raycap.data.record import RawData
from raycap.data.shards import SCHEMA, group_into_shards, write_shard, write_table
from raycap.recipes.ps3 import PS3
from raycap.recipes.request import Request
from raycap.recipes.settings import PS3Settings
from raycap.text.tokenizer import tokenize
from raycap.training.features import Extractor
from tests import tiny

MORE_LABELS = [f"thing{letter}" for letter in "abcdefghijklmnopqrstuvwxyz0123"]
OPTIONS = {
    name: value for name, value in tiny.OPTIONS.items() if name.startswith(("pre", "back", "capt", "sea"))
}
OPTIONS |= {"captioner.min_count": 1, "completion.min_words": 3}


def write_vectors(path):
    words = {word for record in tiny.scenes(40) for text in record.captions for word in tokenize(text)}
    chance = random.Random(0)
    lines = (
        f"{word} {' '.join(f'{chance.gauss():.3f}' for _ in range(8))}\n"
        for word in sorted(words) + MORE_LABELS
    )
    path.write_text("".join(lines))
    return path


def recipe(folder, records=None, options=None):
    folder.mkdir(exist_ok=True)
    options = OPTIONS | {"captioner.vectors": str(write_vectors(folder / "vectors.txt"))} | (options or {})
    return PS3(Request(options).resolve(PS3Settings), RawData("scenes", "scenes", records or tiny.scenes(40)))


def parts(folder, recipe, records=None):
    groups = group_into_shards(records or tiny.scenes(40))
    write_manifest(
        folder, "scenes", [write_shard(folder / name, group)[0] for name, group in groups.items()], []
    )
    extract = Extractor(recipe.features(), tiny.CPU)

    def featured(shard):
        path = folder / "features" / f"{shard.digest}.parquet"
        write_table(path, extract(shard.read(SCHEMA.names)))
        return replace(shard, path=path)

    supplies = SimpleNamespace(
        terminal=SimpleNamespace(say=print),
        features=lambda *groups: [tuple(map(featured, group)) for group in groups],
    )
    return recipe.parts(open_prepared(folder), supplies)


def corpus(folder, recipe, records=None):
    return parts(folder, recipe, records)[-1][1]
