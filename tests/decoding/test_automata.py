import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raycap.decoding.constraints import at_least, contains, gap, in_order, never, one_of, phrase, sequence
from raycap.decoding.patterns import pattern
from raycap.errors import InputError

# Words of one letter, so that a caption without its spaces is a string for `re`. No automaton names "z".
CAPTIONS = ["".join(words) for length in range(6) for words in itertools.product("abcz", repeat=length)]
phrases = st.text("abc", min_size=1, max_size=3)
patterns = st.recursive(
    st.sampled_from(["a", "b", "c", ".", "[a b]", "[^ a c]"]),
    lambda inner: st.one_of(
        st.builds("{} {}".format, inner, inner),
        st.builds("({} | {})".format, inner, inner),
        st.builds("({}){}".format, inner, st.sampled_from(["*", "+", "?", "{2}", "{2,}", "{0,2}", "{0}"])),
    ),
    max_leaves=5,
)


def accepted(automaton):
    return {caption for caption in CAPTIONS if automaton.accepts(list(caption))}


def matched(text):
    return set(filter(re.compile(text.replace(" ", "")).fullmatch, CAPTIONS))


@given(patterns)
def test_a_pattern_agrees_with_re(text):
    assert accepted(pattern(text)) == matched(text)


@given(patterns, patterns)
def test_and_or_and_not_are_set_operations(first, second):
    a, b = pattern(first), pattern(second)
    assert accepted(a & ~b) == matched(first) - matched(second)
    assert accepted(a | b) == matched(first) | matched(second)


@given(patterns, patterns)
def test_equal_languages_give_equal_automata(first, second):
    a, b = pattern(first), pattern(second)
    assert (a & b) | (a & ~b) == a
    assert a | b == b | a


@given(patterns)
def test_no_two_states_behave_alike(text):
    automaton = pattern(text)
    apart = {
        (p, q) for p, x in enumerate(automaton.accepting) for q, y in enumerate(automaton.accepting) if x != y
    }
    pairs = set(itertools.permutations(range(automaton.states), 2))
    while new := {
        (p, q)
        for p, q in pairs - apart
        if apart & set(zip(*(automaton.table[s] for s in (p, q)), strict=True))
    }:
        apart |= new
    assert apart == pairs


@given(st.lists(st.lists(phrases, min_size=1, max_size=2), max_size=4), st.integers(0, 5), phrases)
def test_at_least_m_of_n_phrase_sets_agrees_with_counting(sets, count, banned):
    automaton = at_least(count, [contains(*map(" ".join, group)) for group in sets]) & never(" ".join(banned))
    assert accepted(automaton) == {
        caption
        for caption in CAPTIONS
        if sum(any(text in caption for text in group) for group in sets) >= count and banned not in caption
    }


@given(phrases, phrases, st.integers(0, 2), st.integers(0, 2))
def test_order_and_gaps_agree_with_re(first, second, shortest, more):
    parts = " ".join(first), " ".join(second)
    assert accepted(in_order(*parts)) == matched(f".*{first}.*{second}.*")
    bounded = sequence(parts[0], gap(shortest, shortest + more), parts[1])
    assert accepted(bounded) == matched(f"{first}.{{{shortest},{shortest + more}}}{second}")


def test_two_of_three_labels_take_five_states():
    automaton = at_least(2, [contains("dog", "dogs"), contains("ball"), contains("grass")])
    assert automaton.states == 5 and automaton.classes == (("ball",), ("dog", "dogs"), ("grass",))


def test_single_words_give_the_automaton_of_the_general_construction():
    assert contains("Dog", "dogs", "dog") == in_order(one_of("dog", "dogs"))


def test_phrases_that_share_a_word_do_not_trip_each_other():
    both = contains("Fire hydrant") & contains("fire truck")
    assert both.accepts(["fire", "fire", "hydrant", "fire", "truck"])
    assert not both.accepts(["fire", "hydrant", "truck"])
    assert one_of("salt and pepper") == phrase("salt") + phrase("and pepper")


@pytest.mark.parametrize(
    ("text", "place"),
    [("a (b", 5), ("a) b", 2), ("* a", 1), ("a{3,1}", 2), ("[a b", 5), ("a{x}", 2), ("a{999}", 2)],
)
def test_a_bad_pattern_is_refused_at_its_place(text, place):
    with pytest.raises(InputError, match=f"character {place}:"):
        pattern(text)


@pytest.mark.parametrize(("text", "limit"), [(".* a .{15}", "1000 states"), ("(" * 999, "20 deep")])
def test_a_pattern_past_a_limit_is_refused(text, limit):
    with pytest.raises(InputError, match=limit):
        pattern(text)


@given(st.text("ab .|()[]{}^*+?,12", max_size=12))
def test_any_text_gives_an_automaton_or_a_clear_error(text):
    try:
        assert pattern(text).states >= 1
    except InputError as error:
        assert "character" in str(error) or "states" in str(error)
