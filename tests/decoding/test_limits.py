import pytest
from pydantic import ValidationError

from raycap.decoding.constraints import contains, gap
from raycap.decoding.patterns import pattern
from raycap.decoding.settings import SearchSettings
from raycap.errors import InputError

WORDS = [f"word{number}" for number in range(900)]


@pytest.mark.parametrize(
    ("build", "text"),
    [(pattern, "(.{0,9}){0,100}"), (pattern, " ".join(WORDS)), (contains, " ".join(WORDS))],
    ids=["nested counts", "long pattern", "long phrase"],
)
def test_a_constraint_that_would_take_minutes_is_refused(build, text, monkeypatch):
    monkeypatch.setattr("raycap.decoding.automata.MAX_WORK", 200_000)
    with pytest.raises(InputError, match="too large a constraint"):
        build(text)
    assert pattern("(.{0,3}){0,4}") == gap(0, 12)  # the next one has the whole allowance


def test_the_highest_count_is_within_the_limit():
    assert pattern(".{0,100}") == gap(0, 100)


def test_a_long_list_of_words_is_within_the_limit(monkeypatch):
    monkeypatch.setattr("raycap.decoding.automata.MAX_WORK", 200_000)
    assert pattern(f"[{' '.join(WORDS)}]").classes == (tuple(sorted(WORDS)),)


def test_settings_refuse_a_huge_beam():
    with pytest.raises(ValidationError, match="less than or equal to 1000"):
        SearchSettings(beam_size=100_000_000)
