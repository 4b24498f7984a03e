"""Turbo learning: pre-train both models, then train them on in the loop and, as a control, without it."""

from dataclasses import replace
from itertools import islice

from raycap.data.selection import Texts
from raycap.data.settings import SCENES
from raycap.data.shards import column
from raycap.engine.datasets import DataSet, texts_of
from raycap.engine.job import Job
from raycap.engine.loader import Loader, selected
from raycap.engine.stage import Corpus, Source, Stage, Term
from raycap.errors import InputError
from raycap.evaluation.validation import Validation
from raycap.recipes.corpus import captioned_corpus, words_of
from raycap.recipes.settings import TurboSettings
from raycap.terms.captions import FirstCrossEntropy, SelfCritical
from raycap.terms.drawing import (
    Adversarial,
    Matching,
    OpenLoop,
    PixelCycle,
    TurboLoop,
    drawing_scores,
    loop_picture,
)
from raycap.terms.feature_loop import FeatureLoop
from raycap.training.features import SmallView
from raycap.training.settings import Schedule

ALPHA_COLUMNS = {"classes": "small_log_posterior", "pixels": "small_pixels", "damsm": "small_regions"}


def turbo(settings: TurboSettings, corpus: Corpus) -> list[Stage]:
    def captions(schedule: Schedule, *columns: str) -> Source:
        return Source(
            "captioned", corpus.captioned, schedule.batch_size, tuple(dict.fromkeys(("captions", *columns)))
        )

    both_sizes = captions(settings.xe, "features", "small_features")
    xe = Stage("xe", corpus, settings.xe, [FirstCrossEntropy(both_sizes, settings.shrunk_share)])
    damsm = Stage(
        "damsm", corpus, settings.damsm, [Matching(captions(settings.damsm, "small_regions"))], ("damsm",)
    )
    drawing = [Adversarial(captions(settings.gan, "small_pixels"))]
    gan = Stage(
        "gan", corpus, settings.gan, drawing, ("gan",), (damsm,), judged_with=(xe,), picture=loop_picture
    )
    seen = ("features", "small_features") if settings.left_sees == "shrunk" else ("features",)
    loop = Stage(
        "turbo",
        corpus,
        settings.turbo,
        [TurboLoop(captions(settings.turbo, *seen, "small_pixels", ALPHA_COLUMNS[settings.alpha]))],
        trains=("captioner", "gan"),
        after=(xe, damsm, gan),
        compared=True,
        picture=loop_picture,
        more_scores=drawing_scores,
    )
    opened = OpenLoop(captions(settings.turbo, "features", "small_pixels", "small_features"))
    return [xe, damsm, gan, replace(loop, name="baseline", terms=[opened]), loop]


def semi_supervised(settings: TurboSettings, corpus: Corpus) -> list[Stage]:
    """The captioner alone learns, from batches that are half captioned and half unlabelled."""
    half = settings.turbo.model_copy(update={"batch_size": max(settings.turbo.batch_size // 2, 1)})
    captions = Source("captioned", corpus.captioned, half.batch_size)
    unlabelled = Source("unlabelled", corpus.unlabelled, half.batch_size)
    if settings.draws == "features":
        first = FirstCrossEntropy(replace(captions, batch_size=settings.xe.batch_size))
        before = [Stage("xe", corpus, settings.xe, [first])]
        loop = Stage(
            "turbo", corpus, half, [FeatureLoop(captions, unlabelled)], after=(before[0],), compared=True
        )
    else:
        *before, _, supervised = turbo(settings, corpus)
        drawn = replace(unlabelled, columns=(*unlabelled.columns, ALPHA_COLUMNS[settings.alpha]))
        terms: list[Term] = [SelfCritical(captions), PixelCycle(drawn)]
        loop = replace(supervised, schedule=half, terms=terms, trains=("captioner",))
    slower = half.model_copy(update={"learning_rate": settings.control_learning_rate or half.learning_rate})
    return [*before, loop.without("unlabelled", name="baseline", schedule=slower), loop]


def turbo_job(settings: TurboSettings, data: DataSet, unlabelled: DataSet | None = None) -> Job:
    captioned = [bool(texts.captions) for texts in texts_of(data, "train")] if settings.captioned else []
    if (settings.captioned or 0) > sum(captioned):
        raise InputError(
            f"--captioned is {settings.captioned}, but {sum(captioned)} images have captions; lower it."
        )
    if not unlabelled and settings.captioned == len(captioned):
        raise InputError("--captioned leaves no image unlabelled; lower it, or give --unlabelled a folder.")

    def stages(loader: Loader) -> list[Stage]:
        if settings.captioned or unlabelled:
            return semi_supervised(settings, _semi_supervised_corpus(settings, data, unlabelled, loader))
        return turbo(settings, captioned_corpus(settings, loader.prepared(data), loader))

    return Job("turbo", settings, stages, result="turbo", control="baseline", small_view=small_view(settings))


def small_view(settings: TurboSettings) -> SmallView | None:
    if settings.draws == "features":
        return None
    return SmallView(
        side=settings.drawing.size, classifier=settings.judging.classifier, size=settings.judging.size
    )


def _semi_supervised_corpus(
    settings: TurboSettings, source: DataSet, more: DataSet | None, loader: Loader
) -> Corpus:
    """The first images keep their captions: prepared data is shuffled, so they are a random sample."""
    data = loader.prepared(source)
    kept = set(islice(column(data.captioned("train"), "id"), settings.captioned))
    other = loader.prepared(more, captioned=False).split("train") if more else ()
    own, val, other = loader.features(data.split("train"), data.captioned("val"), other)
    train = tuple(shard for shard in own if shard.captioned)
    if len(kept) < sum(shard.rows for shard in train):  # otherwise it shares the supervised pre-training
        train = selected(own, lambda texts: texts._replace(labels=()) if texts.id in kept else None)
    unlabelled = selected(own, lambda texts: None if texts.id in kept else Texts(texts.id, (), ()))
    unlabelled += selected(other, lambda texts: Texts(texts.id, (), ()))
    if not unlabelled:
        raise InputError("No unlabelled image can be read; see skipped.json in the prepared data.")
    sizes = [sum(shard.rows for shard in shards) for shards in (train, unlabelled)]
    loader.terminal.say(f"{sizes[0]:,} images keep their captions, and {sizes[1]:,} are unlabelled")
    validation = Validation(val, photos=data.captioned("val"), is_scenes=data.source_format == SCENES)
    return Corpus(train, validation, words_of(train, settings), unlabelled=unlabelled)
