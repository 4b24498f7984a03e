import pytest

from raycap.models.generation import Generated
from raycap.text.template import Outline
from raycap.vlm.templates import Blank


@pytest.mark.parametrize(
    "written", ["white laces, on a mat", ", white laces, on a mat", ". white laces. A mat"]
)
def test_a_gap_gets_the_first_clause_that_has_words(written):
    blank = Blank(Outline(("Shoes with ", ", by Acme."), opens_with_values=False), [], max_characters=None)
    blank.fill(Generated(written, is_cut=False))
    assert blank.result().text == "Shoes with white laces, by Acme."
