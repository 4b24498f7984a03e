"""The shards and words of a PS3 job. Workers get no training file that holds a hidden caption."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from raycap.data.holdout import scored_forms
from raycap.data.prepared import PreparedData
from raycap.data.selection import Texts, select
from raycap.data.shards import Shard
from raycap.decoding.labels import LabelConstraints
from raycap.errors import InputError
from raycap.evaluation.novel import NovelObjects
from raycap.recipes.curriculum import Curriculum
from raycap.recipes.lexicon import Lexicon
from raycap.recipes.supplies import Supplies
from raycap.recipes.workshop import Corpus
from raycap.runs.home import cache
from raycap.text.vocabulary import Vocabulary

_NAMES_SHOWN = 12
_MOST_REPEATS = 8


@dataclass(frozen=True)
class LabelledCorpus(Corpus):
    constraints: LabelConstraints
    novel: NovelObjects
    labelled: tuple[Shard, ...]
    """Training images with a label that the model can say."""
    partial: tuple[Shard, ...]
    """Those of them that PS3 completes."""
    labelled_val: tuple[Shard, ...]
    """The validation images of `--labelled`."""
    unmentioned: tuple[str, ...] = ()
    """The new labels that captioned images can be taken to lack."""


def label_constraints(curriculum: Curriculum, vocabulary: Vocabulary) -> LabelConstraints:
    forms, rule = curriculum.forms(vocabulary), curriculum.settings.rule
    new = frozenset(curriculum.new.keys() & forms.keys())
    if not (new if rule.require_new else forms):
        raise InputError(
            f"No label to teach has a vector ({_names(list(curriculum.new or curriculum.label_counts))}); "
            "give other --captioner.vectors, or leave them out for a hub model's."
        )
    return LabelConstraints(forms, new, rule)


def describe_labels(
    curriculum: Curriculum, constraints: LabelConstraints
) -> tuple[dict[str, int], list[str]]:
    """Counts for the run's record, and the same as lines for the user."""
    counts: Counter[str] = Counter()
    for labels in curriculum.label_sets():
        usable = constraints.forms.keys() & labels
        counts["images"] += 1
        counts["images_without_label"] += not usable
        counts["images_with_one_label"] += len(usable) == 1
        counts["images_with_more_labels_than_drawn"] += len(usable) > constraints.rule.drawn
        counts["images_with_new_label"] += bool(usable & constraints.new)
    lacking = sorted(curriculum.label_counts.keys() - constraints.forms.keys())
    counts.update(
        labels=len(constraints.forms), new_labels=len(constraints.new), labels_without_vector=len(lacking)
    )
    lines = [
        f"{counts['labels']:,} labels, {counts['new_labels']:,} new: {_names(sorted(constraints.new))}",
        f"Of {counts['images']:,} training images {counts['images_with_new_label']:,} have a new label; "
        f"{counts['images_without_label']:,} have no label, {counts['images_with_one_label']:,} one, and "
        f"{counts['images_with_more_labels_than_drawn']:,} more than {constraints.rule.drawn}",
    ]
    if lacking:
        lines.append(f"Left out, for lack of a word vector: {len(lacking):,} labels ({_names(lacking)})")
    return dict(counts), lines


def labelled_corpus(
    curriculum: Curriculum,
    lexicon: Lexicon,
    constraints: LabelConstraints,
    data: PreparedData,
    supplies: Supplies,
) -> LabelledCorpus:
    other = supplies.prepared(curriculum.labelled, captioned=False) if curriculum.labelled else None
    has_own_labels = any(curriculum.own_labels(texts).labels for texts in data.texts("train"))
    train, val, other_train, other_val = supplies.features(
        data.split("train") if has_own_labels else data.captioned("train"),
        data.captioned("val"),
        other.split("train") if other else (),
        other.split("val") if other else (),
    )

    def with_any_of(
        wanted: frozenset[str], repeats: Callable[[Texts], int] | None = None
    ) -> tuple[Shard, ...]:
        def labels_alone(label: Callable[[Texts], Texts], prefix: str) -> Callable[[Texts], Texts | None]:
            def rewrite(texts: Texts) -> Texts | None:
                labels = label(texts).labels
                return None if wanted.isdisjoint(labels) else Texts(prefix + texts.id, (), labels)

            return rewrite

        own = _select(train, labels_alone(curriculum.own_labels, ""), repeats)
        # Two data sets may use one id.
        return own + _select(other_train, labels_alone(curriculum.object_labels, "labelled/"), repeats)

    def balanced(texts: Texts) -> int:
        counts = [curriculum.label_counts[label] for label in texts.labels if label in constraints.new]
        return (
            min(round(commonest / min(counts)), _MOST_REPEATS)
            if counts and curriculum.settings.ps3.balance
            else 1
        )

    commonest = max((curriculum.label_counts[label] for label in constraints.new), default=0)
    labelled = with_any_of(frozenset(constraints.forms))
    corpus = LabelledCorpus(
        train=_select(train, curriculum.visible),
        val=_select(val, curriculum.own_labels),
        lexicon=lexicon,
        source_format=data.source_format,
        constraints=constraints,
        novel=NovelObjects(scored_forms(curriculum.settings.hold_out, curriculum.new)),
        labelled=labelled,
        partial=with_any_of(
            constraints.new if constraints.rule.require_new else frozenset(constraints.forms), balanced
        ),
        labelled_val=_select(other_val, curriculum.object_labels),
    )
    if not corpus.train or not corpus.partial:
        raise InputError("No image to train on can be read; see skipped.json in the prepared data.")
    return corpus


def _select(
    shards: Sequence[Shard],
    rewrite: Callable[[Texts], Texts | None],
    repeats: Callable[[Texts], int] | None = None,
) -> tuple[Shard, ...]:
    return select(shards, rewrite, cache("selections", ""), repeats)


def _names(labels: Sequence[str]) -> str:
    return ", ".join([*labels[:_NAMES_SHOWN], *["..."] * (len(labels) > _NAMES_SHOWN)])
