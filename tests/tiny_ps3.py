"""A PS3 job's parts on a few scenes, without Ray and without a download."""

import random

from raycap.data.record import RawData
from raycap.engine.context import Context
from raycap.recipes.launch import following_start
from raycap.recipes.ps3 import ps3_job
from raycap.recipes.request import Request
from raycap.recipes.settings import PS3Settings
from raycap.text.tokenizer import tokenize
from tests import local, tiny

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


def job(folder, records=None, options=None):
    folder.mkdir(exist_ok=True)
    options = OPTIONS | {"captioner.vectors": str(write_vectors(folder / "vectors.txt"))} | (options or {})
    asked, defaults = following_start(Request(options), PS3Settings)
    data = RawData("scenes", "scenes", records or tiny.scenes(40))
    return ps3_job(asked.resolve(PS3Settings, defaults=defaults), data)


def job_and_stages(folder, records=None, options=None):
    own = job(folder, records, options)
    return own, local.stages(own)


def context(folder, records=None, options=None, device=tiny.CPU):
    own, stages = job_and_stages(folder, records, options)
    return Context(own.settings, stages[-1].corpus, device)
