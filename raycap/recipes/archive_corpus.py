"""From the plan of `raycap train` to its corpus: the words, the labels, and shards of each kind of photo."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from raycap.data.selection import Texts
from raycap.data.shards import Shard, column
from raycap.decoding.labels import LabelConstraints
from raycap.engine.loader import Loader, selected
from raycap.engine.pseudo_captions import most_trusted
from raycap.engine.stage import Corpus, Embedded
from raycap.errors import InputError
from raycap.evaluation.validation import LabelledValidation
from raycap.locations import location
from raycap.models.base import fetch_base
from raycap.models.image_text import checked_matcher
from raycap.models.trained import model_folder, read_description
from raycap.models.word_table import WordTable, caption_vocabulary
from raycap.recipes.archive.plan import TrainPlan
from raycap.recipes.archive.sorting import Kind, Part
from raycap.recipes.corpus import check_start_fits, start_names, start_vocabulary, stored_model
from raycap.recipes.labels import balanced_repeats, listed
from raycap.text.tokenizer import tokenize
from raycap.text.vocabulary import Vocabulary
from raycap.training.features import FeatureRecipe

_QUICK_PHOTOS = {True: 96, False: 512}  # by whether there is a base
ByPart = Sequence[Sequence[Shard]]
"""Shards of each data set that has a photo in use."""


def labels_of(plan: TrainPlan) -> LabelConstraints | None:
    """Refuses, before Ray starts, a label that the model which completes it cannot say."""
    settings = plan.settings
    if settings.learn_from:
        words = _teachers_words(settings.learn_from)
    else:
        words = None if settings.base else _words(plan).vocabulary
    forms = {
        label: tuple(form for form in own if not words or all(word in words for word in tokenize(form)))
        for label, own in plan.forms.items()
    }
    if lacking := [label for label, own in forms.items() if not own]:
        if settings.learn_from:
            raise InputError(
                f"{settings.learn_from}: has no word for {listed(lacking)}; reword them with --wording, or "
                "give --learn-from a run on a pretrained base."
            )
        raise InputError(
            f"The small captioner has no word vector for {listed(lacking)}; reword them with --wording, or "
            "train with tied embeddings from a hub model, as by default."
        )
    own_words = {word for label in plan.new for form in forms[label] for word in tokenize(form) if words}
    for texts in plan.used.photos("captioned") if own_words else ():
        own_words.difference_update(*map(tokenize, texts.captions))
    new = frozenset(plan.new or forms)
    return LabelConstraints(forms, new, settings.rule, frozenset(own_words)) if forms else None


def archive_corpus(plan: TrainPlan, labels: LabelConstraints | None, loader: Loader) -> Corpus:
    settings, parts = plan.settings, [part for part in plan.used.parts if part.photos]
    pictures = [_holding(loader.prepared(part.data, captioned=False).shards, part.photos) for part in parts]
    features = loader.features(*pictures)
    if settings.learn_from:
        labelled, unlabelled = _pseudo_captioned(plan, labels, parts, pictures, features, loader)
    else:
        repeats = balanced_repeats(
            {label: plan.used.label_counts[label] for label in plan.forms if settings.ps3.balance}
        )
        labelled = _of_kind("labelled", parts, features, repeats=repeats)
        unlabelled = _of_kind("unlabelled", parts, features)
    set_aside = partial(_of_kind, parts=parts, validation=True)
    validation = LabelledValidation(
        set_aside("captioned", shards=features),
        set_aside("labelled", shards=features),
        set_aside("captioned", shards=pictures) + set_aside("labelled", shards=pictures),
        forms=labels.forms if labels else {},
        quick_photos=_QUICK_PHOTOS[bool(settings.base)],
    )
    captioned = _of_kind("captioned", parts, features)
    if not (captioned or (labelled and settings.base) or ((labelled or unlabelled) and settings.learn_from)):
        raise InputError("No photo to train on can be read; see skipped.json in the prepared data.")
    written = column(labelled + unlabelled if settings.learn_from else (), "captions")
    return Corpus(
        captioned,
        validation,
        None if settings.base else _words(plan, written),
        labelled,
        unlabelled,
        labels,
        unmentioned=plan.new,
        earlier_names=start_names(settings),
        channels=loader.channels,
        embedded=_embedded(plan, parts, pictures, loader) if settings.matcher and unlabelled else None,
        drawn_captions=_jurors(plan, captioned, loader) if settings.pick and unlabelled else (),
    )


def _jurors(plan: TrainPlan, captioned: Sequence[Shard], loader: Loader) -> tuple[Shard, ...]:
    """Shards are shuffled, so the first are a random sample."""
    shards, count = [], 0
    for shard in captioned:
        if count < plan.settings.picks.jury:
            shards.append(shard)
            count += sum(map(len, column([shard], "captions")))
    return loader.drawn_by(plan.settings.backbone, shards)


def _embedded(plan: TrainPlan, parts: Sequence[Part], pictures: ByPart, loader: Loader) -> Embedded:
    model = checked_matcher(plan.settings.draws)
    recipe = FeatureRecipe(backbone=model, precision=plan.settings.precision)
    return Embedded(model, _of_kind("unlabelled", parts, loader.with_recipe(recipe).features(*pictures)))


def _words(plan: TrainPlan, written: Iterable[Sequence[str]] = ()) -> WordTable:
    settings, earlier = plan.settings, start_vocabulary(plan.settings)
    if earlier and not settings.captioner.tied:  # its output layer cannot grow
        return WordTable(earlier, {})
    captions = [*(texts.captions for texts in plan.used.photos("captioned")), *written]
    known = caption_vocabulary(captions, settings.captioner.min_count)
    wanted = [word for own in plan.forms.values() for form in own for word in tokenize(form)]
    table = WordTable.of(
        Vocabulary([*earlier.words, *known.words]) if earlier else known,
        settings.captioner,
        wanted if settings.captioner.tied else (),
    )
    check_start_fits(settings, table)
    return table


def _teachers_words(run: str) -> Vocabulary | None:
    """None for a pretrained base, which is then on disk."""
    config, vocabulary = read_description(model_folder(location(run)))
    if config.channels:
        raise InputError(f"{run}: needs bottom-up features; give --learn-from a run that sees photos.")
    if config.base:
        fetch_base(config.base)
    return None if config.base else vocabulary


def _pseudo_captioned(
    plan: TrainPlan,
    labels: LabelConstraints | None,
    parts: Sequence[Part],
    pictures: ByPart,
    features: ByPart,
    loader: Loader,
) -> tuple[tuple[Shard, ...], tuple[Shard, ...]]:
    """The labelled and the unlabelled photos whose captions by `--learn-from` are trusted, with those."""
    settings, counts = plan.settings, plan.used.label_counts
    assert settings.learn_from
    model = stored_model(settings.learn_from)
    bare = [
        _holding(
            shards,
            {name for name, own in part.photos.items() if own.kind != "captioned" and not own.is_validation},
        )
        for part, shards in zip(parts, pictures, strict=True)
    ]
    seen = loader.for_model(model).features(*bare)
    rarest_first = dict(sorted(labels.forms.items() if labels else (), key=lambda item: counts[item[0]]))
    asked = _of_kind("labelled", parts, seen) + _of_kind("unlabelled", parts, seen)
    trusted = most_trusted(loader.captioned_by(model, asked, rarest_first), settings.trusted_share)
    loader.terminal.say(
        f"Learning from {len(trusted):,} of {sum(shard.rows for shard in asked):,} photos that it captioned"
    )
    for own in list(trusted.values())[:: max(len(trusted) // 3, 1)][:3]:
        loader.terminal.say(f"  {own.id} ({own.confidence:.2f}): {own.captions[0]}")

    def with_captions(texts: Texts) -> Texts | None:
        return texts._replace(captions=trusted[texts.id].captions) if texts.id in trusted else None

    return (
        _of_kind("labelled", parts, features, change=with_captions),
        _of_kind("unlabelled", parts, features, change=with_captions),
    )


def _holding(shards: Sequence[Shard], ids: Collection[str]) -> list[Shard]:
    return [shard for shard in shards if any(name in ids for name in column([shard], "id"))]


def _of_kind(
    kind: Kind,
    parts: Sequence[Part],
    shards: ByPart,
    validation: bool = False,
    repeats: Callable[[Texts], int] | None = None,
    change: Callable[[Texts], Texts | None] = lambda texts: texts,
) -> tuple[Shard, ...]:
    def rewrite(part: Part, texts: Texts) -> Texts | None:
        photo = part.photos.get(texts.id)
        return (
            change(photo.texts) if photo and (photo.kind, photo.is_validation) == (kind, validation) else None
        )

    groups = (selected(own, partial(rewrite, part), repeats) for part, own in zip(parts, shards, strict=True))
    return tuple(shard for group in groups for shard in group)
