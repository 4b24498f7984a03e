"""A PS3 job's parts on a few scenes, without Ray and without a download."""

import random
from dataclasses import replace

from raycap.methods.completer import Completer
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


def job(folder, records=None, options=None, say=lambda line: None):
    folder.mkdir(exist_ok=True)
    options = OPTIONS | {"captioner.vectors": str(write_vectors(folder / "vectors.txt"))} | (options or {})
    return tiny.planned("ps3", options, records or tiny.scenes(40), say)


def uncaptioned(labels):
    """Other scenes, with these labels."""
    others = zip(tiny.scenes(100)[60:], labels, strict=False)
    return [replace(one, id=str(number), captions=(), labels=own) for number, (one, own) in enumerate(others)]


def lesson(stage):
    return stage.terms[-1].lesson


def completer_of(context):
    own, labels = context.settings, lesson(context.stages["ps3"]).labels
    return Completer(labels, context.codec, own.search, context.channels, own.precision, own.seed)


def job_and_stages(folder, records=None, options=None):
    own = job(folder, records, options)
    return own, local.stages(own)


def context(folder, records=None, options=None, device=tiny.CPU):
    own, stages = job_and_stages(folder, records, options)
    return tiny.Bench(own.settings, stages, device)
