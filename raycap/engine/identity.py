"""What names a stage's result: in its run, so that it can be resumed, and in the cache."""

from collections.abc import Sequence
from typing import Any

from raycap.engine.settings import JobSettings
from raycap.engine.stage import Stage
from raycap.files import fingerprint
from raycap.runs.folder import flatten
from raycap.settings import Settings

TRAINING_VERSION = 2
"""Raise it when equal settings no longer give equal weights. That voids the cache, and no checkpoint."""

_DECIDE_EVERY_STAGE = ("seed", "precision", "captions_per_image", "search.max_words", "captioner.min_count")
_DECIDE_EVERY_STAGE_ON_A_BASE = ("base", "revision", "prompt", "lora")
# Stored checkpoints have these in their identity at any value. Every other setting counts only where it is
# not at its default, so that adding one changes no identity. This table never changes.
_ALWAYS_COUNTED = {
    "": "alpha baseline beta1 beta2 captions_per_image control gamma label_smoothing precision reward "
    "samples seed shrunk_share",
    "search": "max_words",
    "captioner": "kind embedding hidden attention dropout feature_dropout min_count vectors tied",
    "matching": "gamma1 gamma2 gamma3 weight every",
    "text_encoder": "embedding width dropout",
    "drawing": "size stages width noise condition condition_noise residual_blocks discriminator_width"
    " spectral_norm",
    "adversarial": "loss weight kl_weight layout_weight shift average_decay discriminator_speed",
    "teacher": "share ridge memory",
    "ps3": "steps batch_size learning_rate weight_decay partial_share embedding_speed contrast "
    "balance optimiser",
    "rule": "drawn mentioned require_new forbid_absent",
    "completion": "mode rounds staleness noise beam_size min_words block_repeats",
    "schedule": "steps batch_size learning_rate weight_decay drawing_learning_rate partial_share "
    "embedding_speed contrast balance optimiser",
}


def stage_identity(stage: Stage, settings: JobSettings, seed: int, earlier: Sequence[str]) -> str:
    """Its words, data, settings and schedule, and the identities of the stages that it starts from."""
    wanted = {*_DECIDE_EVERY_STAGE, *(name for term in stage.terms for name in term.decided_by)}
    wanted.update(_DECIDE_EVERY_STAGE_ON_A_BASE if settings.pretrained else ())
    values = _counted(settings) | {"seed": seed}
    deciding = {name: value for name, value in values.items() if wanted & {name, name.partition(".")[0]}}
    if stage.keeps_best:
        deciding["validation"] = [shard.path.name for shard in stage.corpus.validation.shards]

    table = stage.corpus.words
    words = [table.vocabulary.words, table.vectors_version] if table else []
    # A shard's folder names its features, and its file its content.
    data = [[(shard.path.parent.name, shard.path.name) for shard in own.shards] for own in stage.sources]
    return fingerprint(
        [[words, data, deciding, _counted(stage.schedule, "schedule"), _inputs(stage)], earlier]
    )


def cache_key(stage: Stage, identity: str, workers: int, has_actors: bool, earlier: Sequence[str]) -> str:
    """Actors complete with older weights than the trainer's, but their number makes no difference."""
    terms = [(type(term).__name__, term.source.batch_size) for term in stage.terms]
    lags = has_actors and any(source.maker for source in stage.sources)
    return fingerprint([identity, TRAINING_VERSION, terms, workers, lags, earlier])


def seed_from(*parts: object) -> int:
    return int(fingerprint(parts), 16) >> 1


def _inputs(stage: Stage) -> object:
    inputs = [value for term in stage.terms for value in term.inputs(stage.corpus)]
    if "captioner" not in stage.trains:
        return inputs or None
    start = stage.start.version if stage.start else None
    return [start, *inputs] if inputs else start


def _counted(settings: Settings, group: str = "") -> dict[str, Any]:
    changed = flatten(settings.model_dump(exclude_defaults=True, serialize_as_any=True))

    def counts(name: str) -> bool:
        own_group, _, own_name = name.rpartition(".")
        return name in changed or own_name in _ALWAYS_COUNTED.get(own_group or group, "").split()

    return {
        name: value
        for name, value in flatten(settings.model_dump(serialize_as_any=True)).items()
        if counts(name)
    }
