"""The search on decoded text, for both kinds of tokenizer. The oracles read the text alone."""

import math
import re
from functools import cache, reduce
from operator import and_

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raycap.decoding.constraints import at_least, contains, gap, never
from raycap.decoding.guide import Guide
from raycap.decoding.guided import constrained_search, fewest_ids, guided_search
from raycap.decoding.patterns import pattern
from raycap.decoding.search import beam_search
from raycap.decoding.settings import SearchSettings
from raycap.models.writing import write
from raycap.text.phrases import count_sentences
from raycap.text.pieces import Pieces
from raycap.text.style import Style
from raycap.text.tokenizer import tokenize
from raycap.text.vocabulary import END, Vocabulary
from tests import tiny, tiny_bases

each_kind = pytest.mark.parametrize("kind", ["bytes", "spaces"])
NAMES = ["Pink Lady", "Malus domestica (Suckow) Borkh.", "AT&T", "C++", "青りんご", "Антоновка", "हापुस आम"]
NAMES += ["Russian Blue", "Škoda", "İznik", "911", "iPhone", "تفاح", "🍎 Apple"]
WORDS = [
    "über",
    "isn't",
    "1.5",
    "собака",
    "कुत्ता",
    "(red)",
    '"so"',
    "a/b",
    "50%",
    "—",
    "犬が",
    "dog-like",
    "dogma",
]
phrases = st.sampled_from(["pug", "dog", "a", "shiba inu", "café", "well-known", "dog's", "not", "u.s.", "2"])
parts = st.one_of(
    st.builds(contains, phrases, phrases),
    st.builds(never, phrases),
    st.builds(gap, st.integers(0, 2), st.integers(2, 5)),
    st.builds(lambda texts: at_least(2, map(contains, texts)), st.lists(phrases, min_size=3, max_size=3)),
    st.sampled_from(["a .{0,2} (pug|dog) .*", "[^ a dog]+ pug"]).map(pattern),
)
automata = st.lists(parts, min_size=1, max_size=2).map(lambda own: reduce(and_, own))
FEATURES = torch.zeros(1, 1, 6)


@cache
def codec(kind):
    tokenizer = tiny_bases.tokenizer(kind)
    return Pieces(tokenizer, tokenizer.eos_token_id)


def random_model(own, seed):
    torch.manual_seed(seed)
    return tiny.captioner(len(own))


class Wanting:
    """A model that would write these ids, and after a slip anything."""

    def __init__(self, ids, size):
        self.ids, self.size = [*ids, END], size

    def encode(self, features):
        return None

    def start(self, memory, images):
        return [None] * len(images)

    def step(self, memory, state, words):
        state = [[] if ids is None else [*ids, word] for ids, word in zip(state, words.tolist(), strict=True)]
        logits = torch.zeros(len(state), self.size)
        for row, ids in enumerate(state):
            if ids == self.ids[: len(ids)]:
                logits[row, self.ids[len(ids)]] = 30
        return logits.log_softmax(dim=1), state

    def reorder(self, state, rows):
        return [state[row] for row in rows.tolist()]


def written(model, guide, own, limit, beams=2):
    found = guided_search(model, FEATURES, SearchSettings(beam_size=beams, max_words=limit), [guide], own)
    return guide.as_written(own.text(found.ids[0].tolist())) if found.exists[0] else None


def wanting(text, guide, own):
    ids = own.spelling(text, is_first=True)
    return written(Wanting(ids, len(own)), guide, own, len(ids) + 40)


@each_kind
@settings(max_examples=30)
@given(
    st.lists(st.sampled_from(NAMES), min_size=1, max_size=2, unique=True), st.integers(0, 99), st.booleans()
)
def test_a_required_name_stands_in_the_text_once_and_as_written(kind, names, seed, is_subject):
    own, openings = codec(kind), (names[0], f"A {names[0]}") * is_subject
    guide = Guide(tuple((name,) for name in names), openings, frozenset(NAMES) - set(names))
    text = written(random_model(own, seed), guide, own, fewest_ids(guide, own) + seed % 5)
    assert [text.count(name) for name in names] == [1] * len(names), text
    assert not is_subject or re.match(f"([Aa] )?{re.escape(names[0])}", text)


@each_kind
@settings(max_examples=30)
@given(st.sampled_from(NAMES), st.lists(st.sampled_from(WORDS), max_size=4), st.integers(0, 4), st.booleans())
def test_any_text_that_holds_the_name_can_be_reached(kind, name, words, place, by_words):
    text = " ".join([*words[:place], name, *words[place:]]) + "."
    guide = Guide(((name,),), barred=frozenset({"dog", "lady", "apple"}), sentences=1)
    guide = Guide(words=contains(name) & never("dog")) if by_words else guide
    assert wanting(text, guide, codec(kind)) == text


@each_kind
@settings(max_examples=30)
@given(automaton=automata, seed=st.integers(0, 999))
def test_a_word_automaton_gets_an_accepted_text_whenever_there_is_one(kind, automaton, seed):
    own, search = codec(kind), SearchSettings(beam_size=2, max_words=20)
    found = constrained_search(random_model(own, seed), FEATURES, search, [automaton], own)
    assert found.exists.item() == any(automaton.accepting)
    assert not found.exists or automaton.accepts(tokenize(own.text(found.ids[0].tolist())))


