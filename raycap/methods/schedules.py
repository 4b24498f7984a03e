"""Settings that follow the size of the data, and an estimate of the time that they take."""

from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

from raycap.evaluation.truth import FEW_PHOTOS
from raycap.methods.settings import TrainSettings
from raycap.models.settings import BASE_SEARCH
from raycap.settings import flatten
from raycap.text.tokenizer import tokenize

_SMOKE_STEPS = 4
_NO_DECAY = {"weight_decay": 0.0}
_FEW_PICKS = {"rounds": 1, "samples": 8, "kept": 1}  # a base takes long for each
_FEW_CAPTIONS, _FEW_COMPLETED = 30, 60
"""With fewer, batches are halved: the least number of steps would pass over each one many times."""
_SLOWEST_CPU = 3  # times the fastest, which has bfloat16


class Sizes(NamedTuple):
    """Training photos of each kind, and what their captions are like."""

    captioned: int
    labelled: int = 0
    unlabelled: int = 0
    captions_each: int = 1
    usual_words: int = 10
    most_words: int = 0
    completed: int | None = None
    """Where a tagger learns the names, how many of the labelled photos teach the captioner to use them."""

    @classmethod
    def of(cls, captions: Sequence[Sequence[str]], labelled: int = 0, unlabelled: int = 0) -> "Sizes":
        if not captions:
            return cls(0, labelled, unlabelled)
        lengths = sorted(len(tokenize(text)) for group in captions for text in group)
        usual, most = lengths[len(lengths) // 2], lengths[-1]
        return cls(len(captions), labelled, unlabelled, round(median(map(len, captions))), usual, most)

    def captioned_by_a_model(self, trusted_share: float) -> "Sizes":
        written = round(trusted_share * (self.labelled + self.unlabelled))
        return self._replace(captioned=self.captioned + written, labelled=0, unlabelled=0, captions_each=3)


def sized_settings(sizes: Sizes, on_base: bool, smoke: bool) -> dict[str, Any]:
    """By dotted name. The user's own settings come on top."""
    values = flatten(_on_base(sizes) if on_base else _from_scratch(sizes))
    if smoke:
        values |= {name: _SMOKE_STEPS for name in values if name.endswith(".steps")}
        values |= {name: min(size, 8) for name, size in values.items() if name.endswith(".batch_size")}
    return values


def _on_base(sizes: Sizes) -> dict[str, Any]:
    """Two passes teach a base the captions' style, and more make it learn them by heart."""
    completed, fewest = (sizes.labelled, 80) if sizes.completed is None else (sizes.completed, 30)
    is_few = sizes.captioned * sizes.captions_each < _FEW_CAPTIONS
    batch = 2 if is_few else _between(4, sizes.captioned / 500, 32)
    labelled_batch = 4 if completed < _FEW_COMPLETED else _between(8, completed / 250, 32)
    naming = _schedule(_between(fewest, 2 * completed / (0.75 * labelled_batch), 8000), labelled_batch, 6e-4)
    shortest = _between(0, sizes.usual_words, 10)
    return {
        "actors": 0,  # between rounds the trainers have nothing else to do
        "captions_per_image": min(sizes.captions_each, 5),
        "search": BASE_SEARCH.model_dump(include={"beam_size", "length_penalty", "max_words"}),
        "xe": _schedule(_between(30, 2 * sizes.captioned / batch, 8000), batch, 4e-4) | _NO_DECAY,
        "scst": _schedule(_between(20, sizes.captioned / batch, 4000), batch, 5e-5),
        "picks": _schedule(_between(20, sizes.unlabelled / batch, 4000), batch, 1e-4)
        | _NO_DECAY
        | _FEW_PICKS,
        "ps3": naming | _NO_DECAY | {"partial_share": 0.75},
        "rule": {"drawn": 1, "mentioned": 1, "forbid_absent": False},
        "completion": {"mode": "offline", "rounds": 1, "noise": 0.0, "min_words": shortest},
        "completion.block_repeats": False,
    }


def _schedule(steps: int, batch_size: int, learning_rate: float) -> dict[str, Any]:
    return {"steps": steps, "batch_size": batch_size, "learning_rate": learning_rate}


def _from_scratch(sizes: Sizes) -> dict[str, Any]:
    """More photos need more steps but fewer passes: about 60 over 100 photos, and 13 over all of COCO."""
    steps, third = _between(100, 2000 * (sizes.captioned / 6000) ** 0.6, 20_000), sizes.captioned / 3
    is_large, captions = sizes.captioned > 20_000, sizes.captioned * sizes.captions_each
    naming = _between(200, max(0.4 * steps, sizes.labelled), 10_000)
    return {
        "captions_per_image": min(sizes.captions_each, 2),
        "search.max_words": max(16, sizes.most_words),
        "captioner": {"min_count": _between(1, captions / 1500, 5), **({"hidden": 512} if is_large else {})},
        "xe": _schedule(steps, 128, 1.5e-3) if is_large else _schedule(steps, _between(8, third, 64), 3e-3),
        "ps3": {"steps": naming, "batch_size": _between(32, third, 64)},
        "ps3.partial_share": 0.09 if sizes.captioned > 1000 else 0.2,
        "completion": {"min_words": _between(0, sizes.usual_words - 2, 9), "names_once": True},
        "scst": {"steps": _between(100, steps / 2, 10_000), "batch_size": _between(8, third, 32)},
        "picks.steps": _between(200, (sizes.captioned + sizes.unlabelled) / 10, 20_000),
        "picks.batch_size": 64,
        **({} if sizes.labelled else {"actors": 0}),
    }


def estimate(settings: TrainSettings, sizes: Sizes, validation: int) -> str:
    """From the seconds that each step of the default networks took on two fast cores."""
    photos = sizes.captioned + sizes.labelled + sizes.unlabelled + validation
    controls = not settings.no_control
    xe = settings.xe.steps * settings.xe.batch_size * bool(sizes.captioned)
    completed = sizes.labelled if sizes.completed is None else sizes.completed
    ps3 = settings.ps3.steps * settings.ps3.batch_size * bool(completed)
    if settings.learn_from:
        steps = settings.xe.steps * settings.xe.batch_size * (1 + 0.5 * controls)
        own = 0.6 * photos + 0.35 * steps if settings.base else 0.14 * photos + 0.0012 * steps
        seconds = own + 1.0 * (sizes.labelled + sizes.unlabelled)
    elif settings.base:
        looks = 5 * (bool(xe) + bool(ps3) * (1 + controls)) * min(validation, 96) * (validation >= FEW_PHOTOS)
        captioned = looks + validation * (1 + 2 * controls)
        unseen = sizes.labelled - completed + sizes.unlabelled * (not settings.pick)
        seconds = 0.6 * (photos - unseen) + 0.14 * photos
        seconds += 0.35 * xe + 0.25 * ps3 * (1 + 0.4 * controls) + 0.5 * completed + 0.15 * captioned
    else:
        scst = settings.scst.steps * settings.scst.batch_size * (1 + controls * bool(sizes.labelled))
        seconds = 0.14 * photos + 0.0012 * xe + 0.003 * ps3 * (1 + 0.5 * controls) + 0.008 * scst
    if settings.pick:
        picks, (proposing, learning) = settings.picks, (0.15, 0.5) if settings.base else (0.0003, 0.001)
        seconds += 0.04 * min(sizes.captioned * sizes.captions_each, picks.jury)
        seconds += picks.rounds * (
            proposing * picks.samples * photos + learning * picks.steps * picks.batch_size
        )
    minutes = (60 + seconds) / 60
    fastest, slowest = (
        f"{max(own, 2):.0f} minutes" if own < 120 else f"{own / 60:.0f} hours"
        for own in (minutes, _SLOWEST_CPU * minutes)
    )
    return (
        f"about {fastest} on 2 fast CPU cores and {slowest} on 2 slow ones with the default networks; "
        "less with more cores, a GPU or cached features"
    )


def _between(low: int, value: float, high: int) -> int:
    return min(max(round(value), low), high)
