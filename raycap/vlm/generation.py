"""The search for a base's captions. It pays for constraints only where a plain beam search breaks them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from raycap.decoding.caption_constraints import Constraints
from raycap.decoding.protocol import Decoder, PhotoSubset
from raycap.decoding.sampling import sample
from raycap.decoding.search import Noise, beam_search
from raycap.decoding.settings import SearchSettings
from raycap.decoding.text_automaton import TextAutomaton, text_automaton
from raycap.decoding.text_search import Ids, text_beam_search
from raycap.models.generation import Generated
from raycap.text.vocabulary import END
from raycap.vlm.tokenizer import SubwordTokenizer

BEAM_MARGIN = 2.0
"""A hypothesis whose log-probability is so far below the best of its beam hardly ever wins."""


@torch.no_grad()
def search_captions(
    decoder: Decoder,
    tokenizer: SubwordTokenizer,
    search: SearchSettings,
    constraints: Sequence[Sequence[Constraints]],
    noise: Noise | None = None,
) -> list[Generated | None]:
    """Each photo has a list of constraints, from strict to loose. The first that allows a caption counts.

    With `noise`, the captions are samples.
    """
    captions: list[Generated | None] = [None] * decoder.photos

    # The unconstrained caption may do. It seldom does where the constraints say how it must open.
    unconstrained: dict[int, Ids] = {}
    photos = [photo for photo in range(decoder.photos) if not constraints[photo][0].openings]
    if photos:
        subset = PhotoSubset(decoder, photos)
        if noise:
            all_ids = sample(subset, 1, search.max_words).ids[:, 0]
        else:
            all_ids = beam_search(subset, search, margin=BEAM_MARGIN).ids
        for photo, ids in zip(photos, all_ids.tolist(), strict=True):
            automaton, text = text_automaton(constraints[photo][0]), tokenizer.text(ids)
            reading = automaton.read(text)
            if reading.is_accepted and (reading.may_end or _is_cut(ids, search)):
                captions[photo] = _as_generated(ids, tokenizer, search, automaton)
            elif automaton.has_its_form(text) and not noise:  # a loop's length is none to expect
                unconstrained[photo] = tuple(ids[: ids.index(END)])

    for level in range(max(map(len, constraints))):
        photos = [
            photo
            for photo in range(decoder.photos)
            if captions[photo] is None and level < len(constraints[photo])
        ]
        if not photos:
            break
        found = text_beam_search(
            PhotoSubset(decoder, photos),
            search,
            [constraints[photo][level] for photo in photos],
            tokenizer,
            noise,
            unconstrained=[unconstrained.get(photo, ()) for photo in photos],
        )
        for photo, found_ids in zip(photos, found.rows(), strict=True):
            if found_ids is not None:
                automaton = text_automaton(constraints[photo][level])
                captions[photo] = _as_generated(found_ids, tokenizer, search, automaton)
    return captions


def search_within_limits(
    decoder: Decoder,
    tokenizer: SubwordTokenizer,
    search: SearchSettings,
    constraints: Sequence[Sequence[Constraints]],
    max_characters: Sequence[int | None],
    noise: Noise | None = None,
) -> list[Generated | None]:
    """As `search_captions`. One that is too long ends earlier or, to keep a name, is searched anew."""
    captions = search_captions(decoder, tokenizer, search, constraints, noise)
    to_search_anew = {}
    for photo, (caption, limit) in enumerate(zip(captions, max_characters, strict=True)):
        if caption and limit is not None and len(caption.text) > limit:
            limited = [replace(level, max_characters=limit) for level in constraints[photo]]
            shorter = _ended_earlier(caption.text, text_automaton(limited[0]))
            captions[photo] = Generated(shorter, is_cut=False) if shorter else None
            if not shorter:
                to_search_anew[photo] = limited

    if to_search_anew:
        subset = PhotoSubset(decoder, list(to_search_anew))
        found = search_captions(subset, tokenizer, search, list(to_search_anew.values()), noise)
        for photo, caption in zip(to_search_anew, found, strict=True):
            captions[photo] = caption
    return captions


def _ended_earlier(text: str, automaton: TextAutomaton) -> str | None:
    form = automaton.constraints.form
    endings = form.earlier_endings(text) if form else ()
    return next((shorter for shorter in endings if automaton.read(shorter).is_finished), None)


def _as_generated(
    ids: list[int], tokenizer: SubwordTokenizer, search: SearchSettings, automaton: TextAutomaton
) -> Generated:
    """A caption that the length limit cut is ended earlier, where it then still meets its constraints."""
    text, is_cut = tokenizer.text(ids), _is_cut(ids, search)
    if is_cut:
        text = _ended_earlier(text, automaton) or text
    return Generated(automaton.restore_case(text), is_cut)


def _is_cut(ids: list[int], search: SearchSettings) -> bool:
    return END not in ids[: search.max_words]


def with_room_for(
    phrases: Iterable[str], search: SearchSettings, tokenizer: SubwordTokenizer
) -> SearchSettings:
    """A longer limit, so that the longest of these names or facts does not cost a caption its end."""
    longest = max((len(tokenizer.spelling(phrase)) for phrase in phrases), default=0)
    return search.model_copy(update={"max_words": search.max_words + longest})
