"""Batched constrained beam search (Anderson et al. 2018, Algorithm 2). Plain search is its one-state case.

Each state of a photo's automaton has its own beam. A hypothesis is dropped once it cannot reach
acceptance in the tokens left or beat the best finished caption, which does not change the answer.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from raycap.decoding.protocol import Decoder
from raycap.decoding.settings import SearchSettings
from raycap.decoding.tables import Tables
from raycap.text.vocabulary import END

_TOKENS_UNDER_NOISE = 10
"""With noise, at least this many of each row's likeliest tokens compete."""
_MOST_FIXED_ROWS = 64
"""Of one photo."""
STEPS_BETWEEN_SYNCS = 4
"""How often a search asks a GPU whether it can stop."""


class SearchResult(NamedTuple):
    ids: Tensor
    """(photos, max_words + 1), padded with END."""
    score: Tensor
    """(photos,): the log-probability, after the length penalty."""

    @property
    def exists(self) -> Tensor:
        """(photos,): False where the constraints allow no caption within the length limit."""
        return self.score > -math.inf

    def rows(self) -> list[list[int] | None]:
        """Each photo's ids, or None where it has no caption."""
        pairs = zip(self.ids.tolist(), self.exists.tolist(), strict=True)
        return [ids if exists else None for ids, exists in pairs]


class Noise(NamedTuple):
    """Gumbel noise on each step's likeliest tokens. One beam then samples them at temperature `scale`."""

    scale: float
    generator: torch.Generator

    def added_to(self, scores: Tensor) -> Tensor:
        uniform = torch.rand(scores.shape, generator=self.generator, device=scores.device).clamp(min=1e-20)
        return scores - self.scale * (-uniform.log()).log()


class _Hypotheses(NamedTuple):
    """Those of all photos together. Each field is (rows,)."""

    photo: Tensor
    automaton_state: Tensor
    score: Tensor
    last_token: Tensor
    parent: Tensor
    """The row of the last step that a hypothesis extends."""

    def at(self, rows: Tensor) -> "_Hypotheses":
        return _Hypotheses(*(field[rows] for field in self))

    def where(self, condition: Tensor) -> "_Hypotheses":
        return self.at(condition.nonzero()[:, 0])


class _Extensions(NamedTuple):
    """The tokens that could extend each hypothesis. Each field is (rows, candidates)."""

    token: Tensor
    automaton_state: Tensor
    score: Tensor
    """Of the whole hypothesis, and -inf for a dead end."""


@torch.no_grad()
def beam_search(
    decoder: Decoder,
    settings: SearchSettings,
    tables: Tables | None = None,
    noise: Noise | None = None,
    margin: float = math.inf,
) -> SearchResult:
    """The best caption for each photo among those that its automaton accepts.

    A caption ends only when END wins a place in its state's beam, or at the length limit. Scoring END
    for every hypothesis would find likelier but useless captions, such as "a man".

    A hypothesis is dropped if its log-probability is more than `margin` below the best of its beam
    (Freitag and Al-Onaizan 2017). So a beam is wide only where the model is in doubt.
    """
    tables = tables or Tables.unconstrained(decoder.photos, decoder.device)
    has_few_rows = tables.states * settings.beam_size <= _MOST_FIXED_ROWS
    if has_few_rows and decoder.device.type != "cpu":
        return _search_with_fixed_rows(decoder, settings, tables, noise, margin)
    return _search_with_live_rows(decoder, settings, tables, noise, margin)


def _search_with_live_rows(
    decoder: Decoder, settings: SearchSettings, tables: Tables, noise: Noise | None, margin: float = math.inf
) -> SearchResult:
    """The least arithmetic: the model runs on live hypotheses alone."""
    steps = settings.max_words + 1
    photos = torch.arange(decoder.photos, device=decoder.device)
    zeros = torch.zeros_like(photos)
    live = _Hypotheses(
        photos, automaton_state=zeros, score=zeros.float(), last_token=zeros + END, parent=photos
    )
    state = decoder.start(photos)
    ids = photos.new_full((decoder.photos, steps), END)
    best = SearchResult(ids.clone(), torch.full_like(live.score, -math.inf))

    for step in range(steps):
        log_probabilities, state = decoder.step(state, live.last_token)
        extensions = _extensions(live, ids[:, :step], log_probabilities, settings, tables, noise)

        # Keep the best extensions for each state of each photo.
        rows, columns = (extensions.score > -math.inf).nonzero(as_tuple=True)
        extended = _Hypotheses(
            photo=live.photo[rows],
            automaton_state=extensions.automaton_state[rows, columns],
            score=extensions.score[rows, columns],
            last_token=extensions.token[rows, columns],
            parent=rows,
        )
        beam = extended.photo * tables.states + extended.automaton_state
        extended = extended.at(_best_of_each(beam, extended.score, settings.beam_size, margin))

        # One that has ended may be its photo's best caption so far.
        ended = extended.where(extended.last_token == END)
        ended = ended._replace(score=ended.score / (step + 1) ** settings.length_penalty)
        ended = ended.at(_best_of_each(ended.photo, ended.score, 1))
        ended = ended.where(ended.score > best.score[ended.photo])
        best.ids[ended.photo] = ids[ended.parent]
        best.score[ended.photo] = ended.score

        could_win = extended.score / steps**settings.length_penalty > best.score[extended.photo]
        live = extended.where((extended.last_token != END) & could_win)
        if not len(live.photo):
            break
        state = decoder.reorder(state, live.parent)
        ids = ids[live.parent]
        ids[:, step] = live.last_token
    return best


