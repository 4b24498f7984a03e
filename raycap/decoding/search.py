"""Batched constrained beam search (Anderson et al. 2018, Algorithm 2). Plain search is its one-state case.

Each state of an image's automaton has its own beam. A hypothesis is dropped once it cannot reach
acceptance in the words left or beat the best finished caption, which does not change the answer.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from raycap.decoding.protocol import Decoder
from raycap.decoding.settings import SearchSettings
from raycap.decoding.tables import Tables
from raycap.text.vocabulary import END

_WORDS_UNDER_NOISE = 10
_MOST_FIXED_ROWS = 64  # for an image
_WORDS_BETWEEN_LOOKS = 4


class Found(NamedTuple):
    ids: Tensor
    """(images, max_words + 1), padded with END."""
    score: Tensor
    """(images,): the log-probability, after the length penalty."""

    @property
    def exists(self) -> Tensor:
        """(images,): False where the automaton accepts no caption within the length limit."""
        return self.score > -math.inf


class Noise(NamedTuple):
    """Gumbel noise on each step's likeliest words. One beam samples them at temperature `scale`."""

    scale: float
    generator: torch.Generator

    def added_to(self, scores: Tensor) -> Tensor:
        uniform = torch.rand(scores.shape, generator=self.generator, device=scores.device).clamp(min=1e-20)
        return scores - self.scale * (-uniform.log()).log()


class _Hypotheses(NamedTuple):
    """Flat over all images. `parent` is the row of the last step that a hypothesis extends."""

    image: Tensor
    state: Tensor
    score: Tensor
    word: Tensor
    parent: Tensor

    def at(self, rows: Tensor) -> "_Hypotheses":
        return _Hypotheses(*(part[rows] for part in self))


@torch.no_grad()
def beam_search(
    model: Decoder,
    features: Tensor,
    settings: SearchSettings,
    tables: Tables | None = None,
    noise: Noise | None = None,
) -> Found:
    """The best caption for each image among those that its automaton accepts.

    A caption ends only when END wins a place in its state's beam, or at the length limit. Scoring END
    for every hypothesis would find likelier but useless captions, such as "a man".
    """
    tables = tables or Tables.unconstrained(len(features), features.device)
    few_rows = tables.states * settings.beam_size <= _MOST_FIXED_ROWS
    fixed = few_rows and not features.is_cpu
    return (_with_fixed_rows if fixed else _with_live_rows)(model, features, settings, tables, noise)


def _with_live_rows(
    model: Decoder, features: Tensor, settings: SearchSettings, tables: Tables, noise: Noise | None
) -> Found:
    """The least arithmetic: the model runs on live hypotheses alone."""
    steps, every = settings.max_words + 1, torch.arange(len(features), device=features.device)
    zeros = torch.zeros_like(every)
    live = _Hypotheses(every, zeros, zeros.float(), zeros + END, every)
    memory = model.encode(features)
    state = model.start(memory, every)
    ids = every.new_full((len(features), steps), END)
    best = Found(ids.clone(), torch.full_like(live.score, -math.inf))

    for step in range(steps):
        log_probabilities, state = model.step(memory, state, live.word)
        words, targets, scores = _extensions(live, ids[:, :step], log_probabilities, settings, tables, noise)
        rows, _ = allowed = (scores > -math.inf).nonzero(as_tuple=True)
        grown = _Hypotheses(live.image[rows], targets[allowed], scores[allowed], words[allowed], rows)
        beam = grown.image * tables.states + grown.state
        grown = grown.at(_best_of_each(beam, grown.score, settings.beam_size))

        ended = grown.at((grown.word == END).nonzero()[:, 0])
        ended = ended._replace(score=ended.score / (step + 1) ** settings.length_penalty)
        ended = ended.at(_best_of_each(ended.image, ended.score, 1))
        ended = ended.at((ended.score > best.score[ended.image]).nonzero()[:, 0])
        best.ids[ended.image], best.score[ended.image] = ids[ended.parent], ended.score

        could_win = grown.score / steps**settings.length_penalty > best.score[grown.image]
        live = grown.at(((grown.word != END) & could_win).nonzero()[:, 0])
        if not len(live.image):
            break
        ids, state = ids[live.parent], model.reorder(state, live.parent)
        ids[:, step] = live.word
    return best


