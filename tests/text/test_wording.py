import pytest

from raycap.errors import InputError
from raycap.models.hub import english_words
from raycap.text.wording import label_forms, read_wording


def worded(*names, **options):
    return [forms[0] for forms in label_forms(names, english_words, **options).values()]


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("tenniscourt", "tennis court"),
        ("mobilehomepark", "mobile home park"),
        ("TennisCourt", "tennis court"),
        ("Maine_Coon", "maine coon"),
        ("Quercus robur", "quercus robur"),
        *(
            (word, word)
            for word in ("chaparral", "overpass", "freeway", "keeshond", "airplane", "abyssinian")
        ),
    ],
)
def test_a_label_is_worded_as_a_caption_would_write_it(name, phrase):
    assert worded(name) == [phrase]


def test_a_word_stays_whole_beside_labels_with_separators_or_in_the_captions():
    assert worded("Maine_Coon", "tenniscourt") == ["maine coon", "tenniscourt"]
    assert worded("tenniscourt", caption_words={"tenniscourt"}) == ["tenniscourt"]


def test_a_plural_gets_no_second_plural():
    assert label_forms(["storagetanks", "bus"], english_words) == {
        "storagetanks": ("storage tanks",),
        "bus": ("bus", "buses", "busses"),
    }


def test_a_file_changes_the_wording_and_a_label_that_no_photo_has_is_named(tmp_path):
    (file := tmp_path / "w.csv").write_text(
        'Label;Wording\n\n"Agricultural";"farmland";cropland\n', encoding="utf-16"
    )
    wording = read_wording(file, {"agricultural"})
    assert label_forms(["agricultural"], english_words, wording=wording)["agricultural"][::2] == (
        "farmland",
        "cropland",
    )
    file.write_text("agricultral, farmland\n")
    with pytest.raises(InputError, match=r"w\.csv, line 1: .*did you mean 'agricultural'"):
        read_wording(file, {"agricultural"})
