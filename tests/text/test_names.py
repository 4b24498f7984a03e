"""Names as users write them, and the style of their captions."""

import pytest

from raycap.errors import InputError
from raycap.models.hub import english_words
from raycap.models.naming import Name
from raycap.text.forms import both_numbers
from raycap.text.phrases import named_in
from raycap.text.style import Style
from raycap.text.wording import label_forms, read_names, read_wording, written_forms

NAMES = [
    "Pink Lady",
    "Malus domestica (Suckow) Borkh.",
    "AT&T",
    "C++",
    "青りんご",
    "PlayStation",
    "Crane (bird)",
]


def test_a_name_stays_as_it_was_written():
    forms = written_forms([*NAMES, "Beef_Tomato", "strawberry"], english_words)
    assert {own[0] for own in forms.values()} == {*NAMES, "Beef Tomato", "strawberry"}
    assert forms["pink lady"] == ("Pink Lady",) and "Beef Tomatoes" in forms["beef tomato"]
    assert forms["strawberry"] == ("strawberry", "strawberries")


def test_the_small_captioner_says_brackets_only_where_they_tell_labels_apart():
    forms = label_forms(["Crane (bird)", "Crane (machine)", "Orange (fruit)"], english_words)
    assert [own[0] for own in forms.values()] == ["crane bird", "crane machine", "orange"]


def test_but_for_words_that_run_together_or_that_the_captions_write_small():
    forms = written_forms(["tenniscourt", "Dog", "Anjou"], english_words, ["A dog.", "Anjou pears."])
    assert [own[0] for own in forms.values()] == ["Anjou", "dog", "tennis court"]


def test_a_wording_keeps_its_capitals_and_the_commas_in_brackets_or_quotes(tmp_path):
    (file := tmp_path / "wording.txt").write_text('io, Aglais io (Linnaeus, 1758), "Peacock, European"\n')
    assert read_wording(file, {"io"}) == {"io": ["Aglais io (Linnaeus, 1758)", "Peacock, European"]}


def test_names_are_found_in_the_text_and_the_longest_wins():
    forms = {"blue": ["Russian Blue"], "apple": ["apple"], "juice": ["Bravo Apple Juice"], "c": ["C"]}
    assert named_in("Bravo apple juice, an Apple, russian. blue and C++", forms) == ["juice", "apple"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "beagle\nAglais io (Linnaeus, 1758)\n青りんご".encode()),
        (
            "a.txt",
            "# pets\r\n beagle \r\n\r\nBeagle\r\nAglais io (Linnaeus, 1758)\r\n青りんご\r\n".encode("utf-16"),
        ),
        ("a.txt", "1. beagle\n2. Aglais io (Linnaeus, 1758)\n3. 青りんご\n".encode()),
        ("a.csv", 'Species,\nbeagle,\n"Aglais io (Linnaeus, 1758)",\n青りんご,\n'.encode("utf-8-sig")),
    ],
)
def test_a_list_of_names_as_people_save_it(tmp_path, name, content):
    (file := tmp_path / name).write_bytes(content)
    assert read_names(file) == ["beagle", "Aglais io (Linnaeus, 1758)", "青りんご"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("beagle, pug", "line 1: holds several"),
        ("pug\nbeagle\tdog", "line 2: holds several"),
        ("\n", "has 0 names"),
        ("x" * 200, "line 1: is over"),
        ("\n".join(f"n{number}" for number in range(5001)), "has 5,001 names"),
    ],
    ids=range(5),
)
def test_what_is_no_list_of_names_is_refused(tmp_path, content, message):
    (file := tmp_path / "names.txt").write_text(content)
    with pytest.raises(InputError, match=message):
        read_names(file)


@pytest.mark.parametrize(
    ("captions", "openings", "sentences"),
    [
        ("Limes in a box. Green.|Red plums lie. Ripe.|Kiwis. Soft.", {""}, 2),
        ("A man runs .|a man sits .|A man is here .|Two dogs run .|Two cats sit . Yes .", {"A", "Two"}, 0),
        ("Photograph of a mill.|Photograph of a barn.|Photograph of two men.", {"Photograph of a"}, 1),
        ("There is a road.|There is a lake.|Many cars park.|Many boats dock.", {"There is a", "Many"}, 1),
        (
            "Ein Hund läuft.|Ein Mann sitzt.|Eine Frau geht.|Eine Katze ruht.|Kinder spielen.",
            {"Ein", "Eine"},
            1,
        ),
        ("犬が走る。速い。|猫が寝る。白い。", {""}, 2),
        ("Dog", {""}, 1),
        ("Red car|Red car in a yard|Red car in a street", {""}, 1),
        ("Das Bild zeigt ein Haus.|Das Bild zeigt ein Boot.|Das Bild zeigt Kühe.", {"Das Bild zeigt ein"}, 1),
    ],
)
def test_the_subject_stands_where_the_users_captions_have_it(captions, openings, sentences):
    style = Style.of(captions.split("|"))
    assert (set(style.openings), style.sentences) == (openings, sentences)


def test_the_opening_agrees_with_the_name():
    style = Style(openings=("There is a", "Two"))
    assert style.starts(("airplane",), ("airplanes",)) == ("There is an airplane", "Two airplanes")
    assert style.starts(("pug", "MRI"), ()) == ("There is a pug", "There is a MRI", "There is an MRI")
    assert Name.of("", ("storage tanks",)).starts(style) == ("Two storage tanks",)
    assert Name.of("", ("storage tanks",)).starts(Style(openings=("A",))) == ("Storage tanks",)
    assert Name.of("", ("great pyrenees",)).starts(style) == ("There is a great pyrenees",)


def test_a_kind_has_both_numbers():
    found = [
        both_numbers(noun, english_words())[:2] for noun in ("pears", "pear", "berries", "boxes", "glass")
    ]
    assert found == [*[("pear", "pears")] * 2, ("berry", "berries"), ("box", "boxes"), ("glass", "glasses")]
