"""Constrained beam search on the decoded text, so that it serves any tokenizer and any script.

Each state of a guide has a beam, and so has each step into a phrase that it asks for. A hypothesis is safe
while it knows ids that finish it within the limit. The first of those is always tried, so a search that
starts safe ends with an accepted caption.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from raycap.decoding.automata import Automaton
from raycap.decoding.guide import Guide, Reading
from raycap.decoding.protocol import Decoder
from raycap.decoding.search import Found, Noise, beam_search, without_banned
from raycap.decoding.settings import SearchSettings
from raycap.decoding.tables import Tables
from raycap.text.vocabulary import END, Codec, Vocabulary

Ids = tuple[int, ...]
_SPARE_PIECES = 16  # looked at beyond the beam's size, since some are barred
_MOST_PHRASES = 24  # begun by one hypothesis in one step
_LONGEST_RISK = 2  # "dog" is barred, but two more pieces may make it "dog-like"


class _Path(NamedTuple):
    image: int
    ids: Ids
    reading: Reading | None
    """None in the middle of a letter."""
    score: float = 0.0
    parent: int = 0
    depth: int = 0
    """Pieces into a phrase that the guide asks for."""
    ways: tuple[Ids, ...] = ()
    """What it might go on with. If it is safe, the first one finishes it."""
    risk: int = 0
    """For how many pieces it has not been safe."""


def constrained_search(
    model: Decoder,
    features: Tensor,
    settings: SearchSettings,
    automata: Sequence[Automaton],
    codec: Codec,
    noise: Noise | None = None,
) -> Found:
    """Where each id is a word, the automata run as tables on the device."""
    if isinstance(codec, Vocabulary):
        return beam_search(model, features, settings, Tables.of(automata, codec, features.device), noise)
    return guided_search(model, features, settings, [Guide(words=own) for own in automata], codec, noise)


def fewest_ids(guide: Guide, codec: Codec) -> int | None:
    """The length that a search needs, or None if it knows no accepted caption."""
    start = _start(guide, codec, math.inf)
    return None if start.risk else len(start.ways[0])


@torch.no_grad()
def guided_search(
    model: Decoder,
    features: Tensor,
    settings: SearchSettings,
    guides: Sequence[Guide],
    codec: Codec,
    noise: Noise | None = None,
) -> Found:
    steps, every = settings.max_words + 1, torch.arange(len(features), device=features.device)
    live = [
        _start(guide, codec, settings.max_words)._replace(image=image) for image, guide in enumerate(guides)
    ]
    best = [path._replace(score=-math.inf) for path in live]
    memory = model.encode(features)
    state, words = model.start(memory, every), torch.full_like(every, END)

    for step in range(steps):
        log_probabilities, state = model.step(memory, state, words)
        written = every.new_tensor([path.ids for path in live])
        offers = _offers(
            live, without_banned(log_probabilities, written, settings), settings.beam_size, noise
        )
        left, grown, places, tried = settings.max_words - step, [], Counter[object](), Counter[int]()
        for score, row, piece, is_asked_for in sorted(offers, reverse=True):
            path = live[row]
            is_hopeless = score / steps**settings.length_penalty <= best[path.image].score
            if is_hopeless or (tried[row] >= settings.beam_size and not is_asked_for):
                continue
            if piece == END:
                is_done = path.reading and path.reading.accepted and (path.reading.whole or not left)
                child = path._replace(depth=0) if is_done else None
            else:
                child = _grown(path, piece, guides[path.image], codec, left - 1) if left else None
            if child is None:
                continue
            tried[row] += not (child.risk or child.depth)
            beam = child.image, child.reading and child.reading.state, child.depth, bool(child.risk)
            places[beam] += 1
            if places[beam] > (1 if child.risk and child.reading else settings.beam_size):
                continue
            if piece != END:
                grown.append(child._replace(score=score, parent=row))
            elif (ranked := score / (step + 1) ** settings.length_penalty) > best[path.image].score:
                best[path.image] = path._replace(score=ranked)
        live = [one for one in grown if one.score / steps**settings.length_penalty > best[one.image].score]
        if not live:
            break
        state = model.reorder(state, every.new_tensor([path.parent for path in live]))
        words = every.new_tensor([path.ids[-1] for path in live])
    ids = every.new_tensor([[*path.ids, *[END] * (steps - len(path.ids))] for path in best])
    return Found(ids, torch.tensor([path.score for path in best], device=features.device))


def _offers(
    live: list[_Path], log_probabilities: Tensor, beam_size: int, noise: Noise | None
) -> list[tuple[float, int, int, bool]]:
    """Each has its score, its row, its piece, and whether it is END or starts one of the row's ways."""
    top = log_probabilities.topk(min(beam_size + _SPARE_PIECES, log_probabilities.shape[1])).indices.tolist()
    asked = [{END, *(way[0] for way in path.ways if way)} for path in live]
    pairs = [(row, piece) for row, own in enumerate(top) for piece in sorted({*own, *asked[row]})]
    values = log_probabilities[tuple(torch.tensor(pairs, device=log_probabilities.device).T)]
    offers, begun = [], Counter[int]()
    scored = zip((noise.added_to(values) if noise else values).tolist(), pairs, strict=True)
    for value, (row, piece) in sorted(scored, reverse=True):
        begun[row] += piece in asked[row]
        finishes = piece == END or any(way[:1] == (piece,) for way in live[row].ways[:1])
        is_asked_for = finishes or (piece in asked[row] and begun[row] <= _MOST_PHRASES)
        offers += [(live[row].score + value, row, piece, is_asked_for)] * (value > -math.inf)
    return offers


@lru_cache(maxsize=1 << 10)
def _start(guide: Guide, codec: Codec, left: float) -> _Path:
    return _with_ways(_Path(0, (), guide.read("")), _ways(guide, codec, ""), guide, codec, left)


def _grown(path: _Path, piece: int, guide: Guide, codec: Codec, left: int) -> _Path | None:
    """None if it leads nowhere."""
    ids = (*path.ids, piece)
    if (draft := codec.draft(ids)) is None:
        return None
    text, is_whole = draft
    reading = guide.read(text) if is_whole else None
    ways = [way[1:] for way in path.ways if way[:1] == (piece,)]
    is_inside = bool(ways) and not (reading and path.reading and reading.state != path.reading.state)
    is_inside &= not (reading and reading.accepted)
    if reading and not (is_inside and path.reading):
        ways += _ways(guide, codec, text)
    child = path._replace(ids=ids, reading=reading, depth=(path.depth + 1) * is_inside)
    child = _with_ways(child, ways, guide, codec, left)
    return child if child.risk <= _LONGEST_RISK else None


def _ways(guide: Guide, codec: Codec, text: str) -> list[Ids]:
    spelt = (codec.spelling(ending, is_first=not text) for ending in guide.endings(text))
    return [way for way in spelt if way is not None]


def _with_ways(path: _Path, ways: list[Ids], guide: Guide, codec: Codec, left: float) -> _Path:
    if path.reading and path.reading.accepted:
        ways = [(), *ways]
    fitting = sorted((way for way in dict.fromkeys(ways) if len(way) <= left), key=len)
    for way in fitting:
        draft = codec.draft(path.ids + way)
        if draft and draft[1] and guide.read(draft[0]).accepted:
            return path._replace(ways=(way, *fitting), risk=0)
    return path._replace(ways=(), risk=path.risk + 1 if path.reading else max(path.risk, 1))
