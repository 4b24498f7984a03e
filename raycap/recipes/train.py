"""`raycap train`: captions, labels and unlabelled photos in one run, each where there are such photos."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from raycap.data.shards import column
from raycap.engine.job import Job
from raycap.engine.stage import Corpus, Source, Stage, Term
from raycap.errors import InputError
from raycap.evaluation.validation import REWARD_MERIT
from raycap.recipes.archive.plan import TrainPlan
from raycap.recipes.archive_corpus import archive_corpus, labels_of
from raycap.recipes.conclusion import FINAL, conclude
from raycap.recipes.corpus import start_of
from raycap.recipes.ps3 import ps3_stage, xe_stage
from raycap.recipes.settings import TrainSettings
from raycap.terms.anchor import AnchoredCrossEntropy
from raycap.terms.captions import CrossEntropy
from raycap.terms.completions import Completions, labelled_source
from raycap.terms.feature_loop import FeatureLoop
from raycap.terms.picks import PickedCaptions
from raycap.terms.retrieval import Retrieval


def train(settings: TrainSettings, corpus: Corpus) -> list[Stage]:
    """The user's model first, and then the controls."""
    stages = [_from_pseudo_captions(settings, corpus)] if settings.learn_from else _stages(settings, corpus)
    model = _chain(stages, FINAL)
    controls = []
    if corpus.labelled and corpus.unlabelled:
        controls += _chain(stages, "no_unlabelled", without=["unlabelled"], like=model)
    if corpus.captioned and (corpus.labelled or corpus.unlabelled):
        controls += _chain(stages, "baseline", without=["labelled", "unlabelled"], like=model)
    if settings.start and not corpus.captioned:
        controls.append(Stage("baseline", corpus, settings.xe, [], start=stages[0].start, compared=True))
    if settings.base:
        controls.append(Stage("zero_shot", corpus, settings.xe, [], compared=True))
    return model if settings.no_control else [*model, *controls]


def _stages(settings: TrainSettings, corpus: Corpus) -> list[Stage]:
    stages = [xe_stage(settings, corpus)] if corpus.captioned else []
    captions = Source("captioned", corpus.captioned, settings.loop.batch_size)
    columns = (*captions.columns, "id") if corpus.embedded else captions.columns
    unlabelled = Source("unlabelled", corpus.unlabelled, settings.loop.batch_size, columns)
    retrieval = [Retrieval(unlabelled)] if corpus.embedded else []
    if settings.base and retrieval:  # before the names, which its rewards could wear away
        anchored = [AnchoredCrossEntropy(captions), *retrieval]
        stages.append(Stage("loop", corpus, settings.loop, anchored, merit=REWARD_MERIT))
    if corpus.labelled:
        stages.append(ps3_stage(settings, corpus, after=tuple(stages)))
    if corpus.drawn_captions:
        stages.append(Stage("loop", corpus, settings.loop, [FeatureLoop(captions)], merit=REWARD_MERIT))
        stages += [
            _from_picks(settings, corpus, f"picks_{done + 1}") for done in range(settings.picks.rounds)
        ]
    elif not settings.base:
        terms: list[Term] = [FeatureLoop(captions, unlabelled if corpus.unlabelled else None), *retrieval]
        if corpus.labelled:  # or the rewards would wear the names away
            terms.append(Completions(labelled_source(corpus.labelled, settings.ps3.partial_size), captions))
        stages.append(Stage("loop", corpus, settings.loop, terms, merit=REWARD_MERIT))
    return stages


def _from_picks(settings: TrainSettings, corpus: Corpus, name: str) -> Stage:
    quarter, columns = max(settings.picks.batch_size // 4, 1), ("id", "captions", "features")
    sources = (
        Source("captioned", corpus.captioned, quarter, columns),
        Source("unlabelled", corpus.unlabelled, max(settings.picks.batch_size - quarter, 1), columns),
    )
    return Stage(name, corpus, settings.picks, list(map(PickedCaptions, sources)), merit=REWARD_MERIT)


def _from_pseudo_captions(settings: TrainSettings, corpus: Corpus) -> Stage:
    """Each kind of photo fills its share of a batch, but people's captions at least a quarter."""
    kinds = {"captioned": corpus.captioned, "labelled": corpus.labelled, "unlabelled": corpus.unlabelled}
    photos = {kind: sum(shard.rows for shard in shards) for kind, shards in kinds.items() if shards}
    if corpus.captioned:
        photos["captioned"] = max(photos["captioned"], (sum(photos.values()) - photos["captioned"]) // 3)
    each = settings.xe.batch_size / sum(photos.values())
    sources = [Source(kind, kinds[kind], max(round(each * count), 1)) for kind, count in photos.items()]
    return Stage("xe", corpus, settings.xe, list(map(CrossEntropy, sources)), start=start_of(settings))


def _chain(
    stages: Sequence[Stage], name: str, without: Sequence[str] = (), like: Sequence[Stage] = ()
) -> list[Stage]:
    """The stages one after another, less some sources. Those that stay as in `like` are not trained again."""
    chain: list[Stage] = []
    after: tuple[Stage, ...] = ()
    for place, stage in enumerate(stages):
        if like and not chain and not any(source.name in without for source in stage.sources):
            after = (like[place],)
            continue
        is_last, validation = stage is stages[-1], stage.corpus.validation
        own_name = name if is_last else f"{name}_{stage.name}" if like else stage.name
        stage = stage.without(*without, name=own_name, after=after, compared=is_last)
        # Where no validation photo shows a label, validation would see only what the names cost.
        can_choose = bool(validation.shards) and (not stage.corpus.labelled or _shows_labels(stage.corpus))
        chain.append(
            replace(stage, keeps_best=can_choose or (stage.name == "xe" and bool(validation.captioned)))
        )
        after = (chain[-1],)
    return chain


def _shows_labels(corpus: Corpus) -> bool:
    assert corpus.labels
    return any(corpus.labels.forms.keys() & own for own in column(corpus.validation.shards, "labels"))


def train_job(plan: TrainPlan) -> Job:
    settings, sizes = plan.settings, plan.sizes
    if plan.problem:
        raise InputError(plan.problem)
    labels = labels_of(plan)
    has_control = sizes.captioned and (sizes.labelled or sizes.unlabelled) and not settings.no_control
    return Job(
        "train",
        settings,
        lambda loader: train(settings, archive_corpus(plan, labels, loader)),
        result=FINAL,
        control="baseline" if has_control else FINAL,
        order=("zero_shot", "baseline", "no_unlabelled", FINAL),
        counts={f"{kind}_images": count for kind, count in zip(sizes._fields[:3], sizes, strict=False)},
        split=plan.used.split(plan.earlier),
        conclude=partial(conclude, plan),
    )