BLUE = Guide((("Russian Blue",),))
PEARS = Guide(
    (("Conference pear", "Conference pears"),),
    ("Conference pears", "A Conference pear"),
    frozenset({"pear", "pears", "Conference", "Anjou"}),
    2,
)


@each_kind
@pytest.mark.parametrize(
    ("guide", "text", "accepted"),
    [
        (BLUE, "A russian. blue cat.", False),
        (BLUE, "A Russian Bluebird.", False),
        (BLUE, "A Russian Blue-like cat.", False),
        (BLUE, "A Russian Blue and a Russian Blue.", False),
        (BLUE, "A Russian Blue's bowl.", True),
        (Guide((("C++",),)), "A C + + book.", False),
        (Guide((("青りんご",),)), "机の上に青りんごがある。", True),
        (Guide(never=("dog",)), "A hot Dog!", False),
        (Guide(never=("dog",)), "A hotdog, two dogs.", True),
        (PEARS, "Conference pears in a box by St. Mark's. They weigh 1.5 kg.", True),
        (PEARS, "A Conference pear in a hand. It is green.", True),
        (PEARS, "Limes in a box, next to Conference pears. They are green.", False),
        (PEARS, "The Conference is a pear. It is green.", False),
        (PEARS, "Conference pears in a box. The pears are green.", False),
        (PEARS, "Conference pears in the Anjou area. They are green.", False),
        (PEARS, "Conference pears in a box.", False),
        (PEARS, "Conference pears in a box. They are green. They are ripe.", False),
    ],
)
def test_the_text_that_a_model_wants_comes_out_only_if_it_keeps_the_rules(kind, guide, text, accepted):
    result = wanting(text, guide, codec(kind))
    assert (result == text) == accepted and guide.read(result).accepted


@pytest.mark.parametrize(
    ("guide", "wanted", "text"),
    [
        (BLUE, "A russian blue.", "A Russian Blue."),
        (Guide((("pug",),)), "Pug on a mat.", "Pug on a mat."),
        (Guide((("pug",),)), "A PUG.", "A pug."),
        (Guide((("iPhone",),)), "Iphone on a mat.", "iPhone on a mat."),
        (Guide(must=(("shiba inu",), ("AT&T",))), "A Shiba Inu at at&t.", "A Shiba Inu at AT&T."),
    ],
)
def test_a_name_gets_its_own_capitals_back(guide, wanted, text):
    assert wanting(wanted, guide, codec("bytes")) == text


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("A dog .", 1),
        ("Dr. J. Doe runs. He won! Why?", 3),
        ("犬だ。猫だ。", 2),
        ("एक कुत्ता। एक आम।", 2),
        ('"Go." Ok', 2),
    ],
)
def test_sentences_are_counted_in_any_script(text, count):
    assert count_sentences(text) == count


@given(st.integers(0, 999), st.integers(1, 4), st.sampled_from([0.0, 0.7]), st.booleans())
def test_with_no_rule_it_is_plain_beam_search(seed, beams, penalty, strict):
    words = Vocabulary(["a", "dog", "cat", "runs"])
    model, features = random_model(words, seed), torch.randn(3, 1, 6)
    search = SearchSettings(
        beam_size=beams, max_words=5, length_penalty=penalty, min_words=2 * strict, block_repeats=strict
    )
    ours, plain = (
        guided_search(model, features, search, [Guide()] * 3, words),
        beam_search(model, features, search),
    )
    assert ours.ids.tolist() == plain.ids.tolist() and ours.score.min() > -math.inf
    torch.testing.assert_close(ours.score, plain.score)


class Wordy(Wanting):
    """It wants these pieces in their order, whatever stands between them. After any other it may end."""

    rows = steps = 0

    def step(self, memory, state, words):
        self.rows, self.steps = max(self.rows, len(words)), self.steps + 1
        state = super().step(memory, state, words)[1]
        scores = torch.full((len(state), self.size), -3.0)
        for row, ids in enumerate(state):
            scores[row, END] = -0.5 if ids and ids[-1] not in self.ids else -9
            scores[row, self.ids[min(sum(own in self.ids for own in ids), len(self.ids) - 1)]] = -0.3
        return scores, state


def with_phrases(*must):
    own, search = codec("bytes"), SearchSettings(beam_size=3, max_words=200)
    model = Wordy(own.spelling("A small star on red", is_first=True), len(own))
    (found,) = write(model, own, Style(), FEATURES, search, [[Guide(must=tuple((one,) for one in must))]])
    return found.text, model


def test_a_plain_caption_that_has_its_phrases_needs_no_further_search():
    text, model = with_phrases("star", "red")
    assert text == "A small star on red" and model.steps == len(model.ids)


def test_a_caption_is_not_cut_down_to_its_phrase():
    assert sorted(with_phrases("blue")[0].split()) == sorted(["A", "small", "star", "on", "red", "blue"])


def test_rows_grow_with_the_number_of_phrases_and_not_with_their_combinations():
    text, model = with_phrases(*(must := ("blue", "green", "large", "circle", "dog")))
    assert set(must) <= set(text.lower().split()) and model.rows < 2**5 * 3 / 2
