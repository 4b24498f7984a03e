import pytest

from raycap.text.phrases import count_sentences, counted_subject, named_in


def test_names_are_found_in_the_text_and_the_longest_wins():
    forms = {"blue": ["Russian Blue"], "apple": ["apple"], "juice": ["Bravo Apple Juice"], "c": ["C"]}
    assert named_in("Bravo apple juice, an Apple, russian. blue and C++", forms) == ["juice", "apple"]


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


@pytest.mark.parametrize(
    ("count", "text"), [(0, "0 photos teach"), (1, "1 photo teaches"), (1200, "1,200 photos teach")]
)
def test_a_noun_and_its_verb_agree_with_their_count(count, text):
    assert counted_subject(count, "photo", "teaches", "teach") == text
