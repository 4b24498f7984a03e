"""`raycap train`: captions, labels and unlabelled photos in one run, each where there are such photos."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from raycap.data.selection import Texts
from raycap.data.shards import Shard, column
from raycap.decoding.labels import LabelConstraints
from raycap.engine.job import Job
from raycap.engine.loader import Loader, selected
from raycap.engine.stage import Corpus, Source, Stage, Term
from raycap.errors import InputError
from raycap.evaluation.validation import LabelledValidation
from raycap.models.word_table import WordTable, caption_vocabulary
from raycap.recipes.archive.plan import TrainPlan
from raycap.recipes.archive.sorting import Kind, Part
from raycap.recipes.conclusion import FINAL, conclude
from raycap.recipes.corpus import check_start_fits, start_names, start_vocabulary
from raycap.recipes.labels import balanced_repeats, listed
from raycap.recipes.ps3 import ps3_stage, xe_stage
from raycap.recipes.settings import TrainSettings
from raycap.terms.completions import Completions, labelled_source
from raycap.terms.feature_loop import FeatureLoop
from raycap.text.tokenizer import tokenize
from raycap.text.vocabulary import Vocabulary

_QUICK_PHOTOS = {True: 96, False: 512}  # by whether there is a base


def train(settings: TrainSettings, corpus: Corpus) -> list[Stage]:
    """The user's model first, and then the controls."""
    stages = [xe_stage(settings, corpus)] if corpus.captioned else []
    if corpus.labelled:
        stages.append(ps3_stage(settings, corpus, after=tuple(stages)))
    if not settings.base:
        captions = Source("captioned", corpus.captioned, settings.loop.batch_size)
        unlabelled = Source("unlabelled", corpus.unlabelled, settings.loop.batch_size)
        terms: list[Term] = [FeatureLoop(captions, unlabelled if corpus.unlabelled else None)]
        if corpus.labelled:  # or the rewards would wear the names away
            terms.append(Completions(labelled_source(corpus.labelled, settings.ps3.partial_size), captions))
        stages.append(Stage("loop", corpus, settings.loop, terms))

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
    return any(corpus.labels.new.intersection(own) for own in column(corpus.validation.shards, "labels"))


def train_job(plan: TrainPlan) -> Job:
    settings, sizes = plan.settings, plan.sizes
    if plan.problem:
        raise InputError(plan.problem)
    words = None if settings.base else _words(plan)
    forms = {
        label: tuple(
            form for form in own if not words or all(word in words.vocabulary for word in tokenize(form))
        )
        for label, own in plan.forms.items()
    }
    if lacking := [label for label, own in forms.items() if not own]:
        raise InputError(
            f"The small captioner has no word vector for {listed(lacking)}; reword them with --wording, or "
            "train with tied embeddings from a hub model, as by default."
        )
    labels = LabelConstraints(forms, frozenset(forms), settings.rule) if forms else None
    has_control = sizes.captioned and (sizes.labelled or sizes.unlabelled) and not settings.no_control
    return Job(
        "train",
        settings,
        lambda loader: train(settings, _corpus(plan, words, labels, loader)),
        result=FINAL,
        control="baseline" if has_control else FINAL,
        order=("zero_shot", "baseline", "no_unlabelled", FINAL),
        counts={f"{kind}_images": count for kind, count in zip(sizes._fields[:3], sizes, strict=False)},
        split=plan.used.split(plan.earlier),
        conclude=partial(conclude, plan),
    )


def _words(plan: TrainPlan) -> WordTable:
    settings, earlier = plan.settings, start_vocabulary(plan.settings)
    if earlier and not settings.captioner.tied:  # its output layer cannot grow
        return WordTable(earlier, {})
    captions = (texts.captions for texts in plan.used.photos("captioned"))
    known = caption_vocabulary(captions, settings.captioner.min_count)
    wanted = [word for own in plan.forms.values() for form in own for word in tokenize(form)]
    table = WordTable.of(
        Vocabulary([*earlier.words, *known.words]) if earlier else known,
        settings.captioner,
        wanted if settings.captioner.tied else (),
    )
    check_start_fits(settings, table)
    return table


def _corpus(
    plan: TrainPlan, words: WordTable | None, labels: LabelConstraints | None, loader: Loader
) -> Corpus:
    settings, parts = plan.settings, [part for part in plan.used.parts if part.photos]
    pictures = [
        [
            shard
            for shard in loader.prepared(part.data, captioned=False).shards
            if part.photos.keys() & column([shard], "id")
        ]
        for part in parts
    ]
    features = loader.features(*pictures)
    repeats = balanced_repeats(
        {label: plan.used.label_counts[label] for label in plan.forms if settings.ps3.balance}
    )

    def photos(
        kind: Kind, validation: bool = False, shards: Sequence[Sequence[Shard]] = features
    ) -> tuple[Shard, ...]:
        def rewrite(part: Part, texts: Texts) -> Texts | None:
            photo = part.photos.get(texts.id)
            return photo.texts if photo and (photo.kind, photo.is_validation) == (kind, validation) else None

        times = repeats if kind == "labelled" and not validation else None
        groups = (
            selected(own, partial(rewrite, part), times) for part, own in zip(parts, shards, strict=True)
        )
        return tuple(shard for group in groups for shard in group)

    validation = LabelledValidation(
        photos("captioned", True),
        photos("labelled", True),
        photos("captioned", True, pictures) + photos("labelled", True, pictures),
        forms=labels.forms if labels else {},
        quick_photos=_QUICK_PHOTOS[bool(settings.base)],
    )
    corpus = Corpus(
        photos("captioned"),
        validation,
        words,
        photos("labelled"),
        photos("unlabelled"),
        labels,
        unmentioned=plan.new,
        earlier_names=start_names(settings),
        channels=loader.channels,
    )
    if not corpus.captioned and not (corpus.labelled and settings.base):
        raise InputError("No photo to train on can be read; see skipped.json in the prepared data.")
    return corpus
