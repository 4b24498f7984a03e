"""How a base writes the captions of photos whose names are known."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from raycap.decoding.guide import Guide
from raycap.decoding.guided import guided_search
from raycap.decoding.protocol import Decoder
from raycap.decoding.search import Noise, beam_search
from raycap.decoding.settings import SearchSettings
from raycap.models.naming import Naming, Verdict
from raycap.models.pretrained import PretrainedCaptioner
from raycap.text.vocabulary import END, Codec


class Written(NamedTuple):
    text: str
    is_cut: bool
    """Whether the limit ended it, and not the model."""

    @classmethod
    def of(cls, ids: list[int], codec: Codec, search: SearchSettings) -> "Written":
        return cls(codec.text(ids), END not in ids[: search.max_words])


def offered(model: PretrainedCaptioner, features: Tensor, naming: Naming, found: Sequence[Verdict]) -> Tensor:
    """The features, with each photo's names in its prompt."""
    return model.prompted(features, [naming.offer(model.base.settings.prompt, one) for one in found])


def with_room(search: SearchSettings, model: PretrainedCaptioner, naming: Naming) -> SearchSettings:
    """A long name must not cost a caption its end."""
    longest = max(len(model.codec.spelling(name.said[0])) for name in naming.names.values())
    return search.model_copy(update={"max_words": search.max_words + longest})


def write(
    model: Decoder,
    codec: Codec,
    features: Tensor,
    search: SearchSettings,
    guides: Sequence[Sequence[Guide]],
    noise: Noise | None = None,
) -> list[Written | None]:
    """For each photo a caption by the first of its guides that accepts any."""
    done: list[Written | None] = [None] * len(guides)
    # A guide that only forbids is mostly met by the plain search, which is the faster.
    asking = [own[0].names or own[0].must or own[0].words or noise for own in guides]
    if rows := [row for row, asks in enumerate(asking) if not asks]:
        for row, ids in zip(rows, beam_search(model, features[rows], search).ids.tolist(), strict=True):
            reading = guides[row][0].read((plain := Written.of(ids, codec, search)).text)
            done[row] = plain if reading.accepted and reading.whole else None
    for turn in range(max(map(len, guides))):
        if rows := [row for row, own in enumerate(guides) if done[row] is None and turn < len(own)]:
            ours = [guides[row][turn] for row in rows]
            found = guided_search(model, features[rows], search, ours, codec, noise)
            for row, guide, ids, exists in zip(rows, ours, found.ids.tolist(), found.exists, strict=True):
                text, is_cut = Written.of(ids, codec, search)
                done[row] = Written(guide.as_written(text), is_cut) if exists else None
    return done
