"""PS3: pre-train on the captions, then train on with completed labels and, as a control, without them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from raycap.data.holdout import scored_forms
from raycap.data.selection import Texts
from raycap.data.settings import SCENES
from raycap.data.shards import Shard
from raycap.decoding.labels import LabelConstraints
from raycap.engine.datasets import DataSet, texts_of
from raycap.engine.job import Job
from raycap.engine.loader import Loader, selected
from raycap.engine.stage import Corpus, Source, Stage, Term
from raycap.errors import InputError
from raycap.evaluation.novel import NovelObjects
from raycap.evaluation.validation import NovelValidation
from raycap.models.base import codec_of
from raycap.models.word_table import WordTable, caption_vocabulary
from raycap.recipes.corpus import captioned_corpus, check_start_fits, start_names, start_of, start_vocabulary
from raycap.recipes.labels import LabelPlan, balanced_repeats, listed
from raycap.recipes.settings import LabelTeachingSettings, PS3Settings
from raycap.terms.anchor import AnchoredCrossEntropy
from raycap.terms.captions import CrossEntropy, FirstCrossEntropy
from raycap.terms.completions import Completions, labelled_source
from raycap.terms.predictor import LabelPrediction, constrained_captions
from raycap.text.labels import Mentions

# The rows of the paper's Table 1, in its order.
_ROWS = ("baseline", "baseline_cbs", "ps3", "ps3_cbs", "baseline_cbs_true", "ps3_cbs_true", "all_captions")


def xe_stage(settings: LabelTeachingSettings, corpus: Corpus) -> Stage:
    captions = Source("captioned", corpus.captioned, settings.xe.batch_size)
    return Stage("xe", corpus, settings.xe, [FirstCrossEntropy(captions)], start=start_of(settings))


def ps3_stage(settings: LabelTeachingSettings, corpus: Corpus, after: tuple[Stage, ...]) -> Stage:
    own, on_base = settings.ps3, bool(settings.base)
    captions = Source("captioned", corpus.captioned, own.captioned_size)
    labels = labelled_source(corpus.labelled, own.partial_size if corpus.captioned else own.batch_size)
    terms: list[Term] = (
        [(AnchoredCrossEntropy if on_base else CrossEntropy)(captions)] if corpus.captioned else []
    )
    terms.append(Completions(labels, look_alikes=captions if corpus.captioned else None))
    # What concerns the labels is in their term, so that it does not decide the control.
    schedule = own.model_copy(
        update={"batch_size": own.captioned_size, "contrast": 0.0, "balance": False, "name_weight": 1.0}
    )
    return Stage("ps3", corpus, schedule, terms, after=after, start=start_of(settings), compared=True)


def ps3(settings: PS3Settings, corpus: Corpus) -> list[Stage]:
    before = () if settings.start else (xe_stage(settings, corpus),)
    taught = ps3_stage(settings, corpus, before)
    return [*before, taught.without("labelled", name="baseline"), taught]


def table(
    settings: PS3Settings, corpus: Corpus, unhidden: Corpus, labelled: tuple[Shard, ...]
) -> list[Stage]:
    """Also the baseline had no caption been hidden, and both models under constraints from labels."""
    fresh = settings.model_copy(update={"start": None})
    xe_all = replace(xe_stage(fresh, unhidden), name="xe_all")
    all_captions = ps3_stage(fresh, unhidden, (xe_all,)).without("labelled", name="all_captions")
    photos = Source("labelled", labelled, settings.predictor.batch_size, ("captions", "features", "labels"))
    predictor = Stage("labels", corpus, settings.predictor, [LabelPrediction(photos)], ("predictor",))
    *before, baseline, taught = ps3(settings, corpus)
    compared = [
        replace(own, judged_with=(predictor,), variants=constrained_captions) for own in (baseline, taught)
    ]
    return [xe_all, all_captions, *before, predictor, *compared]


def ps3_job(settings: PS3Settings, data: DataSet, labelled: DataSet | None = None) -> Job:
    """Checks all that can be checked without Ray."""
    plan = LabelPlan(settings, data, labelled)
    if not any(plan.visible_captions()):
        raise InputError("--hold-out hides every caption; hold out rarer words.")
    base = settings.pretrained
    words = None if base else _words(plan)
    forms = plan.forms(codec_of(base) if base else words.vocabulary)  # type: ignore[union-attr]
    labels = LabelConstraints(forms, frozenset(plan.new.keys() & forms.keys()), settings.rule)
    if not (labels.new if settings.rule.require_new else forms):
        raise InputError(
            f"No label to teach has a vector ({listed(list(plan.new or plan.label_counts))}); "
            "give other --captioner.vectors, or leave them out for a hub model's."
        )
    counts, lines = _describe(plan, labels)
    return Job(
        "ps3",
        settings,
        lambda loader: _stages(plan, words, labels, loader),
        result="ps3",
        control="baseline",
        order=_ROWS,
        lines=lines,
        counts=counts,
    )


def _words(plan: LabelPlan) -> WordTable:
    settings, known = plan.settings, start_vocabulary(plan.settings)
    if known and (leaked := Mentions(plan.hidden)(*known.words)):
        raise InputError(
            f"{settings.start}: its vocabulary has the held-out {min(leaked)!r}, so it has seen such "
            "captions; start from another model, or leave out --start."
        )
    known = known or caption_vocabulary(plan.visible_captions(), settings.captioner.min_count)
    words = WordTable.of(known, settings.captioner, plan.label_words())
    check_start_fits(settings, words)
    return words


def _stages(
    plan: LabelPlan, words: WordTable | None, labels: LabelConstraints, loader: Loader
) -> list[Stage]:
    settings, data = plan.settings, loader.prepared(plan.data)
    other = loader.prepared(plan.labelled, captioned=False) if plan.labelled else None
    has_own_labels = any(plan.own_labels(texts).labels for texts in data.texts("train"))
    photos = data.captioned("val")
    train, val, other_train, other_val = loader.features(
        data.split("train") if has_own_labels else data.captioned("train"),
        photos,
        other.split("train") if other else (),
        other.split("val") if other else (),
    )

    def with_any_of(
        wanted: frozenset[str], repeats: Callable[[Texts], int] | None = None
    ) -> tuple[Shard, ...]:
        def labels_alone(texts: Texts) -> Texts | None:
            return None if wanted.isdisjoint(texts.labels) else Texts(texts.id, (), texts.labels)

        own = selected(train, lambda texts: labels_alone(plan.own_labels(texts)), repeats)
        return own + selected(other_train, lambda texts: labels_alone(other_labels(texts)), repeats)

    def other_labels(texts: Texts) -> Texts:
        return plan.object_labels(texts)._replace(id=f"labelled/{texts.id}")  # two data sets may use one id

    repeats = balanced_repeats(
        {label: plan.label_counts[label] for label in labels.new if settings.ps3.balance}
    )
    validation = NovelValidation(
        selected(val, plan.own_labels),
        selected(other_val, plan.object_labels),
        photos,
        data.source_format == SCENES,
        novel=NovelObjects(scored_forms(settings.hold_out, plan.new)),
    )
    corpus = Corpus(
        selected(train, plan.visible),
        validation,
        words,
        labelled=with_any_of(labels.new if labels.rule.require_new else frozenset(labels.forms), repeats),
        labels=labels,
        unmentioned=plan.seldom_named(labels.new),
        earlier_names=start_names(settings),
        channels=loader.channels,
    )
    if not corpus.captioned or not corpus.labelled:
        raise InputError("No image to train on can be read; see skipped.json in the prepared data.")
    if not settings.table:
        return ps3(settings, corpus)
    unhidden = replace(captioned_corpus(settings, data, loader), validation=validation)
    return table(settings, corpus, unhidden, with_any_of(frozenset(labels.forms)))


def _describe(plan: LabelPlan, labels: LabelConstraints) -> tuple[dict[str, int], list[str]]:
    """Counts for the run's record, and the same as lines for the user."""
    counts: Counter[str] = Counter()
    for own in plan.label_sets():
        usable = labels.forms.keys() & own
        counts["images"] += 1
        counts["images_without_label"] += not usable
        counts["images_with_one_label"] += len(usable) == 1
        counts["images_with_more_labels_than_drawn"] += len(usable) > labels.rule.drawn
        counts["images_with_new_label"] += bool(usable & labels.new)
    lacking = sorted(plan.label_counts.keys() - labels.forms.keys())
    counts.update(labels=len(labels.forms), new_labels=len(labels.new), labels_without_vector=len(lacking))
    counts["captioned_images"] = sum(1 for _ in plan.visible_captions())
    worded = [labels.forms[label][0] for label in sorted(labels.new)]
    lines = [
        f"{counts['labels']:,} labels, {counts['new_labels']:,} new: {listed(worded)}",
        f"Of {counts['images']:,} training images {counts['images_with_new_label']:,} have a new label; "
        f"{counts['images_without_label']:,} have no label, {counts['images_with_one_label']:,} one, and "
        f"{counts['images_with_more_labels_than_drawn']:,} more than {labels.rule.drawn}",
    ]
    if bare := sum(not (texts.captions or texts.labels) for texts in texts_of(plan.data, "train")):
        lines.append(
            f"{bare:,} photos have neither caption nor label, and PS3 cannot use them; `raycap train` can"
        )
    if lacking:
        lines.append(f"Left out, for lack of a word vector: {len(lacking):,} labels ({listed(lacking)})")
    if plan.hidden:
        lines.append(f"{counts['captioned_images']:,} images keep their captions")
    return dict(counts), lines
