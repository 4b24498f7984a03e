"""What is taken for the caption in an answer, and the reasons that a failed one is given."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raycap.decoding.caption_constraints import Constraints
from raycap.decoding.form import CaptionForm
from raycap.decoding.text_automaton import TextAutomaton
from raycap.server.cleaning import caption_in, declines
from raycap.server.faults import faults_of

PEARS = Constraints(
    names=(("Anjou",),),
    must=(("crate", "crates"),),
    never=("photo",),
    barred=frozenset({"Conference", "Anjou Rouge"}),
    form=CaptionForm(numbers=()),
    max_characters=40,
)


@pytest.mark.parametrize(
    ("answer", "caption"),
    [
        (' "A pear."\n', "A pear."),
        ("Here is a caption for the photo:\n\n“A pear.”", "A pear."),
        ("**Caption:** A pear.\nIt is green.", "A pear. It is green."),
        ("It may be a pear.</think>\nA pear.", "A pear."),
        ('"Open" on a sign, beside "Shut"', '"Open" on a sign, beside "Shut"'),
        ("A sign reads:\nOpen", "A sign reads: Open"),
        ("A\x1b[2J pear", "A [2J pear"),
    ],
)
def test_the_caption_is_found_in_an_answer(answer, caption):
    assert caption_in(answer) == caption


def test_a_caption_in_the_first_person_is_no_refusal():
    assert declines("I cannot describe this image.") and declines("I’m unable to identify people.")
    assert not declines("I can't wait for summer.") and not declines("Sorry sight of a wet dog.")


@pytest.mark.parametrize(
    ("text", "faults"),
    [
        ("Anjou pears in crates.", []),
        ("...", ["is empty"]),
        ("Pears.", ['lacks "Anjou", "crate"']),
        ("Anjou Rouge in a crate.", ['lacks "Anjou"', 'must not have "anjou rouge"']),
        ("Anjou, Conference: a crate photo.", ['must not have "conference", "photo"']),
        ("Anjou on Anjou in a crate.", ['has "Anjou" more than once']),
        ("12 Anjou pears in a crate.", ["has a number that was not given"]),
        ("**Anjou** pears in a crate.", ["has Markdown or a repetition"]),
        ("Anjou pears in a crate on the", ["breaks off"]),
        ("Green Anjou pears lie in a big wooden crate.", ["has 44 characters, over 40"]),
    ],
)
def test_each_fault_is_named(text, faults):
    assert faults_of(text, PEARS) == faults


@given(st.lists(st.sampled_from(["Anjou", "Rouge", "crate", "in", "a", "photo", "7", "pears"]), min_size=1))
def test_there_is_a_reason_exactly_where_the_automaton_does_not_accept(words):
    text = " ".join(words)
    faults = faults_of(text, PEARS)
    assert (not faults) == TextAutomaton(PEARS).read(text).is_finished
    assert "does not keep to the instruction" not in faults