def _search_with_fixed_rows(
    decoder: Decoder, settings: SearchSettings, tables: Tables, noise: Noise | None, margin: float = math.inf
) -> SearchResult:
    """Every place of every beam keeps a row. No shape depends on a result, so a GPU is not waited for."""
    photos, device = decoder.photos, decoder.device
    steps = settings.max_words + 1
    places = torch.arange(tables.states * settings.beam_size, device=device)  # of one photo
    automaton_states = torch.arange(tables.states, device=device)[:, None]
    photo_of_row = torch.arange(photos, device=device).repeat_interleave(len(places))
    first_row = torch.arange(photos, device=device) * len(places)

    live = _Hypotheses(
        photo=photo_of_row,
        automaton_state=(places // settings.beam_size).repeat(photos),
        score=torch.where(places == 0, 0.0, -math.inf).repeat(photos),  # an empty place has no probability
        last_token=torch.full_like(photo_of_row, END),
        parent=photo_of_row,
    )
    state = decoder.start(photo_of_row)
    ids = photo_of_row.new_full((len(photo_of_row), steps), END)
    best = SearchResult(ids[first_row], live.score.new_full((photos,), -math.inf))

    for step in range(steps):
        log_probabilities, state = decoder.step(state, live.last_token)
        extensions = _extensions(live, ids[:, :step], log_probabilities, settings, tables, noise)

        # (photos, automaton states, a photo's extensions)
        reaches_state = extensions.automaton_state.view(photos, 1, -1) == automaton_states
        top = torch.where(reaches_state, extensions.score.view(photos, 1, -1), -math.inf).topk(
            settings.beam_size
        )
        is_too_unlikely = top.values < top.values[..., :1] - margin
        score = top.values.masked_fill(is_too_unlikely, -math.inf).flatten(1)
        chosen = top.indices.flatten(1)  # (photos, places)
        token = extensions.token.view(photos, -1).gather(1, chosen)
        parent = (first_row[:, None] + chosen // extensions.token.shape[1]).flatten()
        state = decoder.reorder(state, parent)
        ids = ids[parent]
        ids[:, step] = token.flatten()

        has_ended = token == END
        final_score = torch.where(has_ended, score / (step + 1) ** settings.length_penalty, -math.inf)
        top_score, top_place = final_score.max(dim=1)
        is_better = top_score > best.score
        best_ids = torch.where(is_better[:, None], ids[first_row + top_place], best.ids)
        best = SearchResult(best_ids, top_score.maximum(best.score))

        goes_on = ~has_ended & (score / steps**settings.length_penalty > best.score[:, None])
        live = live._replace(
            score=torch.where(goes_on, score, -math.inf).flatten(), last_token=token.flatten()
        )
        if (step + 1) % STEPS_BETWEEN_SYNCS == 0 and not goes_on.any():
            break
    return best


def without_banned(log_probabilities: Tensor, written: Tensor, settings: SearchSettings) -> Tensor:
    """With -inf for the tokens that may not follow each row of `written`, which is (rows, tokens so far)."""
    rows, length = written.shape
    banned = []
    if length < settings.min_words:
        banned.append(written.new_full((rows, 1), END))
    if settings.block_repeats and length:
        last = written[:, -1:]
        followed_it_before = torch.where(written[:, :-1] == last, written[:, 1:], last)
        banned += [last, followed_it_before]
    if not banned:
        return log_probabilities
    return log_probabilities.scatter(1, torch.cat(banned, dim=1), -math.inf)


def _extensions(
    live: _Hypotheses,
    written: Tensor,
    log_probabilities: Tensor,
    settings: SearchSettings,
    tables: Tables,
    noise: Noise | None,
) -> _Extensions:
    """All that could win a place: the best tokens of the default edge, each named word, and END last."""
    log_probabilities = without_banned(log_probabilities, written, settings)
    automaton = tables.automaton[live.photo]
    named_words = tables.words[automaton]  # (rows, named words)
    end = named_words.new_full((len(named_words), 1), END)
    special = torch.cat([named_words, end], dim=1)

    ordinary_count = max(settings.beam_size, _TOKENS_UNDER_NOISE) if noise else settings.beam_size
    ordinary_count = min(ordinary_count, log_probabilities.shape[1])
    ordinary = log_probabilities.scatter(1, special, -math.inf).topk(ordinary_count)

    tokens = torch.cat([ordinary.indices, special], dim=1)
    scores = live.score[:, None] + torch.cat([ordinary.values, log_probabilities.gather(1, special)], dim=1)
    if noise:
        scores = noise.added_to(scores)

    here = (automaton, live.automaton_state)
    default_states = tables.default_target[here][:, None].expand(-1, ordinary_count)
    states = torch.cat([default_states, tables.named_target[here], live.automaton_state[:, None]], dim=1)

    tokens_left = settings.max_words - written.shape[1]
    is_allowed = (tables.distance[automaton[:, None], states] < tokens_left) & (tokens != END)
    is_allowed[:, -1] = tables.distance[here] == 0  # END, only in an accepting state
    return _Extensions(tokens, states, torch.where(is_allowed, scores, -math.inf))


def _best_of_each(group: Tensor, score: Tensor, count: int, margin: float = math.inf) -> Tensor:
    """The indices of the `count` highest scores of each group, less those over `margin` below its best."""
    by_score = score.argsort(descending=True, stable=True)
    sorted_groups, by_group = group[by_score].sort(stable=True)
    start_of_group = torch.searchsorted(sorted_groups, sorted_groups)
    rank_in_group = torch.arange(len(group), device=group.device) - start_of_group
    order = by_score[by_group]
    is_near_the_best = score[order] >= score[order[start_of_group]] - margin
    return order[(rank_in_group < count) & is_near_the_best]