def _with_fixed_rows(
    model: Decoder, features: Tensor, settings: SearchSettings, tables: Tables, noise: Noise | None
) -> Found:
    """Every place of every beam keeps a row. No shape depends on a result, so a GPU is not waited for."""
    images, steps, beams = len(features), settings.max_words + 1, settings.beam_size
    places = torch.arange(tables.states * beams, device=features.device)
    every, states = torch.arange(images, device=features.device), places[::beams, None] // beams
    image = every.repeat_interleave(len(places))
    score = torch.where(places == 0, 0.0, -math.inf).repeat(images)  # an empty place has no probability
    live = _Hypotheses(image, (places // beams).repeat(images), score, torch.full_like(image, END), image)
    memory = model.encode(features)
    state = model.start(memory, image)
    ids, first_row = image.new_full((len(image), steps), END), every * len(places)
    best = Found(ids[first_row], score.new_full((images,), -math.inf))

    for step in range(steps):
        log_probabilities, state = model.step(memory, state, live.word)
        words, targets, scores = _extensions(live, ids[:, :step], log_probabilities, settings, tables, noise)
        # (images, states, the extensions of an image)
        offered = torch.where(targets.view(images, 1, -1) == states, scores.view(images, 1, -1), -math.inf)
        score, chosen = (part.flatten(1) for part in offered.topk(beams))  # (images, places)
        word = words.view(images, -1).gather(1, chosen)
        parent = (first_row[:, None] + chosen // words.shape[1]).flatten()
        ids, state = ids[parent], model.reorder(state, parent)
        ids[:, step] = word.flatten()

        ended = word == END
        top, place = torch.where(ended, score / (step + 1) ** settings.length_penalty, -math.inf).max(dim=1)
        best_ids = torch.where((top > best.score)[:, None], ids[first_row + place], best.ids)
        best = Found(best_ids, top.maximum(best.score))

        goes_on = ~ended & (score / steps**settings.length_penalty > best.score[:, None])
        live = live._replace(score=torch.where(goes_on, score, -math.inf).flatten(), word=word.flatten())
        if (step + 1) % _WORDS_BETWEEN_LOOKS == 0 and not goes_on.any():
            break
    return best


def without_banned(log_probabilities: Tensor, written: Tensor, settings: SearchSettings) -> Tensor:
    """-inf for the words that each row of (rows, words so far) may not take next."""
    banned = []
    if written.shape[1] < settings.min_words:
        banned.append(written.new_full((len(written), 1), END))
    if settings.block_repeats and written.shape[1]:
        last = written[:, -1:]
        banned += [last, torch.where(written[:, :-1] == last, written[:, 1:], last)]
    return log_probabilities.scatter(1, torch.cat(banned, dim=1), -math.inf) if banned else log_probabilities


def _extensions(
    live: _Hypotheses,
    written: Tensor,
    log_probabilities: Tensor,
    settings: SearchSettings,
    tables: Tables,
    noise: Noise | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """All that could win a place: the best words of the default edge, each named word, and END.

    Gives each row's words, the states that they lead to, and their scores: -inf for a dead end.
    """
    beams, words_left = settings.beam_size, settings.max_words - written.shape[1]
    log_probabilities = without_banned(log_probabilities, written, settings)
    automaton = tables.automaton[live.image]
    at = (automaton, live.state)
    named = tables.words[automaton]  # (rows, named)
    end = named.new_full((len(named), 1), END)
    special = torch.cat([named, end], dim=1)
    offered = min(max(beams, _WORDS_UNDER_NOISE) if noise else beams, log_probabilities.shape[1])
    others = log_probabilities.scatter(1, special, -math.inf).topk(offered)

    words = torch.cat([others.indices, special], dim=1)  # (rows, offered + named + 1)
    scores = torch.cat([others.values, log_probabilities.gather(1, special)], dim=1)
    scores = live.score[:, None] + scores
    if noise:
        scores = noise.added_to(scores)
    default = tables.default_target[at][:, None].expand(-1, offered)
    states = torch.cat([default, tables.named_target[at], live.state[:, None]], dim=1)
    allowed = (tables.distance[automaton[:, None], states] < words_left) & (words != END)
    allowed[:, -1] = tables.distance[at] == 0
    return words, states, torch.where(allowed, scores, -math.inf)


def _best_of_each(group: Tensor, score: Tensor, count: int) -> Tensor:
    """The indices of the `count` highest scores of each group."""
    by_score = score.argsort(descending=True, stable=True)
    group, by_group = group[by_score].sort(stable=True)
    rank = torch.arange(len(group), device=group.device) - torch.searchsorted(group, group)
    return by_score[by_group[rank < count]]
