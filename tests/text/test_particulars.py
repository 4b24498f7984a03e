"""Names, dates and numbers are taken out of captions, and the rest stays as it was written."""

import pytest
import torch

from raycap.models.hub import SIGLIP2
from raycap.tagging.proper_names import proper_names_among
from raycap.tagging.siglip import TextEncoder, checked_tagger
from raycap.text.openings import openings_of
from raycap.text.particulars import GAP, Particulars

PROSE = [
    "A brown dog runs along the beach with a stick in its mouth.",
    "Two children are playing on a swing in the park.",
    "An old man sits on a bench and reads the paper.",
    "A woman in a red coat is waiting for the bus in the rain.",
]
GERMAN = {
    "Greta Hahn sitzt auf einer Bank, aufgenommen im Jahr 1952.": "Sitzt auf einer Bank.",
    "Otto Vogel spielt mit einem Hund, aufgenommen im Jahr 1961.": "Spielt mit einem Hund.",
    "Irma Koch steht vor dem Haus, aufgenommen im Jahr 1974.": "Steht vor dem Haus.",
    "Kurt Nagel liest, aufgenommen am 3. März 1980.": "Liest, aufgenommen am _.",
    "Ein Kind läuft über die Wiese.": "Ein Kind läuft über die Wiese.",
}
TITLES = {
    "Puma Women Black Flats": "Women Black Flats",
    "Nike Men Air 90 White Sports Shoes": "Men Air White Sports Shoes",
    "Reebok Men Brown Sandals": "Men Brown Sandals",
}


def cleaned(particulars, caption, kept=()):
    return particulars.without(caption, kept).replace(GAP, "_")


@pytest.mark.parametrize(
    ("caption", "kept", "expected"),
    [
        ("A barn near Lund, 1952.", (), "A barn."),
        ("A barn (1952) with a red roof.", (), "A barn with a red roof."),
        ("A girl hugs Anna Berg on a bridge.", (), "A girl hugs _ on a bridge."),
        ("Portrait of J. Smith, smiling.", (), "Portrait of _, smiling."),
        ("A barn. May 3, 1952.", (), "A barn."),
        ("A crate of Anjou pears in Lund.", ("Anjou",), "A crate of Anjou pears."),
        ("A cat sleeps.", (), "A cat sleeps."),
    ],
)
def test_english_prose_shows_its_names_by_their_capitals(caption, kept, expected):
    particulars = Particulars([[text] for text in [*PROSE, caption]])
    assert cleaned(particulars, caption, kept) == expected


def test_what_all_captions_have_belongs_to_the_style():
    captions = [f"A sks2 photo by Lund Museum. {text}" for text in PROSE]
    particulars = Particulars([[caption] for caption in captions])
    assert [particulars.without(caption) for caption in captions] == captions


@pytest.fixture(scope="module")
def encoder():
    return TextEncoder(checked_tagger(SIGLIP2), torch.device("cpu"), precision="auto")


@pytest.mark.slow
@pytest.mark.parametrize(
    "expected",
    [GERMAN, TITLES, {"Margaret feeds the hens.": "_ feeds the hens."} | {text: text for text in PROSE}],
    ids=["german", "titles", "first word"],
)
def test_siglip_tells_names_where_capitals_do_not(encoder, expected):
    by_photo = [[caption] for caption in expected]
    proper_names = proper_names_among(Particulars(by_photo).doubtful_words, encoder)
    particulars = Particulars(by_photo, frozenset(proper_names))
    assert {caption: cleaned(particulars, caption) for caption in expected} == expected


def test_a_subject_comes_after_the_formula_that_captions_open_with():
    captions = [f"Photograph of {text[0].lower()}{text[1:]}" for text in PROSE]
    assert openings_of(captions) == ("Photograph of", "Photograph of a", "Photograph of an")
    assert openings_of(PROSE) == ("", "A", "An")
