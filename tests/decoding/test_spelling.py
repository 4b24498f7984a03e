"""Automata in pieces. The oracle is the word automaton, run on the decoded text."""

import random
from functools import cache, reduce
from operator import and_

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raycap.decoding.constraints import at_least, contains, gap, never
from raycap.decoding.patterns import pattern
from raycap.decoding.search import beam_search
from raycap.decoding.settings import SearchSettings
from raycap.decoding.spelling import Kind, kinds, spelt
from raycap.decoding.tables import Tables, fewest_words
from raycap.text.pieces import Pieces
from raycap.text.tokenizer import tokenize
from raycap.text.vocabulary import END
from tests import tiny, tiny_bases

KINDS = ("bytes", "spaces")
PHRASES = [
    "pug",
    "dog",
    "dogs",
    "a",
    "shiba inu",
    "café",
    "škoda",
    "well-known",
    "dog's",
    "not",
    "st. mark",
    "u.s.",
    "2",
]
phrases = st.sampled_from(PHRASES)
parts = st.one_of(
    st.builds(contains, phrases, phrases),
    st.builds(never, phrases),
    st.builds(gap, st.integers(0, 2), st.integers(2, 5)),
    st.builds(lambda texts: at_least(2, map(contains, texts)), st.lists(phrases, min_size=3, max_size=3)),
    st.sampled_from(["a .{0,2} (pug|dog) .*", "[^ a dog]+ pug"]).map(pattern),
)
automata = st.lists(parts, min_size=1, max_size=2).map(lambda own: reduce(and_, own))


@cache
def codec(kind):
    tokenizer = tiny_bases.tokenizer(kind)
    return Pieces(tokenizer, tokenizer.eos_token_id)


def after(table, own, state, piece):
    if piece in table.pieces:
        return table.targets[state, 2 + table.pieces.index(piece)]
    kind = kinds(own)[piece]
    return len(table.targets) - 1 if kind == Kind.NOT_ALLOWED else table.targets[state, kind]


@pytest.mark.parametrize("kind", KINDS)
@given(automaton=automata, seed=st.integers(0, 999))
def test_any_pieces_that_are_accepted_spell_an_accepted_text(kind, automaton, seed):
    own, chance = codec(kind), random.Random(seed)
    table, words = spelt(automaton, own), [*automaton.columns, "cannot", "x"]
    for _ in range(15):
        state, ids = 0, []
        for _ in range(12):
            options = [
                own.spelling(chance.choice(words)),
                [chance.choice(table.pieces)],
                [chance.randrange(1, len(own))],
            ]
            pieces = chance.choice(options)
            target = reduce(lambda at, piece: after(table, own, at, piece), pieces, state)
            if target != len(table.targets) - 1:
                state, ids = target, ids + pieces
                assert not table.accepting[state] or automaton.accepts(tokenize(own.text(ids))), own.text(ids)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("automaton", "text", "accepted"),
    [
        (contains("pug"), "A pugnacious dog.", False),
        (contains("pug"), "A PUG.", True),
        (contains("pug"), "Pug", True),
        (contains("pug"), "A pug's bowl", True),
        (contains("pug"), "A pug-like dog", False),
        (never("dog"), "A hotdog, two dogs.", True),
        (never("dog"), "A hot Dog!", False),
        (never("not"), "It cannot sit", False),
        (contains("shiba inu"), "One Shiba Inu, asleep", True),
        (contains("E. coli"), "Some E. coli here", True),
        (gap(3, 3) & contains("café"), "A well-known café.", True),
    ],
)
def test_a_word_counts_between_boundaries_alone(kind, automaton, text, accepted):
    own = codec(kind)
    table = spelt(automaton, own)
    state = reduce(lambda at, piece: after(table, own, at, piece), own.encode(own.split(text), 99)[:-1], 0)
    assert table.accepting[state] == accepted == automaton.accepts(tokenize(text))


@pytest.mark.parametrize("kind", KINDS)
@given(automaton=automata, seed=st.integers(0, 999))
def test_the_search_gives_an_accepted_text_whenever_there_is_one(kind, automaton, seed):
    own = codec(kind)
    torch.manual_seed(seed)
    model, tables = tiny.captioner(len(own)), Tables.of([automaton] * 2, own, tiny.CPU)
    model.output.bias.data[tables.words[0]] += 3  # tempt it with the named words' pieces
    found = beam_search(model, torch.randn(2, 1, 6), SearchSettings(beam_size=2, max_words=16), tables)
    shortest = fewest_words(automaton, own)
    assert found.exists.tolist() == [shortest is not None and shortest <= 16] * 2
    for ids in found.ids[found.exists].tolist():
        assert END in ids and automaton.accepts(tokenize(own.text(ids))), own.text(ids)
