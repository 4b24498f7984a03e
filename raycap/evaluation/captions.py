"""Score a model's validation captions."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from raycap.data.shards import Shard, column
from raycap.evaluation.novel import NovelObjects
from raycap.evaluation.scenes import names_colour_and_shape
from raycap.metrics.captions import Scores, score_captions

_ARTICLES_AND_PREPOSITIONS = "a an the of in on with at to by for from into over under near through"
_COLLAPSED = 0.05
_DANGLING = frozenset(_ARTICLES_AND_PREPOSITIONS.split())


def score_validation(
    captions: Mapping[str, str],
    shards: Sequence[Shard],
    scenes: bool,
    java: bool,
    novel: NovelObjects | None = None,
) -> Scores:
    references = dict(zip(column(shards, "id"), column(shards, "captions"), strict=True))
    scores = score_with_signs(captions, references, java, novel)
    if scenes:
        texts = (captions[image_id] for image_id in references)
        scores.values["colour_and_shape"] = fmean(
            map(names_colour_and_shape, texts, column(shards, "labels"))
        )
    return scores


def score_with_signs(
    captions: Mapping[str, str],
    references: Mapping[str, Sequence[str]],
    java: bool,
    novel: NovelObjects | None = None,
) -> Scores:
    """The usual scores, and two signs of a collapse: few distinct captions, and captions that break off."""
    own = {image_id: captions[image_id] for image_id in references}
    scores = (novel.scores if novel else score_captions)(own, references, java)
    scores.values["distinct_captions"] = len(set(own.values())) / len(own)
    if scores.values["distinct_captions"] < _COLLAPSED:
        scores.notes.append(f"A model has collapsed: under {_COLLAPSED:.0%} of its captions differ.")
    scores.values["dangling_endings"] = fmean(text.rpartition(" ")[2] in _DANGLING for text in own.values())
    return scores
