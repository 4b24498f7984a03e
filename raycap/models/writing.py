"""How a base writes the captions of photos whose names are known."""

from collections.abc import Sequence

from torch import Tensor

from raycap.decoding.guide import Guide
from raycap.decoding.guided import guided_search
from raycap.decoding.search import Noise, beam_search
from raycap.decoding.settings import SearchSettings
from raycap.models.naming import Naming, Verdict
from raycap.models.pretrained import PretrainedCaptioner


def offered(model: PretrainedCaptioner, features: Tensor, naming: Naming, found: Sequence[Verdict]) -> Tensor:
    """The features, with each photo's names in its prompt."""
    return model.prompted(features, [naming.offer(model.base.settings.prompt, one) for one in found])


def with_room(search: SearchSettings, model: PretrainedCaptioner, naming: Naming) -> SearchSettings:
    """A long name must not cost a caption its end."""
    longest = max(len(model.codec.spelling(name.said[0])) for name in naming.names.values())
    return search.model_copy(update={"max_words": search.max_words + longest})


def write(
    model: PretrainedCaptioner,
    features: Tensor,
    search: SearchSettings,
    guides: Sequence[Sequence[Guide]],
    noise: Noise | None = None,
) -> list[str | None]:
    """For each photo a caption by the first of its guides that accepts any."""
    texts: list[str | None] = [None] * len(guides)
    # A guide that only forbids is mostly met by the plain search, which is the faster.
    asking = [own[0].names or own[0].must or own[0].words or noise for own in guides]
    if rows := [row for row, asks in enumerate(asking) if not asks]:
        for row, ids in zip(rows, beam_search(model, features[rows], search).ids.tolist(), strict=True):
            guide = guides[row][0]
            reading = guide.read(text := model.codec.text(ids))
            texts[row] = text if reading.accepted and reading.whole else None
    for turn in range(max(map(len, guides))):
        if rows := [row for row, own in enumerate(guides) if texts[row] is None and turn < len(own)]:
            ours = [guides[row][turn] for row in rows]
            found = guided_search(model, features[rows], search, ours, model.codec, noise)
            for row, guide, ids, exists in zip(rows, ours, found.ids.tolist(), found.exists, strict=True):
                texts[row] = guide.as_written(model.codec.text(ids)) if exists else None
    return texts
